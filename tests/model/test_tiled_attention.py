"""The CPU attention kernels against masked attention in fp64."""

from itertools import accumulate, pairwise

import pytest
import torch

from pipeline.model.kernels import tiled_attention
from pipeline.model.kernels.cpu_attention import attend_per_sequence
from pipeline.model.kernels.tiled_attention import AttentionSpan


@pytest.mark.parametrize("head_dim", [2, 16, 24, 64, 128, 160])  # torch's kernel computes the last
@pytest.mark.parametrize(("layout", "kv_head_count"), [("bidirectional", 4), ("causal", 1), ("prefixes", 2)])
def test_output_and_gradients_match_fp64_reference(head_dim, layout, kv_head_count):
    torch.manual_seed(head_dim)
    lengths = [150, 1, 64, 65, *torch.randint(2, 200, (3,)).tolist()]
    bounds, is_causal = [0, *accumulate(lengths)], layout != "bidirectional"
    # fp32 rounding grows with the scores, and with the number of query heads whose gradients are summed.
    scale = 0.3 if head_dim <= 64 and not is_causal else min(0.3, 8 / head_dim)
    mask = torch.block_diag(*(torch.ones(length, length) for length in lengths)).bool()
    mask, prefix_spans = mask.tril() if is_causal else mask, []
    if layout == "prefixes":
        prefix_spans.append(AttentionSpan(slice(bounds[1], bounds[-1]), slice(0, 70)))
        prefix_spans += [AttentionSpan(slice(*pair), slice(70, 71 + pair[0] % 79)) for pair in pairwise(bounds[3:])]
    for queries, keys, _ in prefix_spans:
        mask[queries, keys] = True
    inputs = [(3 * torch.randn(sum(lengths), count, head_dim)).requires_grad_() for count in (4, *[kv_head_count] * 2)]
    query, key, value = (
        tensor.double().transpose(0, 1).repeat_interleave(4 // tensor.shape[1], 0) for tensor in inputs
    )
    expected = ((query @ key.mT * scale).masked_fill(~mask, -torch.inf).softmax(-1) @ value).transpose(0, 1).float()
    actual, gradient = attend_per_sequence(*inputs, lengths, scale, is_causal, prefix_spans), torch.randn_like(expected)
    results = ((output, *torch.autograd.grad(output, inputs, gradient)) for output in (actual, expected))
    torch.testing.assert_close(*results, atol=5e-4, rtol=1e-4)


def test_future_tokens_have_exactly_no_effect():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 100, 2, 16)
    spans = [AttentionSpan(slice(0, 100), slice(0, 100), causal=True)]
    expected = tiled_attention.compute_attention(query, key, value, spans, 0.25)
    key[70:], value[70:] = 1e4, 1e35
    assert torch.equal(tiled_attention.compute_attention(query, key, value, spans, 0.25)[:70], expected[:70])


@pytest.mark.parametrize("input_index", range(3))
def test_nan_in_a_query_key_or_value_reaches_the_output(input_index):
    """Otherwise a corrupt model would pass the checks for scores that are not finite."""
    inputs = torch.randn(3, 130, 2, 16)
    inputs[input_index, 70, 0, 3] = torch.nan
    output = attend_per_sequence(*inputs, [100, 30], 0.25, True, ())
    assert output[70, 0].isnan().any() and output[100:].isfinite().all()
