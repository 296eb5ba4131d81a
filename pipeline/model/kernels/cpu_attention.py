"""CPU attention: the tiled kernel where it is faster, and otherwise one call of torch's kernel per sequence."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.model.kernels import tiled_attention
from pipeline.model.kernels.tiled_attention import AttentionSpan

_QUERY_BLOCK_SIZE = 256
_LOG2_E = math.log2(math.e)  # for exp2, which unlike exp is fast for -inf
_ALIGNMENT = 32  # dimensions are padded to multiples of this, because oneDNN compiles a kernel for every shape


def should_use_tiled_kernel(head_dim: int, dtype: torch.dtype, causal: bool) -> bool:
    return head_dim <= tiled_attention.MAX_HEAD_DIM and (dtype == torch.float32 or not causal)


def attend_per_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: list[int],
    scale: float,
    causal: bool,
    prefix_spans: Sequence[AttentionSpan],
) -> Tensor:
    """Tensors have shape (tokens, heads, head_dim). Queries in `prefix_spans` also attend to their shared prefix."""
    token_slices = [slice(*bounds) for bounds in pairwise([0, *accumulate(lengths)])]
    spans = [*(AttentionSpan(tokens, tokens, causal) for tokens in token_slices), *prefix_spans]
    if should_use_tiled_kernel(query.shape[2], query.dtype, causal):
        return tiled_attention.compute_attention(query, key, value, spans, scale)
    query, key, value = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value))
    if query.dtype == torch.bfloat16 or prefix_spans:
        with torch.autocast("cpu", enabled=False):
            return _CpuAttentionFunction.apply(query, key, value, spans, scale)
    return _attend_within_sequences(query, key, value, spans, scale)[0]


def _attend_equal_lengths(tensors: Sequence[Tensor], scale: float, causal: bool, batch_size: int = 1) -> list[Tensor]:
    """Return the output and each query's log-sum-exp, for `batch_size` sequences of equal length."""
    batches = [tensor.unflatten(0, (batch_size, -1)).transpose(1, 2) for tensor in tensors]
    outputs = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*batches, is_causal=causal, scale=scale)
    return [output.transpose(1, 2).flatten(0, 1) for output in outputs]


def _attend_within_sequences(
    query: Tensor, key: Tensor, value: Tensor, spans: list[AttentionSpan], scale: float
) -> list[Tensor]:
    """`spans` has one span for each sequence, in order."""
    lengths, causal = [span.queries.stop - span.queries.start for span in spans], spans[0].causal
    if len(set(lengths)) == 1:
        return _attend_equal_lengths((query, key, value), scale, causal, len(lengths))
    sequences = zip(*(tensor.split(lengths) for tensor in (query, key, value)), strict=True)
    results = [_attend_equal_lengths(sequence, scale, causal) for sequence in sequences]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


class _CpuAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: list[AttentionSpan], scale: float
    ) -> Tensor:
        sequence_spans = [span for span in spans if span.queries == span.keys]
        output, lse = _attend_within_sequences(query, key, value, sequence_spans, scale)
        for queries, keys, _ in (span for span in spans if span.queries != span.keys):
            prefix_output, prefix_lse = _attend_equal_lengths((query[queries], key[keys], value[keys]), scale, False)
            prefix_weight = torch.sigmoid(prefix_lse - lse[queries])[..., None]
            output[queries] = output[queries].float().lerp(prefix_output.float(), prefix_weight)
            lse[queries] = lse[queries].logaddexp(prefix_lse)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.spans, ctx.scale = spans, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient_fn = _compute_bf16_gradients if gradient.dtype == torch.bfloat16 else _compute_gradients
        return *gradient_fn(gradient, ctx.saved_tensors, ctx.spans, ctx.scale), None, None


def _compute_gradients(
    gradient: Tensor, saved_tensors: Sequence[Tensor], spans: list[AttentionSpan], scale: float
) -> list[Tensor]:
    query, key, value, output, lse = saved_tensors
    gradient_sums = [torch.zeros_like(tensor) for tensor in (query, key, value)]
    for queries, keys, causal in spans:
        parts = (gradient[queries], query[queries], key[keys], value[keys], output[queries], lse[queries])
        span_gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(part[None].transpose(1, 2) for part in parts), 0.0, causal, scale=scale
        )
        for gradient_sum, rows, part in zip(gradient_sums, (queries, keys, keys), span_gradients, strict=True):
            gradient_sum[rows] += part[0].transpose(0, 1)
    return gradient_sums


def _compute_bf16_gradients(
    gradient: Tensor, saved_tensors: Sequence[Tensor], spans: list[AttentionSpan], scale: float
) -> list[Tensor]:
    """Three times faster than torch's backward pass, which does not use the CPU's bf16 matmul instructions."""
    query, key, value, output, lse = saved_tensors
    token_count, kv_head_count = len(query), key.shape[1]
    group_size = query.shape[1] // kv_head_count

    def to_grouped(tensor: Tensor) -> Tensor:
        """Reshape to (kv_heads, rows, head_dim), with one row per token and query head in the group."""
        rows = tensor.unflatten(1, (kv_head_count, -1)).transpose(0, 1)
        return nn.functional.pad(rows, (0, 0, 0, 0, 0, _ALIGNMENT)).flatten(1, 2)

    def to_token_major(tensor: Tensor) -> Tensor:
        rows = tensor.unflatten(1, (token_count + _ALIGNMENT, -1))[:, :token_count]
        return rows.transpose(0, 1).flatten(1, 2).bfloat16()

    delta = to_grouped((gradient.float() * output).sum(-1, keepdim=True).bfloat16())
    queries, keys, values, gradients = map(to_grouped, (query, key, value, gradient))
    offsets = to_grouped(-_LOG2_E * lse[..., None])
    fp32_queries, fp32_keys = queries.float() * (scale * _LOG2_E), keys.float()  # bf16 would round large scores
    query_grad, key_grad, value_grad = (torch.zeros_like(tensor) for tensor in (queries, fp32_keys, fp32_keys))
    causal_mask = torch.full([_QUERY_BLOCK_SIZE] * 2, -torch.inf).triu(1).repeat_interleave(group_size, 0)

    for span in spans:
        for start in range(span.queries.start, span.queries.stop, _QUERY_BLOCK_SIZE):
            query_count = min(_QUERY_BLOCK_SIZE, span.queries.stop - start)
            padded_count = query_count + -query_count % _ALIGNMENT
            key_count = (start + query_count if span.causal else span.keys.stop) - span.keys.start
            rows = slice(start * group_size, (start + padded_count) * group_size)
            columns = slice(span.keys.start, span.keys.start + key_count + -key_count % _ALIGNMENT)
            weights = torch.baddbmm(offsets[:, rows], fp32_queries[:, rows], fp32_keys[:, columns].mT)
            if span.causal:
                weights[..., -padded_count:] += causal_mask[: padded_count * group_size, :padded_count]
            weights[:, query_count * group_size :] = weights[..., key_count:] = -torch.inf  # mask the padding
            bf16_weights = weights.exp2_().bfloat16()
            value_grad[:, columns] += bf16_weights.mT @ gradients[:, rows]
            score_grad = (gradients[:, rows] @ values[:, columns].mT).sub_(delta[:, rows]).mul_(bf16_weights)
            query_grad[:, rows] += score_grad @ keys[:, columns]
            key_grad[:, columns] += score_grad.mT @ queries[:, rows]
    return [to_token_major(query_grad) * scale, to_token_major(key_grad) * scale, to_token_major(value_grad)]
