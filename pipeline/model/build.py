"""Resolves a `ModelSpec` and builds its model: for training, or on the meta device for memory planning."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import nn

from pipeline.errors import PipelineError
from pipeline.model import packed_model
from pipeline.model.config import ModelConfig
from pipeline.model.experts import install_experts_forward
from pipeline.model.hardware import Hardware
from pipeline.model.head_weights import apply_label_schema, unfreeze_head
from pipeline.model.heads import Head
from pipeline.model.isolation import probe_packing
from pipeline.model.kernels.cpu_layers import install_cpu_layers
from pipeline.model.loading import build_meta_model, get_quantization_options, load_config, load_pretrained
from pipeline.model.loss import get_balancing_coefficient
from pipeline.model.model_spec import ModelSpec
from pipeline.model.packed_model import PackedEncoder, PackedModel, get_backbone, get_decoder_layers
from pipeline.model.preset_weights import initialize_weights
from pipeline.settings.schema import ModelPreset
from pipeline.tokenizer.tokenizer import Tokenizer
from pipeline.utils.pretrained_source import PretrainedSource

# Not PhiMoE's router_jitter_noise, which is also a threshold at inference.
_STOCHASTIC_ATTRIBUTE_PATTERN = re.compile("dropout|pdrop|layerdrop|^(input_)?jitter_noise")


def build_model_spec(
    model_config: ModelConfig, tokenizer: Tokenizer, hardware: Hardware, max_sequence_length: int
) -> ModelSpec:
    base = model_config.base
    if isinstance(base, ModelPreset):
        source, config = None, _build_preset_config(base, tokenizer, model_config)
    else:
        source, config = base, _load_pretrained_config(base, tokenizer, model_config)
    if model_config.labels:
        apply_label_schema(config, model_config.labels, tokenizer.pad)
    return ModelSpec(
        config,
        source,
        model_config.adapter,
        hardware,
        max_sequence_length,
        model_config.trust_remote_code,
        {tokenizer.get_token_id(token): subword_ids for token, subword_ids in model_config.new_tokens.items()},
        tokenizer.parse_token_names(model_config.trainable_tokens),
        model_config.initial_adapter,
        model_config.head_type,
        labels=model_config.labels,
        has_mimetic_init=isinstance(base, ModelPreset) and base.init == "mimetic",
    )


def _build_preset_config(preset: ModelPreset, tokenizer: Tokenizer, model_config: ModelConfig) -> Any:
    """Both are Llama-style architectures. Qwen3 adds QK normalization, which keeps high learning rates stable."""
    is_masked = model_config.head_type == "masked_lm"
    mask_options = {"mask_token_id": tokenizer.mask, "pad_token_id": None} if is_masked else {}
    return (transformers.EuroBertConfig if is_masked else transformers.Qwen3Config)(
        vocab_size=tokenizer.vocab_size,
        num_hidden_layers=preset.layers,
        hidden_size=preset.width,
        num_attention_heads=preset.heads,
        num_key_value_heads=preset.kv_heads,
        head_dim=preset.width // preset.heads,
        intermediate_size=preset.mlp_width,
        max_position_embeddings=max(preset.context, model_config.seq_len),
        tie_word_embeddings=preset.tie_embeddings,
        bos_token_id=tokenizer.bos,
        eos_token_id=tokenizer.eos,
        **mask_options,
    )


def _load_pretrained_config(source: PretrainedSource, tokenizer: Tokenizer, model_config: ModelConfig) -> Any:
    config = load_config(source, model_config.trust_remote_code)
    if config.is_encoder_decoder or (packed_model.is_encoder_config(config) and model_config.head_type == "causal_lm"):
        hint = "" if config.is_encoder_decoder else " It is a masked language model: set trainer=mlm."
        raise PipelineError(f"model.name={source.name} is a {config.model_type}, not a causal language model.{hint}")
    token_count = tokenizer.vocab_size - len(model_config.new_tokens)
    if token_count > config.get_text_config().vocab_size:
        raise PipelineError(
            f"The tokenizer has {token_count:,} tokens, but model.name={source.name} has vocab_size="
            f"{config.get_text_config().vocab_size}. Set tokenizer.name to the model's tokenizer."
        )
    return config


def build_model(
    spec: ModelSpec,
    device: torch.device,
    is_compiled: bool = False,
    loss_chunk: int = 1024,
    shard: Callable[[nn.Module], object] | None = None,
) -> PackedModel:
    """`shard` is called on each layer once its weights exist, then on the model, so no rank holds all weights."""
    is_meta = device.type == "meta"
    if is_meta or not spec.source:
        transformer = build_meta_model(spec)
    elif shard:
        transformer = load_pretrained(spec, "auto")  # memory-mapped
    else:
        options = get_quantization_options(spec)
        transformer = load_pretrained(spec, spec.weight_dtype, device_map={"": device}, **options)
    stored_dtype = transformer.dtype
    if not spec.is_inference_only:
        install_experts_forward(transformer)

    peft_model = None
    if spec.adapter:
        from pipeline.model.lora import add_lora, load_adapter

        with device if is_meta else nullcontext():
            peft_model = add_lora(transformer, spec.adapter, spec.head_class.peft_task_type, spec.trainable_tokens)
        if spec.labels:
            unfreeze_head(transformer)
        if spec.initial_adapter and not is_meta:
            load_adapter(transformer, spec.initial_adapter)
    else:
        _freeze_unused_parameters(transformer, spec.head_class.from_transformer(transformer, spec.weight_dtype))
    _disable_stochastic_layers(transformer)
    model = (PackedEncoder if packed_model.is_encoder(transformer) else PackedModel)(
        transformer,
        spec.head_class,
        spec.hardware,
        spec.max_sequence_length,
        peft_model=peft_model,
        loss_chunk=loss_chunk,
        use_fused_loss=is_compiled,
        # An adapter freezes the routers, and the activation trace skips repeated layers and their routers.
        balancing_coefficient=0.0 if spec.adapter or is_meta else get_balancing_coefficient(transformer),
    )

    layers = get_decoder_layers(transformer)
    for module in () if is_meta else [*layers, model] if spec.source else initialize_weights(model, spec, device):
        _materialize_weights(module, stored_dtype, spec)
        if shard and module is not model:
            shard(module)
    if spec.hardware.device == "cpu" and not is_compiled and not shard:
        install_cpu_layers(transformer, spec.hardware.dtype, is_frozen=bool(spec.adapter))
    if shard:
        shard(model)
    if not is_meta:
        model.set_packing(probe_packing(model, device, spec.max_sequence_length))
    return model


def _freeze_unused_parameters(transformer: Any, head: Head) -> None:
    """Freeze modules that get no gradient from text, such as vision towers; weight decay would still shrink them."""
    backbone = get_backbone(transformer).named_parameters()
    used_weights = {weight for name, weight in backbone if not {"pooler", "contact_head"} & set(name.split("."))}
    for parameter in set(transformer.parameters()) - used_weights - set(head.get_parameters()):
        parameter.requires_grad_(False)


def _disable_stochastic_layers(transformer: Any) -> None:
    for name, module in transformer.named_modules():
        # Dropout and router jitter would make a sample's loss depend on the rest of its micro-batch.
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for attribute, value in list(vars(module).items()):
            if isinstance(value, float) and _STOCHASTIC_ATTRIBUTE_PATTERN.search(attribute):
                setattr(module, attribute, 0.0)
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # or evaluation repacks the 4-bit weights in place


def _materialize_weights(module: nn.Module, stored_dtype: torch.dtype, spec: ModelSpec) -> None:
    """Cast weights, and copy those that are still memory-mapped: they would be evicted under memory pressure."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and not (spec.adapter and parameter.requires_grad):
            dtype = spec.weight_dtype if parameter.dtype == stored_dtype or not spec.adapter else parameter.dtype
            parameter.data = parameter.data.to(dtype, copy=not parameter.untyped_storage().resizable())
