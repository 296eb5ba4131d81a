"""Validates Hydra's values into `Settings` before any work starts, and reports errors with their file and a hint."""

import copy
import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import yaml
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from pipeline.errors import PipelineError
from pipeline.settings import schema
from pipeline.settings.config_groups import CONFIG_DIR, get_built_in_options, read_option
from pipeline.settings.instantiate import load_target
from pipeline.settings.overrides import get_override_keys
from pipeline.settings.schema import Component, Section, Settings, SourceSettings, flatten_dict

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", NoneType: "null"}


class InvalidSettingError(PipelineError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class UnknownSettingError(InvalidSettingError):
    def __init__(self, key: str, valid_keys: Collection[str]) -> None:
        super().__init__(key, _format_unknown_setting(key, valid_keys))


class MissingSettingsError(PipelineError):
    def __init__(self, group: str, names: Collection[str]) -> None:
        super().__init__(f"{group} is missing {', '.join(names)}.")
        self.group, self.names = group, sorted(names)


def _validate_arguments(
    target: Callable[..., Any], values: Mapping[str, Any], prefix: str, supplied: int | Collection[str] = ()
) -> dict[str, Any]:
    """Validate `values` for `target`. `supplied` names the non-setting parameters, or counts the leading ones."""
    parameters = list(inspect.signature(target).parameters.values())
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    skipped_names = [p.name for p in parameters[:supplied]] if isinstance(supplied, int) else supplied
    keyword_parameters = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    by_name = {p.name: p for p in keyword_parameters if p.name not in skipped_names}
    for name in values:
        if name not in by_name and not has_kwargs:
            raise UnknownSettingError(f"{prefix}{name}", [prefix + key for key in by_name])
    if missing := [name for name, p in by_name.items() if p.default is p.empty and name not in values]:
        raise MissingSettingsError(prefix.rstrip("."), missing)
    annotations = {name: p.annotation for name, p in by_name.items() if values.get(name, p.default) is not p.default}
    return {name: _validate_value(prefix + name, value, annotations.get(name, Any)) for name, value in values.items()}


def _validate_value(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` if it matches `annotation`, converting an integral float such as 1e9 to int where required."""
    choices = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    descriptions = list(map(_describe_type, choices))
    if not all(descriptions):  # no annotation, or a user-defined type, which the user's class must validate
        return value
    for candidate in [value, int(value)] if isinstance(value, float) and value.is_integer() else [value]:
        for choice in choices:
            with suppress(msgspec.ValidationError):
                msgspec.convert(candidate, choice)
                return candidate
    value_text = "null" if value is None else repr(value)
    raise InvalidSettingError(key, f"{key} must be {', or '.join(dict.fromkeys(descriptions))}; got {value_text}.")


def _describe_type(annotation: Any) -> str:
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return getattr(arguments[-1], "description", None) or ""
    if get_origin(annotation) is Literal:
        return "one of " * (len(arguments) > 1) + ", ".join(map(str, arguments))
    if get_origin(annotation) is list and arguments[0] in _TYPE_DESCRIPTIONS:
        return f"a list, each item {_TYPE_DESCRIPTIONS[arguments[0]]}"
    return _TYPE_DESCRIPTIONS.get(annotation, "")


_NAME_OVERRIDES = {
    "model": "model=pretrained model.name",
    "data": "data.path",
    "tokenizer": "tokenizer=pretrained tokenizer.name",
}
# The names of these settings in other training frameworks.
_THIRD_PARTY_NAMES = {
    "optim.lr": "learning_rate",
    "run_dir": "output_dir out_dir save_dir",
    "model.name": "model_name model_name_or_path base_model model_id",
    "data.path": "dataset dataset_path data_path train_file datasets",
    "data.name": "dataset_name",
    "seq_len": "max_length max_seq_length max_seq_len sequence_len block_size",
    "trainer.epochs": "num_train_epochs num_epochs",
    "trainer.steps": "max_steps num_iterations",
    "trainer.batch_size": "per_device_train_batch_size gradient_accumulation_steps",
    "trainer.warmup": "warmup_ratio warmup_steps",
    "trainer.clip": "max_grad_norm",
    "trainer.precision": "bf16 fp16",
    "trainer.memory": "gradient_checkpointing",
    "trainer.save_every": "save_steps",
    "trainer.eval_every": "eval_steps",
    "adapter.rank": "lora_r lora_rank r",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.modules": "target_modules lora_target_modules",
}
_BASE_OPTIONS = {"model": "tiny", "adapter": "lora", "optim": "adamw", "trainer": "pretrain", "packer": "stream"}


@contextmanager
def translate_hydra_errors(overrides: Sequence[str], config_dir: Path | None) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        options = f" The options are: {', '.join(error.options)}." if error.options else ""
        group, _, option = str(error.missing_cfg_file).partition("/")
        if group in _NAME_OVERRIDES and (re.search(r"[./]", option) or Path(option).exists()):
            hint = f"For a name or path, use {_NAME_OVERRIDES[group]}={option}."
            raise PipelineError(f"{group}={option} is not an option. {hint}") from None
        raise PipelineError(f"There is no option {error.missing_cfg_file}.{options}") from None
    except ConfigCompositionException as error:
        match = re.search(r"Could not override '([^']+)'", str(error))
        if not match:
            raise PipelineError(str(error)) from None
        hint = f" To add an argument that your option's file does not define, use +{match[1]}=." if config_dir else ""
        user_keys = list(chain(*_read_keys_by_file(config_dir).values()))
        raise PipelineError(_format_unknown_setting(match[1], user_keys) + hint) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if malformed := [override for override in overrides if "=" not in override]:
            raise PipelineError(f"Cannot parse {malformed[0]!r}. Write name=value; --help shows examples.") from None
        hint = ". An interval needs hydra/sweeper=optuna." if "BasicSweeper" in str(error) else ""
        raise PipelineError(f"Cannot read the settings: {str(error).strip()}{hint}") from None


@contextmanager
def translate_setting_errors(
    choices: Mapping[str, str | None], overrides: Sequence[str], config_dir: Path | None
) -> Iterator[None]:
    try:
        yield
    except MissingSettingsError as error:
        group = error.group.partition(".")[0]
        option = f"{group}={choices[group]}" if choices.get(group) else error.group
        base = _BASE_OPTIONS.get(group)
        hint = f", or inherit from another option with `defaults: [{base}]`" if base else ""
        raise PipelineError(f"{option} is missing {', '.join(error.names)}. Add that to its file{hint}.") from None
    except InvalidSettingError as error:
        is_override = error.key in get_override_keys(overrides)
        file = None if is_override else _find_defining_file(error.key, choices, config_dir)
        raise PipelineError(f"{file}: {error}" if file else str(error)) from error


def _read_keys_by_file(config_dir: Path | None) -> dict[Path, list[str]]:
    """Return the setting keys of each option file, skipping files that cannot be parsed."""
    names = {}
    for file in sorted(config_dir.glob("*/*.yaml")) if config_dir else ():
        with suppress(yaml.YAMLError, UnicodeError, AttributeError, TypeError):
            names[file] = [name for name in flatten_dict(read_option(file)) if name != "defaults"]
    return names


def _find_defining_file(key: str, choices: Mapping[str, str | None], config_dir: Path | None) -> Path | None:
    """Return a selected option's file that defines `key`, or else a user's file that it may inherit from."""
    files = _read_keys_by_file(config_dir) | _read_keys_by_file(CONFIG_DIR)
    candidates = [file for file, names in files.items() if any(f"{name}.".startswith(f"{key}.") for name in names)]
    selected_files = [file for file in candidates if choices.get(file.parent.name) == file.stem]
    return next(iter(selected_files + [file for file in candidates if not file.is_relative_to(CONFIG_DIR)]), None)


def _format_unknown_setting(key: str, valid_keys: Collection[str]) -> str:
    if key.startswith("hydra."):
        return f"There is no setting {key}. --cfg hydra lists Hydra's settings."
    if key.rpartition(".")[2] in ("resume", "resume_from_checkpoint"):
        return f"There is no setting {key}. To resume, repeat the command. To train longer, use start_from."
    options_by_key: dict[str, list[str]] = {}
    for group, options in get_built_in_options().items():
        options_by_key[group] = []
        for option, values in options.items():
            for name in flatten_dict(values, f"{group}."):
                options_by_key.setdefault(name, []).append(f"{group}={option}")
    if options_by_key.get(key):
        return f"{key} is a setting of {' or '.join(options_by_key[key])}. Select that option too."
    root_keys = flatten_dict(read_option(CONFIG_DIR / "config.yaml"))
    names = [name for name in (*valid_keys, *options_by_key, *root_keys) if name != key]
    group, _, leaf = key.rpartition(".")
    siblings = {name.rpartition(".")[2]: name for name in names if name.rpartition(".")[0] == group}
    matches = [setting for setting, aliases in _THIRD_PARTY_NAMES.items() if leaf in aliases.split()]
    matches = matches or [siblings[name] for name in difflib.get_close_matches(leaf, siblings, n=1, cutoff=0.8)]
    matches = matches or [name for name in names if name.rpartition(".")[2] == leaf]
    # A long common prefix makes unrelated keys look similar, so the last parts must be similar too.
    similar_names = [name for name in names if difflib.get_close_matches(leaf, [name.rpartition(".")[2]], cutoff=0.75)]
    matches = matches or difflib.get_close_matches(key, similar_names, n=1, cutoff=0.7)
    hint = f" Did you mean {matches[0]}?" if matches else ""
    return f"There is no setting {key}.{hint} --help lists them all."


SINGLE_SOURCE = "data"  # the name of the corpus when there is no mixture
_SECTIONS = ("evaluate", "reward", "launch", "wandb")
_GROUPS = ("task", "data", "tokenizer", "packer", "model", "adapter", "optim", "trainer", *_SECTIONS)
_MIXTURE_EXAMPLE = "data.sources='{web:{path:web.jsonl,weight:0.7},code:{path:code,weight:0.3}}'"


def parse_settings(values: Mapping[str, Any]) -> Settings:
    for group in _GROUPS:
        if not isinstance(values.get(group), dict):
            raise PipelineError(f"{group} is a group of settings. Set one of them, as in {group}.NAME=VALUE.")
    model, tokenizer, adapter = values["model"], values["tokenizer"], values["adapter"]
    if model.get("name", "") is None:
        raise PipelineError("model=pretrained requires model.name: a hub name, a model directory or a run directory.")
    section_types: dict[str, type[Section]] = {
        "task": Component,
        "tokenizer": Component if "_target_" in tokenizer else schema.PretrainedTokenizer,
        "packer": schema.PackerSettings,
        "model": schema.PretrainedModel if "name" in model else schema.ModelPreset,
        "trainer": schema.TrainerSettings,
        "evaluate": schema.EvaluateSettings,
        "reward": schema.RewardSettings,
        "launch": schema.LaunchSettings,
        "wandb": schema.WandbSettings,
    }
    sections: dict[str, Section | None] = {"data": _parse_data(values["data"]), "optim": _parse_optim(values["optim"])}
    sections |= {group: _parse_section(cls, values[group], f"{group}.") for group, cls in section_types.items()}
    has_adapter = adapter.get("kind") != "none"
    sections["adapter"] = _parse_section(schema.AdapterSettings, adapter, "adapter.") if has_adapter else None
    for name in adapter.keys() - {entry.name for entry in fields(schema.AdapterSettings)}:
        raise UnknownSettingError(f"adapter.{name}", ())
    settings = _parse_section(Settings, {**values, **sections}, "")
    # Validate these last, because they import their target classes.
    trainer, optim = _validate_objective(settings.trainer), _validate_optimizer(settings.optim)
    packer, tokenizer = _validate_component(settings.packer, "packer."), settings.tokenizer
    if isinstance(tokenizer, Component):
        tokenizer = _validate_component(tokenizer, "tokenizer.")
    task = _validate_component(settings.task, "task.", supplied=1)
    return replace(settings, trainer=trainer, optim=optim, packer=packer, tokenizer=tokenizer, task=task)


def apply_overrides(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return validated settings with `changes` applied. Its keys are dotted setting names."""
    values = copy.deepcopy(settings.to_dict())
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        (values[group] if group else values)[name] = value
    return parse_settings(values)


def _parse_section[S: Section](section_type: type[S], values: Mapping[str, Any], prefix: str) -> S:
    field_names = {entry.name for entry in fields(section_type)}
    if "arguments" in field_names:
        arguments = {name: value for name, value in values.items() if name not in field_names - {"arguments"}}
        values = {name: value for name, value in values.items() if name in field_names} | {"arguments": arguments}
    return section_type(**_validate_arguments(section_type, values, prefix))


def _validate_component[C: Component](section: C, prefix: str, supplied: Any = ()) -> C:
    target = load_target(section._target_)
    return replace(section, arguments=_validate_arguments(target, section.arguments, prefix, supplied))


def _validate_objective(trainer: schema.TrainerSettings) -> schema.TrainerSettings:
    if "." not in trainer.objective_target or "_target_" in trainer.arguments:
        raise InvalidSettingError(
            "trainer._target_" if "_target_" in trainer.arguments else "trainer.objective",
            f"trainer.objective must be one of {', '.join(schema.OBJECTIVES)}, or a class path such as module.Class.",
        )
    objective, base_class = load_target(trainer.objective_target), "pipeline.objectives.Objective"
    if not (isinstance(objective, type) and issubclass(objective, load_target(base_class))):
        raise InvalidSettingError("trainer.objective", f"{trainer.objective} must subclass {base_class}.")
    return replace(trainer, arguments=_validate_arguments(objective, trainer.arguments, "trainer."))


def _parse_optim(values: dict[str, Any]) -> schema.OptimSettings:
    rates = values.get("auto_lr")
    if values.get("_target_") == get_built_in_options()["optim"]["muon"]["_target_"]:
        values = {"orthogonalization": "auto"} | values  # a stored run has it, also if its option file does not
    if isinstance(rates, dict):
        values = values | {"auto_lr": _parse_section(schema.AutoLearningRates, rates, "optim.auto_lr.")}
    elif values.get("lr") == "auto":
        raise MissingSettingsError("optim", ["auto_lr"])
    return _parse_section(schema.OptimSettings, values, "optim.")


def _validate_optimizer(optim: schema.OptimSettings) -> schema.OptimSettings:
    options = get_built_in_options()["optim"].values()
    built_in_keys = {name for option in options if option["_target_"] == optim._target_ for name in option}
    auto_keys = {name for name, value in optim.arguments.items() if value == "auto"}
    built_in_values = {name: value for name, value in optim.arguments.items() if name in built_in_keys | auto_keys}
    _validate_arguments(schema.BuiltInOptimizerArguments, built_in_values, "optim.")
    if not built_in_keys or built_in_values.keys() != optim.arguments.keys():
        placeholders = dict.fromkeys(["lr", *auto_keys], 0.1)
        _validate_arguments(load_target(optim._target_), {**optim.arguments, **placeholders}, "optim.", supplied=1)
    return optim


def _parse_data(values: dict[str, Any]) -> schema.DataSettings:
    shared_values = {name: values[name] for name in ("shuffle", "validation", "dedup")}
    source_values = {name: value for name, value in values.items() if name not in shared_values}
    if "sources" in source_values:
        sources = _parse_mixture(source_values.pop("sources"), source_values)
    elif "weight" in source_values:
        raise UnknownSettingError("data.weight", ())
    else:
        sources = {SINGLE_SOURCE: _parse_source(source_values, "data.")}
    section_values = shared_values | {"sources": sources, "is_mixture": "sources" in values}
    return _parse_section(schema.DataSettings, section_values, "data.")


def _parse_source(values: Mapping[str, Any], prefix: str) -> SourceSettings:
    return _validate_component(_parse_section(SourceSettings, values, prefix), prefix, supplied=["cache_dir"])


def _parse_mixture(values_by_source: Any, sibling_values: dict[str, Any]) -> dict[str, SourceSettings]:
    """Parse `data.sources`. Sibling `data.*` settings are defaults for the sources that accept them."""
    if not isinstance(values_by_source, dict) or not values_by_source:
        raise PipelineError(f"data=mixture requires data.sources, as in {_MIXTURE_EXAMPLE}. See docs/corpus.md.")
    shared_values = {key: value for key, value in sibling_values.items() if value is not None and key != "_target_"}
    unused_keys, sources = set(shared_values), {}
    for name, source in values_by_source.items():
        source_key = f"data.sources.{name}"
        if not isinstance(source, dict) or "weight" not in source or ("path" in source) == ("name" in source):
            raise PipelineError(f"{source_key} requires weight, and either path or name, as in {_MIXTURE_EXAMPLE}.")
        option = get_built_in_options()["data"]["files" if "path" in source else "hub"]
        defaults = {key: value for key, value in shared_values.items() if key in option.keys() - {"path", "name"}}
        unused_keys -= defaults.keys()
        sources[str(name)] = _parse_source(defaults | source | {"_target_": option["_target_"]}, f"{source_key}.")
    for key in sorted(f"data.{name}" for name in unused_keys):
        raise InvalidSettingError(key, f"{key} applies to none of the mixture's sources. Set it in data.sources.")
    return sources
