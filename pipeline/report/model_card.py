"""The README.md of model/ and adapter/. It may be published, so it has no path and no text from the data."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from pipeline.report.console import build_score_table
from pipeline.runs.managed_files import ManagedDirectory
from pipeline.runs.run_records import RunRecord
from pipeline.runs.stored_run import StoredRun

MODEL_CARD_FILE = "README.md"

_GROUPS = ("trainer", "reward", "adapter", "optim", "model", "packer", "seq_len", "seed")
# The only strings that are published. Any other may be a path, or text such as a prompt.
_NAME_KEYS = ("optim", "packer", "adapter.kind", "adapter.modules", "trainer.objective", "trainer.precision")
_NAME_PATTERN = re.compile(r"[\w.-]+")
_MARKDOWN_CHARACTERS = re.compile(r"[\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_])")


def write_model_cards(run: StoredRun) -> None:
    """A card that the user wrote or edited is preserved."""
    for name, config_name in (("model", "config.json"), ("adapter", "adapter_config.json")):
        if (run.directory / name / config_name).exists():
            card = format_model_card(run, is_adapter=name == "adapter")
            ManagedDirectory(run.directory / name).write_file(MODEL_CARD_FILE, card)


def format_model_card(run: StoredRun, is_adapter: bool) -> str:
    record, summary = RunRecord.read(run.directory), run.summary
    assert record
    base_name, commit = record.base or (None, None)
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": _get_pipeline_tag(run, record),
        **({"base_model": base_name} if commit else {}),
        **({"base_model_relation": "adapter" if is_adapter else "finetune"} if commit else {}),
    }
    if commit:
        origin = f"from `{base_name}`, at commit `{commit}`"
    elif base_name:
        origin = f"from a local model with the content hash `{record.identity['model.content']}`"
    else:
        origin = "from random weights"
    parameters = summary["parameters"]
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {'LoRA adapter' if is_adapter else 'Model'} {summary['id']}",
        f"Trained {origin}, for {summary['steps']:,} steps on {summary['tokens']:,} tokens. "
        f"{parameters['trained']:,} of {parameters['total']:,} parameters were trainable.",
    ]
    if scores := build_score_table(summary):
        sections += ["## Scores", _format_table(scores)]
    sections += ["## Settings", _format_table([["setting", "value"], *_iter_settings(record, summary)])]
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    return "\n\n".join([*sections, f"Versions: {versions}."]) + "\n"


def _get_pipeline_tag(run: StoredRun, record: RunRecord) -> str:
    if record.labels:
        return "text-classification"
    return "fill-mask" if run.settings["trainer"]["objective"] == "mlm" else "text-generation"


def _iter_settings(record: RunRecord, summary: dict[str, Any]) -> Iterator[list[str]]:
    values = record.identity | record.settled
    if hardware := summary.get("hardware"):  # the worker resolves trainer.precision=auto
        values["trainer.precision"] = hardware["precision"]
    for group in _GROUPS:
        for key, value in values.items():
            if key.partition(".")[0] == group and (text := _format_setting(key, value)):
                yield [key, text]


def _format_setting(key: str, value: Any) -> str:
    """Return an empty string for a setting that is unset or must not be published."""
    items = value if isinstance(value, list) else [value]
    if key == "reward.functions":  # as in the results: the last part of a dotted path, or a reward model's name
        return ", ".join(Path(item).name.rpartition(".")[2] for item in items)
    are_numbers = all(isinstance(item, int | float) for item in items)
    are_names = key in _NAME_KEYS and all(_NAME_PATTERN.fullmatch(str(item)) for item in items)
    texts = (str(item).lower() if isinstance(item, bool) else str(item) for item in items)
    return ", ".join(texts) if are_numbers or are_names else ""


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    def escape_cell(cell: str) -> str:
        return _MARKDOWN_CHARACTERS.sub(r"\\\g<0>", " ".join(cell.split()))

    header, *lines = (f"| {' | '.join(map(escape_cell, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])
