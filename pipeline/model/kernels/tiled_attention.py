"""Attention for x86 CPUs, over any ranges of queries and keys. `benchmarks/cpu_kernels.py` compares it with torch's.

A tile of queries lies along the vector lanes, so that its scores stay in the cache from one product to the next.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from pipeline.model.kernels.tile_matmul import ACCUMULATOR_COUNT, build_tile_matmul

MAX_HEAD_DIM = 128 if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else 0
_TILE, _ROW_STEP, _LANES = 64, 4, 16  # tokens per tile; rows per matmul; the multiple to which head_dim is padded
_KEY_ROW_STEP = min(2 * _ROW_STEP, ACCUMULATOR_COUNT // _LANES)
_LOG2_E = math.log2(math.e)
_MASKED_SCORE, _MIN_EXPONENT = np.float32(-1e30), np.float32(-100)
_matmul = build_tile_matmul(_ROW_STEP, _TILE, accumulate=False)
_matmul_add = build_tile_matmul(_ROW_STEP, _TILE, accumulate=True)
_matmul_add_kv = build_tile_matmul(_KEY_ROW_STEP, _LANES, accumulate=True)
_LOAD_BYTES, _COMPILE_BYTES = 6_000_000, 160_000_000  # retained by `load_kernels`, with and without a cache entry
_jit_kernel = numba.njit(cache=True, nogil=True, fastmath={"contract", "nsz"}, error_model="numpy")


class AttentionSpan(NamedTuple):
    """A query range and the key range that it attends to. `causal` is valid only if the two are equal."""

    queries: slice
    keys: slice
    causal: bool = False


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Sequence[AttentionSpan], scale: float
) -> Tensor:
    """Tensors have shape (tokens, heads, head_dim). A query's softmax covers the keys of all spans that contain it."""
    bounds = [
        bound
        for queries, keys, causal in spans
        for bound in (queries.start, queries.stop, keys.start, keys.stop, +causal)
    ]
    return _run_forward_op(query.float(), key.float(), value.float(), bounds, scale)[0].to(query.dtype)


def load_kernels(is_training: bool) -> None:
    """Compile the kernels, or load them from numba's cache. A memory plan must include what that allocates."""
    if MAX_HEAD_DIM:
        states, bounds = torch.zeros(1, 1, 1), [0, 1, 0, 1, 0]
        outputs = _run_forward_op(states, states, states, bounds, 1.0)
        if is_training:
            _run_backward_op([states, states, states, *outputs], states, bounds, 1.0)


def estimate_load_bytes() -> int:
    """Predict what `load_kernels` allocates. numba ignores a cache entry once the source file has been modified."""
    index_files = Path(_backward_all_heads.stats.cache_path).glob("*._backward_all_heads-*.nbi")
    is_cached = any(path.stat().st_mtime >= Path(__file__).stat().st_mtime for path in index_files)
    return _LOAD_BYTES if is_cached else _COMPILE_BYTES


@torch.library.custom_op("pipeline::tiled_attention", mutates_args=())
def _run_forward_op(
    query: Tensor, key: Tensor, value: Tensor, bounds: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    output, lse = torch.zeros(query.shape), torch.full(query.shape[:2], float(_MASKED_SCORE))
    _launch_kernel(_forward_all_heads, bounds, scale, query, key, value, output, lse)
    return output, lse


@torch.library.custom_op("pipeline::tiled_attention_backward", mutates_args=())
def _run_backward_op(saved_tensors: list[Tensor], gradient: Tensor, bounds: list[int], scale: float) -> list[Tensor]:
    """Return the gradients of the keys and values separately for every query head, so that no threads share any."""
    query, key, value, output, lse = saved_tensors
    delta = (gradient * output).sum(-1)
    gradients = [torch.zeros(query.shape) for _ in range(3)]
    _launch_kernel(_backward_all_heads, bounds, scale, query, key, value, gradient, delta, lse, *gradients)
    return gradients


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.options = inputs[3:]


def _compute_gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved_tensors = list(ctx.saved_tensors)  # a checkpointed layer allows only one read
    query_grad, *kv_grads = _run_backward_op(saved_tensors, gradient, *ctx.options)
    if (kv_head_count := saved_tensors[1].shape[1]) < query_grad.shape[1]:
        kv_grads = [tensor.unflatten(1, (kv_head_count, -1)).sum(2) for tensor in kv_grads]
    return query_grad, *kv_grads, None, None


_run_forward_op.register_autograd(_compute_gradients, setup_context=_setup_context)
_run_forward_op.register_fake(lambda query, *_: (query.new_empty(query.shape), query.new_empty(query.shape[:2])))
_run_backward_op.register_fake(lambda _, gradient, *__: [gradient.new_empty(gradient.shape) for _ in range(3)])


def match_torch_threads() -> None:
    """numba shares torch's OpenMP threads. A separate pool would contend with them: they spin between operators."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != thread_count:  # numba's first call sets OpenMP's thread count to the core count
        torch.set_num_threads(thread_count)


def _launch_kernel(kernel: Callable[..., None], bounds: list[int], scale: float, *tensors: Tensor) -> None:
    """A thread's task is one head of one group of spans. Spans that share queries or keys form a single group."""
    match_torch_threads()
    spans = np.array(bounds).reshape(-1, 5)
    is_disjoint = (spans[:, :2] == spans[:, 2:4]).all()
    groups = spans[:, None] if is_disjoint else spans[None]
    arrays = tuple(tensor.detach().contiguous().numpy() for tensor in tensors)
    kernel(np.ascontiguousarray(groups), np.float32(scale), arrays)


@numba.njit(cache=True, parallel=True)
def _forward_all_heads(groups: np.ndarray, scale: np.float32, arrays: tuple) -> None:
    query, key, value, output, lse = arrays
    for task in numba.prange(query.shape[1] * len(groups)):
        head, group = divmod(np.int64(task), len(groups))
        for span in groups[group]:
            _forward_span(span, head, scale, query, key, value, output, lse)


@numba.njit(cache=True, parallel=True)
def _backward_all_heads(groups: np.ndarray, scale: np.float32, arrays: tuple) -> None:
    query, key, value, gradient, delta, lse, query_grad, key_grad, value_grad = arrays
    for task in numba.prange(query.shape[1] * len(groups)):
        head, group = divmod(np.int64(task), len(groups))
        for span in groups[group]:
            _backward_span(span, head, scale, query, key, value, gradient, delta, lse, query_grad, key_grad, value_grad)


@intrinsic
def compute_power_of_two(_: Any, exponent: Any) -> Any:
    """Return 2**exponent as fp32, for an integral `exponent` in [-126, 127]."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        biased_exponent = builder.add(builder.fptosi(arguments[0], int32), int32(127))
        return builder.bitcast(builder.shl(biased_exponent, int32(23)), ir.FloatType())

    return types.float32(types.float32), generate_ir


@numba.njit(inline="always")
def compute_exp2(x: np.float32) -> np.float32:
    """Polynomial approximation of 2**x, accurate to 2e-7, and 0 for tiny results. libm's exp2 is not vectorized."""
    exponent = np.floor(x + np.float32(0.5))
    fraction, polynomial = x - exponent, np.float32(1.5403530e-4)
    for coefficient in (1.3333558e-3, 9.6181291e-3, 5.5504109e-2, 2.4022651e-1, 6.9314718e-1, 1.0):
        polynomial = polynomial * fraction + np.float32(coefficient)
    return np.float32(0) if x < _MIN_EXPONENT else polynomial * compute_power_of_two(exponent)


@_jit_kernel
def _pad_head(values: np.ndarray, head: int, factor: np.float32) -> np.ndarray:
    """Return one head of `values` times `factor`, zero-padded to multiples of `_TILE` and `_LANES`."""
    length, _, head_dim = values.shape
    buffer = np.zeros((length + -length % _TILE, head_dim + -head_dim % _LANES), np.float32)
    for token in range(length):
        for dim in range(head_dim):
            buffer[token, dim] = values[token, head, dim] * factor
    return buffer


@_jit_kernel
def _add_to_head(values: np.ndarray, head: int, source: np.ndarray, factor: np.float32) -> None:
    for token in range(len(values)):
        for dim in range(values.shape[2]):
            values[token, head, dim] += source[token, dim] * factor


@_jit_kernel
def _transpose_tile(source: np.ndarray, target: np.ndarray) -> None:
    for lane in range(_TILE):
        for dim in range(len(target)):
            target[dim, lane] = source[lane, dim]


@_jit_kernel
def _mask_future_keys(scores: np.ndarray) -> None:
    for row in range(_TILE):
        for lane in range(row):
            scores[row, lane] = _MASKED_SCORE


@_jit_kernel
def _forward_span(span: np.ndarray, head: int, scale: np.float32, *arrays: np.ndarray) -> None:
    """Merge the span into `output` and `lse`, the base-2 log-sum-exp of each query's scores, by an online softmax."""
    query, key, value, output, lse = arrays
    start, end, key_start, key_end, is_causal = span
    head_dim, kv_head, one = query.shape[2], head * key.shape[1] // query.shape[1], np.float32(1)
    queries = _pad_head(query[start:end], head, scale * np.float32(_LOG2_E))
    keys, values = _pad_head(key[key_start:key_end], kv_head, one), _pad_head(value[key_start:key_end], kv_head, one)
    tile, weights = np.empty((head_dim, _TILE), np.float32), np.empty((_TILE, _TILE), np.float32)
    output_tile = np.zeros((keys.shape[1], _TILE), np.float32)
    maxima, sums, factors = np.zeros(_TILE, np.float32), np.empty(_TILE, np.float32), np.empty(_TILE, np.float32)
    for offset in range(0, end - start, _TILE):
        query_count, length = min(_TILE, end - start - offset), key_end - key_start
        tile_output, tile_lse = output[start + offset :], lse[start + offset :]
        _transpose_tile(queries[offset:], tile)
        sums[:], output_tile[:] = 0, 0
        maxima[:query_count] = tile_lse[:query_count, head]
        for block in range(0, offset + 1 if is_causal else length, _TILE):
            key_count = min(_TILE, length - block)
            for row in range(0, key_count, _ROW_STEP):
                _matmul(keys[block + row :], tile, weights[row:])
            if is_causal and block == offset:
                _mask_future_keys(weights)
            for lane in range(_TILE):
                factors[lane] = maxima[lane]
            for row in range(key_count):
                for lane in range(_TILE):
                    score, maximum = weights[row, lane], maxima[lane]
                    maxima[lane] = score if score > maximum else maximum  # five times faster than numba's `max`
            for lane in range(_TILE):
                factors[lane] = compute_exp2(factors[lane] - maxima[lane])
                sums[lane] *= factors[lane]
            for dim in range(head_dim):
                for lane in range(_TILE):
                    output_tile[dim, lane] *= factors[lane]
            for row in range(key_count):
                for lane in range(_TILE):
                    weights[row, lane] = weight = compute_exp2(weights[row, lane] - maxima[lane])
                    sums[lane] += weight
            for dim in range(0, head_dim, _ROW_STEP):
                _matmul_add(values[block:].T[dim:], weights[:key_count], output_tile[dim:])
        for lane in range(query_count):
            previous_sum = compute_exp2(tile_lse[lane, head] - maxima[lane])
            inverse_sum = one / (sums[lane] + previous_sum)
            tile_lse[lane, head] = maxima[lane] + np.log2(sums[lane] + previous_sum)
            for dim in range(head_dim):
                total = tile_output[lane, head, dim] * previous_sum + output_tile[dim, lane]
                tile_output[lane, head, dim] = total * inverse_sum


@_jit_kernel
def _backward_span(span: np.ndarray, head: int, scale: np.float32, *arrays: np.ndarray) -> None:
    query, key, value, gradient, delta, lse, query_grad, key_grad, value_grad = arrays
    start, end, key_start, key_end, is_causal = span
    head_dim, kv_head, one = query.shape[2], head * key.shape[1] // query.shape[1], np.float32(1)
    queries = _pad_head(query[start:end], head, scale * np.float32(_LOG2_E))
    gradients = _pad_head(gradient[start:end], head, one)
    keys, values = _pad_head(key[key_start:key_end], kv_head, one), _pad_head(value[key_start:key_end], kv_head, one)
    tile, gradient_tile = np.empty((head_dim, _TILE), np.float32), np.empty((head_dim, _TILE), np.float32)
    weights, d_scores = np.empty((_TILE, _TILE), np.float32), np.empty((_TILE, _TILE), np.float32)
    d_keys, d_values = np.zeros_like(keys), np.zeros_like(keys)
    for offset in range(0, end - start, _TILE):
        _transpose_tile(queries[offset:], tile)
        _transpose_tile(gradients[offset:], gradient_tile)
        query_count, length = min(_TILE, end - start - offset), key_end - key_start
        tokens, d_tile = (
            slice(start + offset, start + offset + query_count),
            np.zeros((keys.shape[1], _TILE), np.float32),
        )
        tile_lse, tile_delta = np.zeros(_TILE, np.float32), np.zeros(_TILE, np.float32)
        tile_lse[:query_count], tile_delta[:query_count] = lse[tokens, head], delta[tokens, head]
        for block in range(0, offset + 1 if is_causal else length, _TILE):
            key_count = min(_TILE, length - block)
            for row in range(0, key_count, _ROW_STEP):
                _matmul(keys[block + row :], tile, weights[row:])
                _matmul(values[block + row :], gradient_tile, d_scores[row:])
            if is_causal and block == offset:
                _mask_future_keys(weights)
            for row in range(key_count):
                for lane in range(_TILE):
                    weights[row, lane] = weight = compute_exp2(weights[row, lane] - tile_lse[lane])
                    d_scores[row, lane] = weight * (d_scores[row, lane] - tile_delta[lane])
            for dim in range(0, head_dim, _ROW_STEP):
                _matmul_add(keys[block:].T[dim:], d_scores[:key_count], d_tile[dim:])
            for dim in range(0, head_dim, _LANES):
                for row in range(0, key_count, _KEY_ROW_STEP):
                    _matmul_add_kv(
                        weights[row:], gradients[offset : offset + query_count, dim:], d_values[block + row :, dim:]
                    )
                    _matmul_add_kv(
                        d_scores[row:], queries[offset : offset + query_count, dim:], d_keys[block + row :, dim:]
                    )
        _add_to_head(query_grad[tokens], head, d_tile.T, scale)
    _add_to_head(key_grad[key_start:key_end], head, d_keys, np.float32(1 / _LOG2_E))
    _add_to_head(value_grad[key_start:key_end], head, d_values, one)
