"""The initial weights of a preset."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pipeline.model.head_weights import initialize_head
from pipeline.model.model_spec import ModelSpec
from pipeline.model.packed_model import PackedModel

_OUTPUT_INIT_SCALE = 0.1
_TOTAL_COPY_GAIN = 2  # the sum over all layers of the factor by which attention copies its input
_MAX_COPY_WIDTH = 256  # above it, a copied output layer is scaled down, so that a token's own logit stays near 5


def initialize_weights(model: PackedModel, spec: ModelSpec, device: torch.device) -> Iterator[nn.Module]:
    """Initialize a preset's weights. Yield each layer once it is initialized, then the model.

    With model.init=normal, layers start close to the identity and predictions close to uniform, at any depth.
    With mimetic (Trockman and Kolter, 2023), the model starts out predicting the tokens in its context.
    """
    config, decoder, head = spec.config, model.transformer.model, model.transformer.get_output_embeddings()

    # transformers samples each weight twice, first in the constructor. Consume those numbers to match it for a seed.
    def advance_rng(parent: nn.Module) -> None:
        for module in parent.modules():
            if isinstance(module, nn.Embedding | nn.Linear):
                scratch = torch.empty(module.weight.shape)
                scratch.normal_() if isinstance(module, nn.Embedding) else scratch.uniform_()

    def initialize_module(parent: nn.Module, scale: float = 1) -> None:
        for name, module in parent.named_modules():
            if (weight := getattr(module, "weight", None)) is not None:
                values = torch.ones(weight.shape)
                if values.dim() == 2:
                    factor = (2 * len(decoder.layers)) ** -0.5 if name.endswith(("o_proj", "down_proj")) else scale
                    values.normal_(std=config.initializer_range).mul_(factor)
                module.weight = nn.Parameter(values.to(device))

    advance_rng(decoder)
    initialize_module(decoder.embed_tokens, spec.embedding_scale)
    for layer in decoder.layers:
        initialize_module(layer)
        if spec.has_mimetic_init:
            _set_identity_projections(layer.self_attn, config)
        yield layer
    initialize_module(decoder.norm)
    decoder.rotary_emb = type(decoder.rotary_emb)(config).to(device)
    if spec.labels:
        model.transformer.score.to_empty(device=device)
        initialize_head(model.transformer, spec.labels, missing_names=(), resets_output=True)
    elif config.tie_word_embeddings:
        head.weight = decoder.embed_tokens.weight
    elif spec.has_mimetic_init:
        factor = min(1, _MAX_COPY_WIDTH / config.hidden_size) / spec.embedding_scale
        head.weight = nn.Parameter(decoder.embed_tokens.weight.detach() * factor)
    else:
        advance_rng(head)
        initialize_module(head, _OUTPUT_INIT_SCALE)
    yield model


@torch.no_grad()
def _set_identity_projections(attention: Any, config: Any) -> None:
    """Make o_proj @ v_proj a multiple of the identity, on as many dimensions as the values have."""
    gain, group_size = min(1, _TOTAL_COPY_GAIN / config.num_hidden_layers), attention.num_key_value_groups
    values = nn.init.eye_(attention.v_proj.weight).mul_(gain**0.5)
    head_values = values.unflatten(0, (config.num_key_value_heads, -1)).repeat_interleave(group_size, 0)
    attention.o_proj.weight.copy_(head_values.flatten(0, 1).T / group_size)
