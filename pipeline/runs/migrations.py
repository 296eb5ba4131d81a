"""Migrates run records from older formats to the current one, in memory. The files are not modified.

Add a migration here to rename a setting, change a default, or add a setting that affects results; this increments the
format. For a changed default, put the new value in `identity`, so that the same command still finds the run, and the
old value in `settled`, so that the run resumes with its original settings.
"""

from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from pipeline.runs.identity import OPTIMIZER_SOURCE_KEY, UNKNOWN, format_auto_lr
from pipeline.settings.schema import flatten_dict
from pipeline.utils.filesystem import compute_digest, read_versioned_json

Record = dict[str, Any]
Migration = Callable[[Record, Path], Record]

_OPTIONS_IN_FORMAT_1 = {
    "Files": "files",
    "Hub": "hub",
    "ByteLevelBpeTrainer": "bpe",
    "SentencePieceBpeTrainer": "sentencepiece_bpe",
    "UnigramTrainer": "unigram",
    "Stream": "stream",
    "BosAligned": "bos_aligned",
    "BosBestFitCrop": "bos_bestfit_crop",
    "BestFit": "bestfit",
    "Muon": "muon",
    "AdamW": "adamw",
    "AdamW8bit": "adamw_8bit",
    "PagedAdamW8bit": "paged_adamw_8bit",
    "PagedAdamW32bit": "paged_adamw_32bit",
}


def _migrate_run_1_to_2(record: Record, directory: Path) -> Record:
    identity, config = _replace_targets_with_options(record["identity"]), directory / "config.yaml"
    config_values = flatten_dict(yaml.safe_load(config.read_bytes())) if config.exists() else {}
    auto_values = {key: config_values[key] for key in identity if identity[key] == "auto" and key in config_values}
    old_batch_size = 8 if identity["trainer.objective"] == "pretrain" else None  # fine-tuning already used auto
    for key, old_default in {"trainer.batch_size": old_batch_size, "optim.weight_decay": 0.01}.items():
        if old_default and identity.get(key) == old_default:
            identity[key], auto_values[key] = "auto", old_default
    if identity["adapter.kind"] != "none":
        identity["adapter.tokens"], auto_values["adapter.tokens"] = "auto", []
    identity["optim.lr"], auto_values["optim.lr"] = format_auto_lr(identity["optim.lr"]), identity["optim.lr"]
    return record | {
        "id": compute_digest(record["identity"])[:10],
        "identity": identity,
        "settled": {key: value for key, value in auto_values.items() if value != "auto"},
        # 0.1.0 rendered chats with the current date, and wrote run.json immediately afterwards.
        "chat_rules": {"version": 1, "day": date.fromtimestamp((directory / "run.json").stat().st_mtime).isoformat()},
        "tokenizer": _replace_targets_with_options(record["tokenizer"]),
    }


def _migrate_run_2_to_3(record: Record, _: Path) -> Record:
    identity, auto_values = record["identity"] | {"data.dedup": "none"}, dict(record["settled"])
    if identity.get("data.validation") == 0.02:
        identity["data.validation"], auto_values["data.validation"] = "auto", 0.02
    return record | {"identity": identity, "settled": auto_values, "split_rules": 1}


def _migrate_run_3_to_4(record: Record, _: Path) -> Record:
    chat_rules = record.pop("chat_rules")
    is_outdated = 1 in (record.pop("split_rules", 2), chat_rules["version"])
    if is_outdated and record["identity"].get("data.validation") == "auto":
        record["settled"]["data.validation"] = 0.02  # a start_from run inherited this fraction without storing it
    unhashed_keys = ("model.auxiliary_content", "tokenizer.auxiliary_content", OPTIMIZER_SOURCE_KEY)
    record["identity"] |= dict.fromkeys(unhashed_keys, UNKNOWN)
    record["tokenizer"] |= {"tokenizer.auxiliary_content": UNKNOWN}
    if (modules := record["identity"].get("adapter.modules")) and "all-linear" in modules:  # it excluded the experts
        names = [
            name.replace("all-linear", "all-dense") for name in ([modules] if isinstance(modules, str) else modules)
        ]
        record["settled"]["adapter.modules"] = names[0] if isinstance(modules, str) else names
    if record["identity"].get("adapter.kind") == "qlora":
        record["settled"]["adapter.unquantized_experts"] = True
    return record | {"data_rules": 1 if is_outdated else 2, "template_date": chat_rules["day"]}


def _migrate_run_4_to_5(record: Record, _: Path) -> Record:
    identity, old_defaults = record["identity"], {}
    if "model.width" in identity:
        old_defaults["model.init"] = "normal"
    if identity["optim"] == "muon":
        old_defaults["optim.orthogonalization"] = "newton_schulz"
    return record | {
        "identity": identity | dict.fromkeys(old_defaults, "auto"),
        "settled": record["settled"] | old_defaults,
    }


def _replace_targets_with_options(identity: Record) -> Record:
    new_identity = {}
    for key, value in identity.items():
        if key.endswith("._target_"):
            is_built_in = value.startswith(("pipeline.", "bitsandbytes.optim.", "torch.optim."))
            name = _OPTIONS_IN_FORMAT_1.get(value.rpartition(".")[2], value) if is_built_in else value
            new_identity[key.removesuffix("._target_")] = name
        elif key != "tokenizer.trainer":
            new_identity[key] = value
    return new_identity


def _migrate_plan_1_to_2(record: Record, _: Path) -> Record:
    plan = record["plan"] | {"compiled": False}
    plan["micro_batch_tokens"] = plan.pop("pass_tokens")
    return record | {"plan": plan, "cpu_precision": "fp32" if record["layout"][-1] == "cpu" else None}


def _migrate_summary_1_to_2(record: Record, _: Path) -> Record:
    if plan := record.get("memory", {}).get("plan"):
        plan["micro_batch_tokens"] = plan.pop("pass_tokens")
    return record


_MIGRATIONS: dict[str, Sequence[Migration]] = {
    "run.json": [_migrate_run_1_to_2, _migrate_run_2_to_3, _migrate_run_3_to_4, _migrate_run_4_to_5],
    "plan.json": [_migrate_plan_1_to_2],
    "summary.json": [_migrate_summary_1_to_2],
}


def get_current_format(name: str) -> int:
    return len(_MIGRATIONS[name]) + 1


def read_migrated(path: Path) -> Record:
    return migrate_record(read_versioned_json(path, get_current_format(path.name)), path)


def migrate_record(record: Record, path: Path) -> Record:
    """`path` is the file that `record` was read from."""
    for migration in _MIGRATIONS[path.name][record["format"] - 1 :]:
        record = migration(record, path.parent)
    return record | {"format": get_current_format(path.name)}
