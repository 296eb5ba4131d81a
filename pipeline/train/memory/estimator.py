"""Estimates a process's peak memory: the resident components, plus the largest of the phases, which never overlap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from pipeline.data.padded_rows import RowPadding
from pipeline.model.experts import find_expert_modules, get_expert_weights
from pipeline.model.hardware import Hardware
from pipeline.model.hybrid import get_scan_chunk_size, get_scan_head_count
from pipeline.model.isolation import supports_packing
from pipeline.model.kernels.cpu_attention import should_use_tiled_kernel
from pipeline.model.kernels.efficient_attention import get_max_padded_tokens
from pipeline.model.kernels.grouped_matmul import MAX_DEQUANTIZED_ELEMENTS
from pipeline.model.model_spec import ModelSpec
from pipeline.model.packed_model import PackedModel, get_decoder_layers
from pipeline.objectives.contract import MemoryDeclaration
from pipeline.runs.run_records import MemoryPlan
from pipeline.train.memory.activation_trace import ActivationBytes, get_mlp_size
from pipeline.train.optimizer import estimate_optimizer_memory, group_parameters_by_role

_NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # 4 bits, 1 byte per block of 64, and 1 float per 256 blocks
_SCALE_BYTES = 4 / 64  # of the dequantized block scales, per weight
_STACKING_COPY_COUNT = 2  # transformers stacks the separate experts, then concatenates the gate and up stacks
_SM_COUNT = 132  # of an H100
_MLP_BUFFER_COUNT, _HIDDEN_BUFFER_COUNT = 4, 16  # fp32 buffers that a layer holds at its peak, without autograd
_SCAN_BUFFER_COUNT = 6
_CACHE_TO_MICRO_BATCH_RATIO = 8  # a token's keys and values are much smaller than its activations in training

Components = Mapping[str, float]  # component name -> bytes


def get_rollout_cache_tokens(rank_tokens: int, plan: MemoryPlan) -> int:
    """Return the capacity of the KV cache for sampling in training. It shrinks with the plan's micro-batch."""
    return min(rank_tokens, _CACHE_TO_MICRO_BATCH_RATIO * plan.micro_batch_tokens)


@dataclass(frozen=True)
class MemoryEstimator:
    hardware: Hardware
    adapter: str
    weight_itemsize: int
    layer_count: int
    params_per_layer: int
    can_checkpoint: bool
    is_causal: bool
    hidden_size: int
    mlp_size: int
    scan_size: int  # elements per token of a scan's chunk-by-chunk matrices; 0 without a scan
    head_count: int
    kv_size: int  # elements of one token's key in one layer
    uses_tiled_attention: bool
    max_sequence_length: int
    vocab_size: int  # outputs of the head
    has_capped_logits: bool
    has_frozen_linear_head: bool
    trains_token_rows: bool  # peft then copies the embedding matrix and its gradient
    trainable_sizes: dict[str, list[int]]  # element counts of the trainable parameters, by role
    parameter_count: int
    linear_sizes: list[int]  # element counts of the frozen weights that QLoRA quantizes
    expert_shapes: list[torch.Size]  # of the routed experts' stacks of matrices
    quantizes_experts: bool  # under QLoRA
    runtime_bytes: int = 0
    reward_models: Sequence["MemoryEstimator"] = ()

    # Only training sets these fields.
    optimizer: str = ""  # its _target_
    objective: MemoryDeclaration = field(default_factory=MemoryDeclaration)
    activations: ActivationBytes = field(default_factory=ActivationBytes)
    shard_count: int = 0  # 0 without FSDP
    compiled: bool = False
    flops_per_token: float = 0
    rollout_tokens: int = 0  # see `RolloutSettings.count_rank_tokens`; 0 if the objective does not sample
    teacher: "MemoryEstimator | None" = None
    row_padding: RowPadding | None = None

    @classmethod
    def from_model(cls, spec: ModelSpec, model: PackedModel, **fields: Any) -> Self:
        transformer, config = model.transformer, spec.config.get_text_config()
        head, layers = model.get_head(), get_decoder_layers(transformer)
        experts = find_expert_modules(transformer).values()
        # transformers does not quantize subclasses of these types, such as Falcon's.
        linear_weights = [module.weight for module in transformer.modules() if type(module) in (nn.Linear, Conv1D)]
        roles = {} if spec.is_inference_only else group_parameters_by_role(transformer)
        head_count = getattr(config, "num_attention_heads", 1)
        # Gemma 4's layers differ in shape, and its config refuses to give one value for all.
        layer_configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        return cls(
            hardware=spec.hardware,
            adapter=spec.adapter.kind if spec.adapter else "none",
            weight_itemsize=spec.weight_dtype.itemsize,
            layer_count=len(layers) or config.num_hidden_layers,
            params_per_layer=sum(p.numel() for layer in layers for p in layer.parameters()) // max(1, len(layers)),
            can_checkpoint=bool(layers) and transformer.supports_gradient_checkpointing,
            is_causal=model.is_causal,
            hidden_size=config.hidden_size,
            mlp_size=get_mlp_size(config),
            scan_size=get_scan_head_count(transformer) * get_scan_chunk_size(transformer),
            head_count=head_count,
            kv_size=max(map(_get_kv_size, layer_configs)),
            uses_tiled_attention=any(_uses_tiled_attention(model, config) for config in layer_configs),
            max_sequence_length=spec.max_sequence_length,
            vocab_size=len(head.weight),
            has_capped_logits=bool(head.softcap),
            has_frozen_linear_head=head.is_frozen_linear,
            trains_token_rows=bool(spec.trainable_tokens),
            trainable_sizes={role: [parameter.numel() for parameter in group] for role, group in roles.items()},
            parameter_count=sum(parameter.numel() for parameter in transformer.parameters()),
            linear_sizes=[
                w.numel() for w in linear_weights if spec.adapter and not w.requires_grad and w is not head.weight
            ],
            expert_shapes=[weight.shape for module in experts for weight in get_expert_weights(module).values()],
            quantizes_experts=bool(spec.adapter and not spec.adapter.unquantized_experts),
            **fields,
        )

    @cached_property
    def trainable_count(self) -> int:
        return sum(map(sum, self.trainable_sizes.values()))

    @property
    def needs_tiled_attention(self) -> bool:
        """Whether this model, its teacher or a reward model uses the kernel."""
        return any(model.uses_tiled_attention for model in (self, self.teacher, *self.reward_models) if model)

    @cached_property
    def _expert_count(self) -> int:
        """The parameter count of the routed experts."""
        return sum(shape.numel() for shape in self.expert_shapes)

    @cached_property
    def quantizable_count(self) -> int:
        return sum(self.linear_sizes) + self._expert_count * self.quantizes_experts

    @cached_property
    def _largest_stack(self) -> torch.Size:
        return max(self.expert_shapes, key=torch.Size.numel, default=torch.Size([0]))

    @cached_property
    def _expert_workspace(self) -> float:
        """The bytes of a stack that is cast or dequantized for one product, and of its gradient."""
        size, itemsize = self._largest_stack.numel(), self.hardware.dtype.itemsize
        if self.adapter == "none":
            return size * (4 + itemsize * (itemsize < 4)) if self.optimizer else 0
        if self.adapter == "lora" or not self.quantizes_experts:
            return 0
        is_whole = size <= MAX_DEQUANTIZED_ELEMENTS[self.hardware.device]
        return (size if is_whole else self._largest_stack[1:].numel()) * itemsize + size * _SCALE_BYTES

    @cached_property
    def _optimizer_bytes(self) -> tuple[float, float]:
        """The optimizer's state and workspace."""
        if not self.optimizer:
            return 0, 0
        return estimate_optimizer_memory(self.optimizer, self.trainable_sizes, self.hardware.device)

    def estimate_resident(self) -> Components:
        shard_count, quantized_count = self.shard_count or 1, self.quantizable_count * (self.adapter == "qlora")
        unquantized_count = self.parameter_count - self.trainable_count - quantized_count
        weights = quantized_count * _NF4_BYTES + unquantized_count * self.weight_itemsize + self.trainable_count * 4
        frozen_items: dict[str, float] = {}
        if self.objective.copies_trainable_weights:
            frozen_items["reference weights"] = self.trainable_count * 4 / shard_count
        if self.teacher and self.rollout_tokens:
            frozen_items["teacher"] = self.teacher.estimate_resident()["weights"]
        if self.reward_models:
            frozen_items["reward models"] = sum(model.estimate_resident()["weights"] for model in self.reward_models)
        # FSDP holds the unsharded embeddings, the current layer, the next layer and its all-gather buffer.
        gathered_count = self.parameter_count - max(0, self.layer_count - 3) * self.params_per_layer
        return {
            "runtime": self.runtime_bytes,
            "weights": weights / shard_count + gathered_count * self.hardware.dtype.itemsize * bool(self.shard_count),
            "gradients": self.trainable_count * 4 / shard_count,
            "optimizer state": self._optimizer_bytes[0] / shard_count,
            **frozen_items,
            **self.objective.resident_bytes,
        }

    def estimate_inference(self, token_count: int, loss_chunk: int, has_kv_cache: bool) -> Components:
        """The scoring or generation phase. Without a backward pass, only one layer's activations are live."""
        itemsize = self.hardware.dtype.itemsize
        workspace = 4 * (_MLP_BUFFER_COUNT * self.mlp_size + _HIDDEN_BUFFER_COUNT * self.hidden_size)
        workspace += 4 * _SCAN_BUFFER_COUNT * self.scan_size
        phase = {
            "logits": loss_chunk * self.vocab_size * (itemsize + 4),
            "temporaries": token_count * workspace + self._expert_workspace,
        }
        # Keys and values, which the CPU kernel stores in fp32, and half as much for the copies that attention reads.
        cache_itemsize = 4 if self.hardware.device == "cpu" else itemsize
        cache_bytes = 3 * token_count * self.layer_count * self.kv_size * cache_itemsize
        return phase | {"KV cache": cache_bytes} if has_kv_cache else phase

    def estimate_reward_workspace(self) -> float:
        """The reward models run one after another."""
        phases = (model.estimate_inference(model.max_sequence_length, 0, False) for model in self.reward_models)
        return max((sum(phase.values()) for phase in phases), default=0)

    def estimate_training_phases(self, plan: MemoryPlan) -> dict[str, Components]:
        itemsize, tokens, trains_all = self.hardware.dtype.itemsize, plan.micro_batch_tokens, self.adapter == "none"
        if self.row_padding:  # the plan counts padded tokens, but one sequence may exceed it
            tokens = max(tokens, self.row_padding.count_tokens(self.max_sequence_length))
        stored_layers, per_token = self.layer_count - plan.checkpointed_layers, self.activations
        live_layers = max(stored_layers, 1)  # recomputing a checkpointed layer materializes its activations
        residual_itemsize = 4 if (trains_all and not self.shard_count) or self.hardware.device == "cpu" else itemsize
        residual_bytes = tokens * self.hidden_size * residual_itemsize
        activations = tokens * (live_layers * per_token.per_layer + per_token.non_layer)
        field_bytes = min(self.objective.token_bytes, 24 * self.vocab_size)  # trainer.top_k may exceed the vocabulary
        activations += plan.checkpointed_layers * residual_bytes + tokens * field_bytes
        if trains_all and itemsize < 4 and not self.shard_count:  # autocast's 16-bit copies of the weights
            activations += live_layers * (self.params_per_layer - self._expert_count // self.layer_count) * itemsize

        head_size = self.vocab_size * self.hidden_size * trains_all
        max_matrix_size = max(self.linear_sizes or self.trainable_sizes.get("matrix", [0]))
        # The attention kernel's buffers reuse the memory of the MLP's activations, whose backward pass runs first.
        attention_bytes = max(0, self._estimate_attention(tokens) - tokens * per_token.freed_before_attention)
        backward_bytes = tokens * per_token.workspace + attention_bytes
        # An embedding's gradient is dense, and a classifier's input embedding is much larger than its head.
        backward_bytes += 4 * max(head_size, max(self.trainable_sizes.get("embedding", [0])) * trains_all)
        backward_bytes += max(max_matrix_size * 4 * (self.adapter != "lora"), self._expert_workspace)
        backward_bytes += self._estimate_reduce_scatter(self.params_per_layer)
        update_bytes = max(
            self._optimizer_bytes[1],
            self._estimate_reduce_scatter(self.parameter_count - self.layer_count * self.params_per_layer),
            2 * self.vocab_size * self.hidden_size * itemsize * self.trains_token_rows,
        )
        phases: dict[str, Components] = {
            "loss": {
                "activations": activations - (0 if stored_layers else tokens * per_token.per_layer),
                "logits": min(plan.loss_chunk, tokens) * self.vocab_size * self._get_bytes_per_logit(),
                "temporaries": 2 * residual_bytes + head_size * (8 if itemsize == 4 else 4 + 2 * itemsize),
            },
            "backward": {"activations": activations, "temporaries": backward_bytes},
            "update": {"temporaries": update_bytes},
        }
        if self.expert_shapes:  # gradients and optimizer state do not exist yet
            stacking_bytes = _STACKING_COPY_COUNT * self._largest_stack.numel() * self.weight_itemsize
            state_bytes = (self.trainable_count * 4 + self._optimizer_bytes[0]) / (self.shard_count or 1)
            phases["loading"] = {"temporaries": max(0, stacking_bytes - state_bytes)}
        for name in ("loss", "backward") if plan.reduces_once else ():
            phases[name] = {**phases[name], "unsharded gradients": self.trainable_count * 4}
        if self.objective.generation_tokens:
            phases["generation"] = self.estimate_inference(self.objective.generation_tokens, plan.loss_chunk, True)
        if cache_tokens := get_rollout_cache_tokens(self.rollout_tokens, plan):
            phases["sampling"] = self.estimate_inference(cache_tokens, plan.loss_chunk, True)
        if self.reward_models:
            phases["reward"] = {"temporaries": self.estimate_reward_workspace()}
        return phases | self._estimate_teacher_phases(plan, phases["loss"])

    def _estimate_teacher_phases(self, plan: MemoryPlan, loss_phase: Components) -> dict[str, Components]:
        if not self.teacher:
            return {}
        tokens, chunk = plan.micro_batch_tokens, min(plan.loss_chunk, plan.micro_batch_tokens)
        forward_phase = self.teacher.estimate_inference(tokens, chunk, False)
        logits_bytes = 16 * chunk * self.teacher.vocab_size  # its logits, its log-probabilities and two temporaries
        if self.rollout_tokens:
            teacher_bytes = logits_bytes + 4 * tokens * self.teacher.hidden_size
            return {"teacher": forward_phase, "loss": {**loss_phase, "logits": loss_phase["logits"] + teacher_bytes}}
        # It is freed before the student is built, so only its excess over the student's resident memory counts.
        total_bytes = self.teacher.estimate_resident()["weights"] + forward_phase["temporaries"] + logits_bytes
        excess_bytes = total_bytes + self.runtime_bytes - sum(self.estimate_resident().values())
        return {"teacher": {"teacher, before training": max(0, excess_bytes)}}

    def estimate_breakdown(self, plan: MemoryPlan) -> dict[str, int]:
        """Return bytes per component in training. The values sum to the peak."""
        phases, items = self.estimate_training_phases(plan).values(), dict(self.estimate_resident())
        remaining_bytes = max(sum(phase.values()) for phase in phases)
        # List each component at its largest, so that the breakdown shows the components of every phase.
        for name in dict.fromkeys(name for phase in phases for name in phase if name != "temporaries"):
            items[name] = min(remaining_bytes, max(phase.get(name, 0) for phase in phases))
            remaining_bytes -= items[name]
        return {name: round(size) for name, size in (items | {"temporaries": remaining_bytes}).items()}

    def estimate_peak(self, plan: MemoryPlan) -> int:
        return sum(self.estimate_breakdown(plan).values())

    def _get_bytes_per_logit(self) -> int:
        itemsize, method = self.hardware.dtype.itemsize, self.objective.loss_method
        if method == "map_logits" or (method == "log_probs" and not self.has_frozen_linear_head):
            return 16 + 8 * self.has_capped_logits  # the logits, a function of them, and both gradients
        if self.compiled:
            return 2 * itemsize
        if self.hardware.device == "cpu" and itemsize < 4:
            return itemsize
        return 4 + (itemsize if itemsize < 4 else 0) + 4 * self.has_capped_logits

    def _estimate_attention(self, tokens: int) -> int:
        if self.hardware.attention == "efficient":  # the fp32 query gradient, plus four outputs per group
            return (get_max_padded_tokens(tokens) * 4 + 4 * tokens * self.hardware.dtype.itemsize) * self.hidden_size
        # Deterministic flash attention allocates one copy of the query gradient per group of multiprocessors.
        copy_count = -(-_SM_COUNT // (self.head_count * -(-tokens // self.max_sequence_length)))
        return copy_count * tokens * self.hidden_size * 4 if self.hardware.attention == "flash" else 0

    def _estimate_reduce_scatter(self, parameter_count: int) -> int:
        """FSDP holds the unsharded gradient, plus an fp32 copy as the send buffer."""
        is_reduced = self.shard_count and self.adapter == "none"
        return parameter_count * (self.hardware.dtype.itemsize + 4) if is_reduced else 0


def _get_kv_size(config: Any) -> int:
    head_count = getattr(config, "num_attention_heads", 1)
    is_latent = getattr(config, "qk_head_dim", None)  # the cache stores latent attention's expanded keys
    kv_head_count = head_count if is_latent else getattr(config, "num_key_value_heads", None) or head_count
    return kv_head_count * _get_head_dim(config)


def _get_head_dim(config: Any) -> int:
    head_dim = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return head_dim or config.hidden_size // getattr(config, "num_attention_heads", 1)


def _uses_tiled_attention(model: PackedModel, layer_config: Any) -> bool:
    """Return whether such a layer can call the kernel. Sliding windows and sinks are ignored: they vary by layer."""
    return (
        model.hardware.attention == "cpu"
        and supports_packing(model.transformer)
        and not getattr(layer_config, "attn_logit_softcapping", None)
        and should_use_tiled_kernel(_get_head_dim(layer_config), model.hardware.dtype, model.is_causal)
    )
