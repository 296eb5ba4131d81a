"""Chooses inference batch sizes that fit the memory budget."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from pipeline.errors import PipelineError
from pipeline.model.build import build_model
from pipeline.model.kernels.tiled_attention import load_kernels
from pipeline.model.model_spec import ModelSpec
from pipeline.scoring import ScoringFunctions
from pipeline.train.memory.estimator import MemoryEstimator
from pipeline.train.memory.monitor import GPU_CONTEXT_BYTES, TrainingMemoryBudget
from pipeline.train.memory.plan_search import SATURATION_TOKENS, USABLE_FRACTION
from pipeline.train.memory.reward_memory import build_reward_estimators
from pipeline.utils.host_memory import get_anonymous_memory
from pipeline.utils.units import format_size

_HOST_OVERHEAD = 100_000_000  # bytes of kernels and of allocations that remain after loading
_NUMBA_BYTES = 30_000_000  # allocated by the first call of any numba function, such as the decoding kernel
_LOSS_CHUNK = {"cpu": 256, "cuda": 1024}
_MAX_GENERATION_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 18}


@dataclass(frozen=True)
class InferenceMemoryPlan:
    estimator: MemoryEstimator
    budget: TrainingMemoryBudget
    loss_chunk: int

    @classmethod
    def from_spec(
        cls, spec: ModelSpec, budget: TrainingMemoryBudget, reward_functions: ScoringFunctions | None
    ) -> Self:
        model, device = build_model(spec, torch.device("meta")), spec.hardware.device
        reward_models = build_reward_estimators(reward_functions, spec)
        estimator = MemoryEstimator.from_model(spec, model, reward_models=reward_models)
        if estimator.needs_tiled_attention:
            load_kernels(is_training=False)
        overhead = _HOST_OVERHEAD + (0 if estimator.needs_tiled_attention else _NUMBA_BYTES)
        runtime_bytes = get_anonymous_memory() + overhead if device == "cpu" else GPU_CONTEXT_BYTES
        return cls(replace(estimator, runtime_bytes=runtime_bytes), budget, _LOSS_CHUNK[device])

    def estimate_peak(self, token_count: int, has_kv_cache: bool = False) -> int:
        phase = self.estimator.estimate_inference(token_count, self.loss_chunk, has_kv_cache)
        # Added rather than a phase of its own, because `_get_token_capacity` requires a linear estimate.
        fixed_bytes = sum(self.estimator.estimate_resident().values()) + self.estimator.estimate_reward_workspace()
        return round(fixed_bytes + sum(phase.values()))

    @property
    def micro_batch_tokens(self) -> int:
        return min(SATURATION_TOKENS[self.estimator.hardware.device], self._get_token_capacity())

    @property
    def generation_tokens(self) -> int:
        """A power of two: batches affect rounding, so they should not change with every byte of free memory."""
        capacity = max(1, self._get_token_capacity(has_kv_cache=True))
        return min(_MAX_GENERATION_TOKENS[self.estimator.hardware.device], 1 << (capacity.bit_length() - 1))

    @property
    def peak_bytes(self) -> int:
        return self.estimate_peak(self.generation_tokens, has_kv_cache=True)

    @property
    def has_headroom(self) -> bool:
        return 2 * self.peak_bytes < self.budget.get_process_limit()

    def check_length(self, token_count: int, has_kv_cache: bool = False) -> None:
        if token_count > self._get_token_capacity(has_kv_cache):
            required_bytes = self.budget.compute_total(self.estimate_peak(token_count, has_kv_cache)) / USABLE_FRACTION
            subject = f"an item of {token_count:,} tokens" if token_count > 1 else "this model"
            subject += " with the reward models in reward.functions" * bool(self.estimator.reward_models)
            verb, hint = ("Generating", "lower max_tokens, ") if has_kv_cache else ("Scoring", "")
            raise PipelineError(
                f"{verb} {subject} needs {format_size(required_bytes)} of memory, but the budget "
                f"is {format_size(self.budget.total)}. Raise trainer.memory, {hint}or set trainer.precision=bf16."
            )

    @property
    def free_bytes(self) -> float:
        return self.budget.get_process_limit(USABLE_FRACTION) - self.estimate_peak(0)

    def _get_token_capacity(self, has_kv_cache: bool = False) -> int:
        return int(self.free_bytes / (self.estimate_peak(1, has_kv_cache) - self.estimate_peak(0)))
