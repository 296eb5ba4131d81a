"""The steps that task=predict and task=embed share before they start workers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.errors import PipelineError
from pipeline.jobs import ParentProcessMemory
from pipeline.model.config import ModelConfig
from pipeline.settings.schema import Settings
from pipeline.settings.value_types import OverlongRecordRule
from pipeline.sources.files import Files
from pipeline.sources.labels import LabelSchema
from pipeline.sources.raw_records import find_field
from pipeline.tasks.model_lookup import ModelReference, build_model_config, find_task_model, hash_inference_inputs
from pipeline.tokenizer.record_encoder import EncodingRules, RecordEncoder
from pipeline.tokenizer.tokenizer import Tokenizer
from pipeline.utils.filesystem import compute_digest
from pipeline.utils.logging import log_warning
from pipeline.workers.fork_server import preload_torch

_ISSUE_MESSAGES = {
    "empty": "without text have a null result",
    "skipped": "longer than the context have a null result (task.overlong=skip)",
    "truncated": "longer than the context are truncated (task.overlong=truncate)",
    "uppercased": "with lowercase letters, which the tokenizer lacks, are converted to uppercase",
    "unknown": "with characters that the tokenizer lacks contain its unknown token",
}


def find_source(settings: Settings) -> Files | None:
    """Return None if data.path is unset."""
    task, node = settings.choices["task"], next(iter(settings.data.sources.values()))
    if settings.data.is_mixture or node._target_ != f"{Files.__module__}.{Files.__name__}":
        raise PipelineError(f"task={task} reads local files. Set data=files and data.path.")
    for name in ("skip_bad", "max_tokens"):
        if value := node.arguments.get(name):
            raise PipelineError(f"task={task} writes a row for every record, so unset data.{name}={value}.")
    return None if node.arguments.get("path") is None else node.build(cache_dir=settings.cache)


@dataclass(frozen=True)
class InferenceSetup:
    settings: Settings
    model: ModelReference
    model_config: ModelConfig
    memory: ParentProcessMemory

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        preload_torch(bool(settings.trainer.memory))
        memory, model = ParentProcessMemory.from_current_process(), find_task_model(settings, accepts_data=True)
        return cls(settings, model, build_model_config(settings, model.source), memory)

    @property
    def labels(self) -> LabelSchema | None:
        return LabelSchema.from_model_config(self.model.source.config or {})

    def compute_fingerprint(self, source: Files | None) -> str:
        options = {name: value for name, value in self.settings.task.to_dict().items() if name != "output"}
        model_hashes = hash_inference_inputs(self.settings, self.model.source)
        return compute_digest(model_hashes, source and source.get_fingerprint(), options)

    def get_job_arguments(self, fingerprint: str) -> dict[str, Any]:
        return {
            "model_config": self.model_config,
            "trainer": self.settings.trainer,
            "launch": self.settings.launch,
            "command_memory": self.memory.with_training_estimate(has_wandb=False),
            "seed": self.settings.seed,
            "fingerprint": fingerprint,
        }

    def scan_records(
        self, source: Files, overlong: OverlongRecordRule, is_likelihood: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Validate every record before the model is loaded. Return the fields of a `RecordJob`, and the summary."""
        config, column, labels = self.model_config, source.column, self.labels
        if labels and not labels.is_reward and isinstance(column, list):  # [TEXT,LABEL], as in training
            column = column[0]
        rules = EncodingRules(config.head_type, is_likelihood, config.context_length, overlong, column)
        encoder = RecordEncoder(Tokenizer(config.tokenizer_directory), rules)
        record_count, max_length, id_types = 0, 1, set()
        for record in source.iter_records():
            record_count += 1
            if encoded := encoder.encode_record(record):
                max_length = max(max_length, len(encoded.ids))
            if name := find_field(record.fields, ("id",)):
                value = record.fields[name]
                id_types.add("integer" if value is None or (type(value) is int and abs(value) < 2**63) else "string")
        if not record_count:
            raise PipelineError(f"{source.name} contains no records.")
        for kind, count in encoder.issue_counts.items():
            location = encoder.first_issue_locations[kind]
            log_warning(f"Records {_ISSUE_MESSAGES[kind]}: {count:,} of {record_count:,}, first {location}.")
        id_type = "string" if "string" in id_types else "integer" if id_types else "index"
        fields = {"source": source, "rules": rules, "record_count": record_count, "max_length": max_length}
        counts = {kind: encoder.issue_counts[kind] for kind in ("empty", "skipped", "truncated")}
        return fields | {"id_type": id_type}, {"records": record_count, **counts}


def require_source(settings: Settings) -> Files:
    if not (source := find_source(settings)):
        raise PipelineError(f"task={settings.choices['task']} requires data.path, the records to read.")
    return source


def resolve_output_path(output: str | None, default: Path) -> Path:
    path = Path(output).expanduser() if output else default
    if path.suffix.lower() != default.suffix:
        raise PipelineError(f"task.output must end in {default.suffix}, the format that it has; got {output}.")
    return path
