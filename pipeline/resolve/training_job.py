"""Builds the job that the training workers receive."""

from pathlib import Path

from pipeline.evaluation.requests import Task
from pipeline.jobs import ParentProcessMemory, ReferenceModelSpec, TrainingJob
from pipeline.model.config import ModelConfig
from pipeline.resolve.auto_settings import ResolvedRun
from pipeline.resolve.dataset import find_longest_document
from pipeline.resolve.inputs import RunInputs
from pipeline.resolve.parent_run import find_reference_checkpoint
from pipeline.resolve.pretrained import get_adapter_tokens
from pipeline.resolve.teacher_model import validate_teacher_context
from pipeline.runs.checkpoint_directory import read_state
from pipeline.runs.run_directory import RunDirectory
from pipeline.runs.weight_files import ADAPTER_WEIGHTS
from pipeline.settings.schema import Component, ModelPreset
from pipeline.tokenizer.cache import CachedTokenizer
from pipeline.utils.filesystem import compute_digest


def build_training_job(
    run: ResolvedRun, directory: RunDirectory, memory: ParentProcessMemory, tasks: list[Task]
) -> TrainingJob:
    inputs, settings, dataset = run.inputs, run.inputs.settings, run.dataset
    stores = {name: Path(store) for name, store in dataset.stores.items()}
    longest_document = None if inputs.objective.record_type == "document" else find_longest_document(stores)
    max_length = (
        min(longest_document.length, dataset.seq_len)
        if longest_document and settings.packer.isolate
        else dataset.seq_len
    )
    model_config = _build_model_config(inputs, run.tokenizer, dataset.seq_len)
    if rollouts := inputs.objective.rollouts:
        max_length = min(max_length + rollouts.max_tokens, model_config.context_length)
    if inputs.teacher:
        validate_teacher_context(inputs.teacher, max_length)
    optimizer_arguments = {**settings.optim.arguments, "lr": run.schedule.peak_lr}
    return TrainingJob(
        model_config=model_config,
        optimizer=Component(_target_=settings.optim._target_, arguments=optimizer_arguments),
        trainer=settings.trainer,
        launch=settings.launch,
        dataset=dataset,
        tasks=tasks,
        rank_by=settings.evaluate.rank_by,
        reference=_build_reference_spec(inputs, directory),
        # A store's name hashes the tokenizer, so this detects nodes whose separate caches hold different tokenizers.
        fingerprint=compute_digest(directory.id, [path.name for path in stores.values()], settings.evaluate.to_dict()),
        run_dir=directory.path.absolute(),
        run_id=directory.id,
        seed=settings.seed,
        schedule=run.schedule,
        batch_shift=run.batch_shift,
        max_sequence_length=max_length + inputs.objective.added_token_count,
        longest_sample_info=f"{longest_document.length:,} tokens, {longest_document.get_location(inputs)}"
        if longest_document
        else None,
        command_memory=memory,
        teacher=inputs.teacher,
        reward_functions=inputs.reward_functions,
    )


def _build_model_config(inputs: RunInputs, tokenizer: CachedTokenizer, seq_len: int) -> ModelConfig:
    model, adapter = inputs.settings.model, inputs.settings.adapter
    base = model if isinstance(model, ModelPreset) else inputs.model
    assert base
    adapter_tokens = get_adapter_tokens(inputs.settings, inputs.adapter) if inputs.adapter else {}
    return ModelConfig(
        base=base,
        tokenizer_directory=tokenizer.directory,
        head_type=inputs.objective.head_type,
        labels=inputs.resolve_labels(),
        trust_remote_code=model.trust_remote_code,
        seq_len=seq_len,
        adapter=adapter,
        new_tokens=adapter_tokens | tokenizer.report.get("new_tokens", {}) if inputs.model else {},
        trainable_tokens=adapter.tokens if adapter and adapter.tokens != "auto" else (),
        initial_adapter=inputs.adapter.directory / ADAPTER_WEIGHTS if inputs.adapter else None,
    )


def _build_reference_spec(inputs: RunInputs, directory: RunDirectory) -> ReferenceModelSpec:
    """The cache key excludes training-only settings, so that the jobs of a sweep share reference scores."""
    settings = inputs.settings
    uses_reference = inputs.objective.uses_reference_model
    checkpoint = find_reference_checkpoint(settings, inputs.parent_run) if uses_reference else None
    weight_key_prefixes = ("model.", "tokenizer.", "adapter.content", "adapter.kind", "objective's source")
    weight_identity = {key: value for key, value in directory.identity.items() if key.startswith(weight_key_prefixes)}
    if settings.adapter and settings.adapter.kind == "qlora" and not settings.adapter.unquantized_experts:
        weight_identity["quantized experts"] = True
    if isinstance(settings.model, ModelPreset):  # the identity has `auto`, which is `normal` in an earlier run
        weight_identity["model.init"] = settings.model.init
    init_seed = None if inputs.model else settings.seed
    checkpoint_digest = checkpoint and read_state(checkpoint)["digest"]
    key = compute_digest(weight_identity, init_seed, checkpoint_digest, settings.trainer.objective)
    return ReferenceModelSpec(key, inputs.cache_dir / "references", checkpoint)
