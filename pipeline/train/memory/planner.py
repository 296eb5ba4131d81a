"""Selects a run's memory plan, and stores it in the run directory."""

import importlib.util
import math
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace

import torch

from pipeline.distributed.context import DistributedContext
from pipeline.errors import PipelineError
from pipeline.jobs import TrainingJob
from pipeline.model.build import build_model
from pipeline.model.isolation import get_row_padding, supports_packing
from pipeline.model.kernels.tiled_attention import estimate_load_bytes, load_kernels
from pipeline.model.model_spec import ModelSpec
from pipeline.model.packed_model import get_decoder_layers
from pipeline.objectives import Objective
from pipeline.runs.run_records import MemoryPlan, MemorySummary, PlanRecord
from pipeline.settings import instantiate
from pipeline.train.data_loader import DataLoader, select_prefix_sharing
from pipeline.train.fast_path_check import COMPILER
from pipeline.train.memory.activation_trace import trace_activations
from pipeline.train.memory.estimator import MemoryEstimator
from pipeline.train.memory.monitor import GPU_CONTEXT_BYTES, TrainingMemoryBudget
from pipeline.train.memory.plan_report import build_no_fit_error
from pipeline.train.memory.plan_search import USABLE_FRACTION, PlanSearch
from pipeline.train.memory.reward_memory import build_reward_estimators
from pipeline.train.teacher import build_teacher_spec
from pipeline.utils.host_memory import get_anonymous_memory
from pipeline.utils.logging import log_warning
from pipeline.utils.units import format_size

_OOM_BACKOFF = 0.6  # after an OOM error, scales the memory above the minimum plan
_HOST_OVERHEAD = 35_000_000  # bytes of kernels, thread stacks and small objects that the first steps allocate
_HOST_BYTES_PER_TOKEN = 800  # per vocabulary entry; the export reloads the tokenizer
_HOST_BYTES_PER_SEQUENCE = 250  # span metadata for the current and the prefetched step
_COMPILE_BYTES = 300_000_000
_TYPICAL_RUNTIME_BYTES = 500_000_000
_HEAP_FRACTION = 0.1
_HEAP_OVERSHOOT = 200_000_000  # bytes that can be allocated between two memory samples
_COMPILE_BREAK_EVEN_SECONDS = 150
_ROW_COUNT_MARGIN = 1.25  # a later step may have more sequences than the first
_TYPICAL_MFU, _TYPICAL_PEAK_FLOPS = 0.35, 200e12


class MemoryPlanner:
    def __init__(
        self, job: TrainingJob, spec: ModelSpec, objective: Objective, fallbacks: Mapping[str, str] = {}
    ) -> None:
        self.fallbacks = dict(fallbacks)
        self.job, self.spec, self.objective = job, spec, objective
        self._on_cpu = spec.hardware.device == "cpu"
        instantiate.load_target(job.optimizer._target_)  # so that the measured runtime memory includes its library
        lengths = job.dataset.open_batches().get_sequences(0).lengths
        self._rollout_tokens = objective.rollouts.count_rank_tokens(job) if objective.rollouts else 0
        self._step_tokens = self._rollout_tokens * job.world_size or int(lengths.sum())
        estimator = self.build_estimator(spec)
        overhead = _HOST_OVERHEAD + _HOST_BYTES_PER_TOKEN * estimator.vocab_size
        overhead += _HOST_BYTES_PER_SEQUENCE * len(lengths) + _COMPILE_BYTES * estimator.compiled
        if estimator.needs_tiled_attention and job.plan_only:  # a plan does not wait for the compilation
            overhead += estimate_load_bytes()
        elif estimator.needs_tiled_attention:
            load_kernels(is_training=estimator.uses_tiled_attention)
        runtime_bytes = get_anonymous_memory() + overhead if self._on_cpu else GPU_CONTEXT_BYTES
        self.estimator = replace(estimator, runtime_bytes=runtime_bytes)
        if spec.is_quantized and estimator.quantizable_count < estimator.layer_count * estimator.params_per_layer / 2:
            log_warning("transformers cannot quantize most of this model's layers, so QLoRA saves little memory.")
        if job.trainer.compile is True and not estimator.compiled and COMPILER not in fallbacks:
            log_warning("trainer.compile is ignored: this model has experts, or cannot isolate packed sequences.")
        self.budget = TrainingMemoryBudget.from_job(job, spec.hardware)
        rank_tokens = -(-job.dataset.batch_size // job.world_size) * job.dataset.seq_len
        rank_tokens = estimator.rollout_tokens or rank_tokens
        fixed_rows = None if job.trainer.micro_batch_size == "auto" else job.trainer.micro_batch_size
        padding_factor = 1.0
        if padding := estimator.row_padding:
            row_count = math.ceil(_ROW_COUNT_MARGIN * len(lengths) / job.world_size)
            rank_tokens = max(rank_tokens, row_count * padding.count_tokens(spec.max_sequence_length))
            padding_factor = sum(map(padding.count_tokens, lengths.tolist())) / self._step_tokens
        self.search = PlanSearch(self.estimator, rank_tokens, job.dataset.seq_len, fixed_rows, padding_factor)

    def build_estimator(self, spec: ModelSpec) -> MemoryEstimator:
        job, config, model = self.job, spec.config.get_text_config(), build_model(spec, torch.device("meta"))
        layers, top_k = get_decoder_layers(model.transformer), getattr(config, "num_experts_per_tok", None)
        weights = [model.get_head().weight, *(weight for layer in layers for weight in layer.parameters())]
        matmul_size = sum(w.numel() * (top_k / len(w) if top_k and w.dim() == 3 else 1) for w in weights)
        attention_flops = 6 * len(layers) * config.hidden_size * spec.max_sequence_length
        flops = (4 if spec.adapter else 6) * matmul_size + attention_flops
        compiled = supports_packing(model.transformer) and not top_k and self._should_compile(flops)
        has_pairs = self.objective.record_type == "pair"
        estimator = MemoryEstimator.from_model(
            spec,
            model,
            optimizer=job.optimizer._target_,
            objective=self.objective.declare_memory(),
            shard_count=job.world_size if job.launch.sharding == "fsdp" else 0,
            compiled=compiled,
            flops_per_token=flops,
            rollout_tokens=self._rollout_tokens,
            teacher=self._build_teacher_estimator(spec),
            reward_models=build_reward_estimators(job.reward_functions, spec),
            row_padding=None if supports_packing(model.transformer) else get_row_padding(model, has_pairs),
        )
        if compiled and self._on_cpu:  # a compiled model does not use the CPU layers
            model = build_model(spec, torch.device("meta"), is_compiled=True)
        activations = trace_activations(model, compiled, has_pairs, is_sharded=bool(estimator.shard_count))
        return replace(estimator, activations=activations)

    def _build_teacher_estimator(self, student: ModelSpec) -> MemoryEstimator | None:
        if not self.job.teacher:
            return None
        spec = build_teacher_spec(self.job.teacher.config, student)
        return MemoryEstimator.from_model(spec, build_model(spec, torch.device("meta")))

    def _should_compile(self, flops_per_token: float) -> bool:
        """Decide from the total step count, not the remaining steps, so that a resumed run makes the same choice."""
        job, hardware = self.job, self.spec.hardware
        if COMPILER in self.fallbacks:
            return False
        if job.trainer.compile != "auto":
            return job.trainer.compile
        has_toolchain = importlib.util.find_spec("triton") and (os.environ.get("CC") or shutil.which("gcc"))
        flops = (hardware.get_peak_flops() or _TYPICAL_PEAK_FLOPS) * _TYPICAL_MFU * job.world_size
        seconds = job.steps * self._step_tokens * flops_per_token / flops
        is_supported = hardware.attention == "flash" and bool(has_toolchain or not torch.cuda.is_available())
        return is_supported and seconds > _COMPILE_BREAK_EVEN_SECONDS

    @property
    def limit(self) -> float:
        """The maximum predicted peak per process, in bytes."""
        return self.budget.get_process_limit(USABLE_FRACTION)

    def broadcast_plan(self, distributed: DistributedContext) -> MemoryPlan:
        """Select the plan on rank 0, using the smallest budget of any rank, and return it on all ranks."""
        self.budget = min(distributed.all_gather_object(self.budget), key=TrainingMemoryBudget.get_process_limit)
        plan = distributed.all_gather_object(self._select_plan() if distributed.is_main else None)[0]
        assert plan
        return plan

    def _select_plan(self) -> MemoryPlan:
        """Reuse the stored plan while it fits, because a different plan would change floating-point rounding."""
        job, search, hardware = self.job, self.search, self.spec.hardware
        explicit_bytes = self.budget.total if self.budget.is_explicit else None
        layout = [explicit_bytes, search.fixed_tokens, job.world_size, job.launch.sharding, hardware.device]
        record = PlanRecord.read(job.run_dir)
        is_compatible = record and record.layout == layout and record.plan.compiled == self.estimator.compiled
        plan = record.plan if record and is_compatible else None
        if plan and job.is_oom_retry:
            plan = self._find_smaller_plan(plan)
        elif not plan or self.estimator.estimate_peak(plan) > self.budget.get_process_limit():
            plan = search.find_fastest_plan(self.limit)
        if not plan:
            raise build_no_fit_error(self)
        PlanRecord(layout, plan, hardware.precision if self._on_cpu else None, self.fallbacks).write(job.run_dir)
        return plan

    def _find_smaller_plan(self, failed_plan: MemoryPlan) -> MemoryPlan:
        min_bytes, failed_bytes = self.search.get_min_bytes(), self.estimator.estimate_peak(failed_plan)
        plan = self.search.find_fastest_plan(min_bytes + _OOM_BACKOFF * (failed_bytes - min_bytes))
        if failed_bytes <= min_bytes or not plan:
            raise PipelineError(
                f"Training ran out of memory with the minimum plan ({failed_plan}). Free memory, or set "
                f"trainer.memory below {format_size(self.budget.compute_total(failed_bytes))} to list settings that "
                "fit."
            )
        return plan

    def _estimate_breakdown(self, plan: MemoryPlan) -> dict[str, int]:
        """If the budget has headroom, add a heap for reusing freed tensors, which is much faster on a CPU."""
        items = self.estimator.estimate_breakdown(plan)
        peak_bytes = sum(items.values())
        has_headroom = self._on_cpu and peak_bytes * 1.25 + _HEAP_OVERSHOOT < self.budget.get_process_limit()
        heap_bytes = round(min(peak_bytes * _HEAP_FRACTION, (peak_bytes - items["runtime"]) / 4))
        return items | {"heap": heap_bytes} if has_headroom else items

    def estimate_process_bytes(self, plan: MemoryPlan) -> int:
        return sum(self._estimate_breakdown(plan).values())

    def summarize_plan(self, plan: MemoryPlan) -> MemorySummary:
        items = {name: size * self.budget.process_count for name, size in self._estimate_breakdown(plan).items()}
        items = {"command": self.budget.parent_bytes} | items if self._on_cpu else items
        return MemorySummary(
            predicted_bytes=sum(items.values()), budget_bytes=self.budget.total, items=items, plan=asdict(plan)
        )

    def count_shared_tokens(self, plan: MemoryPlan) -> tuple[int, int]:
        """Return the first step's counts of shared tokens and of forward-pass tokens. Both are 0 without sharing."""
        job, model = self.job, build_model(self.spec, torch.device("meta"))
        model.is_packed, shared_count, token_count = supports_packing(model.transformer), 0, 0
        if self.objective.rollouts or not select_prefix_sharing(self.objective, model):  # rollouts are not known yet
            return 0, 0
        batches = job.dataset.open_batches()
        for rank in range(job.world_size):
            distributed = DistributedContext(torch.device("cpu"), rank, job.world_size)
            loader = DataLoader.from_model(self.objective, model, distributed, job.seed, plan.micro_batch_tokens)
            for batch in loader.load_step(batches, job.schedule.start_step + 1, job.batch_shift).micro_batches:
                shared_count += batch.prefix_layout.shared_token_count if batch.prefix_layout else 0
                token_count += len(batch.tokens)
        return shared_count, token_count

    def needs_dry_run(self, plan: MemoryPlan) -> bool:
        """On a CPU a dry run takes seconds, so skip it if twice the predicted peak fits the budget."""
        # Use a constant `runtime_bytes`: the measured value differs between ranks, and all ranks must agree.
        peak_bytes = replace(self.estimator, runtime_bytes=_TYPICAL_RUNTIME_BYTES).estimate_peak(plan)
        return not self._on_cpu or plan.compiled or 2 * peak_bytes > self.budget.get_process_limit()

    def compute_mfu(self, tokens_per_second: float) -> dict[str, float]:
        peak_bytes = self.spec.hardware.get_peak_flops()
        return (
            {"mfu": tokens_per_second * self.estimator.flops_per_token / peak_bytes / self.job.world_size}
            if peak_bytes
            else {}
        )
