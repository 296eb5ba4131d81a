"""Resolves every `auto` setting that affects a run's result, once. No later stage changes a setting.

    seq_len                               the longest sample, or the model's default for documents (resolve/dataset.py)
    trainer.batch_size, .epochs           from the sizes of the data and the model (formulas in settings/auto.py)
    optim.lr, .weight_decay               from the model and the step count (likewise)
    model.init, optim.orthogonalization   from the model and the objective (likewise)
    adapter.tokens                        the tokens whose embeddings the base model never trained

A run that has started reuses its stored values. Settings that depend on the hardware are resolved by the workers.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.data.token_store import TokenStore
from pipeline.errors import PipelineError
from pipeline.jobs import LrSchedule
from pipeline.resolve.data_rules import is_outdated
from pipeline.resolve.dataset import find_parent_pretraining_run, get_dataset
from pipeline.resolve.inputs import RunInputs
from pipeline.resolve.stored_settings import restore_resolved_settings
from pipeline.resolve.teacher_model import validate_teacher_tokens
from pipeline.runs.run_directory import RunDirectory
from pipeline.settings import auto
from pipeline.settings.schema import flatten_dict
from pipeline.settings.validation import apply_overrides
from pipeline.tokenizer.cache import CachedTokenizer
from pipeline.tokenizer.chat import ChatTemplate
from pipeline.tokenizer.chat.conventions import detect_conventions
from pipeline.tokenizer.tokenizer import Tokenizer
from pipeline.utils.filesystem import read_json
from pipeline.utils.pretrained_source import PretrainedSource, fetch_optional_file, translate_load_errors

_SAMPLED_TOKENS = 1 << 22  # per source


@dataclass(frozen=True)
class ResolvedRun:
    inputs: RunInputs  # with the resolved settings
    tokenizer: CachedTokenizer
    dataset: Dataset
    schedule: LrSchedule
    batch_shift: int


def resolve_settings(inputs: RunInputs, directory: RunDirectory) -> ResolvedRun:
    """Build the tokenizer and the dataset, on which the values depend. This writes nothing to `directory`."""
    inputs, tokenizer = restore_resolved_settings(inputs, directory)
    if inputs.teacher:
        validate_teacher_tokens(inputs.teacher, tokenizer.directory)
    dataset = get_dataset(inputs, tokenizer)
    requested, trainer, batches = inputs.settings, inputs.settings.trainer, dataset.open_batches()
    epochs = auto.choose_epoch_count(len(batches)) if trainer.epochs == "auto" else trainer.epochs
    parent, pretraining = inputs.parent_run, find_parent_pretraining_run(inputs)
    is_annealing = bool(parent and not parent.has_same_batches(directory.identity))
    step_count = trainer.steps or batches.count_steps(epochs) + (parent.step if parent and is_annealing else 0)
    # Keep the stored schedule, although an epoch may now have another length.
    if is_outdated(directory.get_trained_record()):
        step_count = directory.read_summary().get("planned_steps", step_count)
    batches.save_cache()
    if not (inputs.objective.rollouts or any(statistics.trained_tokens for statistics in batches.compute_statistics())):
        raise PipelineError(
            f"No token contributes to the loss: every answer starts after seq_len={dataset.seq_len}. Raise seq_len."
        )
    if (lr := requested.optim.lr) == "auto":
        lr = auto.choose_learning_rate(requested, step_count, pretraining and pretraining.hidden_size)
    schedule = LrSchedule.from_fractions(step_count, lr, trainer.warmup, trainer.decay)
    schedule = parent.continue_schedule(schedule, is_annealing) if parent else schedule
    values: dict[str, Any] = {
        "seq_len": dataset.seq_len,
        "trainer.batch_size": dataset.batch_size,
        "trainer.epochs": epochs,
        "optim.lr": lr,
        "optim.weight_decay": auto.choose_weight_decay(requested, lr, step_count),
    }
    objective = inputs.objective
    values |= auto.choose_recipe(requested, (objective.head_type, objective.record_type) == ("causal_lm", "document"))
    if requested.adapter and requested.adapter.tokens == "auto":
        values["adapter.tokens"] = _find_untrained_tokens(inputs, tokenizer, dataset)
    flat_settings = flatten_dict(requested.to_dict())
    settings = apply_overrides(requested, {key: values[key] for key in values if flat_settings.get(key) == "auto"})
    batch_shift = compute_batch_shift(inputs, directory)
    return ResolvedRun(replace(inputs, settings=settings), tokenizer, dataset, schedule, batch_shift)


def compute_batch_shift(inputs: RunInputs, directory: RunDirectory) -> int:
    """Return the step-to-batch offset: the parent run's data continues at its position, and new data starts at 0."""
    if record := directory.get_trained_record():
        return record.batch_shift
    if parent := inputs.parent_run:
        return parent.record.batch_shift if parent.has_same_batches(directory.identity) else -parent.step
    pretraining = find_parent_pretraining_run(inputs)
    if pretraining and pretraining.record.identity["data.content"] == directory.identity["data.content"]:
        return pretraining.record.batch_shift + pretraining.step_count
    return 0


def _find_untrained_tokens(inputs: RunInputs, cached_tokenizer: CachedTokenizer, dataset: Dataset) -> list[str]:
    """Return the tokens whose embeddings an adapter must train, because the base model never trained them.

    These are the new tokens, plus the chat template's tokens if its stop token is not among the model's EOS ids.
    """
    assert inputs.model
    tokenizer = Tokenizer(cached_tokenizer.directory)
    token_ids = tokenizer.parse_token_names(
        [*(inputs.adapter.token_ids if inputs.adapter else ()), *cached_tokenizer.report.get("new_tokens", ())]
    )
    if dataset.has_chats and not inputs.adapter:
        stop_ids, template = _read_stop_ids(inputs.model), ChatTemplate(tokenizer)
        if detect_conventions(template).get_stop_ids(template)[1] not in stop_ids:
            blocks = (next(TokenStore(Path(path)).iter_blocks(_SAMPLED_TOKENS)) for path in dataset.stores.values())
            used_ids = {token for block in blocks for token in np.unique(block).tolist()}
            used_ids -= {*stop_ids, (inputs.model.config or {}).get("bos_token_id")}
            added_tokens = sorted(tokenizer.backend.get_added_tokens_decoder().items())
            token_ids += [index for index, token in added_tokens if index in used_ids and token.content.strip()]
    return tokenizer.format_token_names(dict.fromkeys(token_ids))


def _read_stop_ids(model: PretrainedSource) -> set[int]:
    config = model.config or {}
    with translate_load_errors("model.name", model.name):
        file = fetch_optional_file(model, "generation_config.json")
        configs = [config, config.get("text_config", {}), read_json(file) if file else {}]
    values = [entry["eos_token_id"] for entry in configs if entry.get("eos_token_id") is not None]
    return {token for value in values for token in (value if isinstance(value, list) else [value])}
