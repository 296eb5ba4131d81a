"""The settings schema. docs/settings.md describes each setting, and `conf` has the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from pipeline.errors import PipelineError
from pipeline.settings import instantiate
from pipeline.settings.value_types import (
    Auto,
    ByteSize,
    Duration,
    Fraction,
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ProperFraction,
    StrOrList,
)

_Path = Annotated[str, Meta(min_length=1, description="a path")]
_Weight = Annotated[float, Meta(ge=-1e30, le=1e30, description="a number")]
ValidationSplit = ProperFraction | _Path | Annotated[list[_Path], Meta(description="a path")]
Betas = Annotated[tuple[ProperFraction, ProperFraction], Meta(description="two numbers from 0 to below 1")]
TokenList = Annotated[list[NonEmptyStr], Meta(description="""a list of tokens, quoted as in '["<tool>","</tool>"]'""")]

OBJECTIVES = {
    "pretrain": "pipeline.objectives.next_token.NextToken",
    "sft": "pipeline.objectives.next_token.SupervisedFineTuning",
    "dpo": "pipeline.objectives.preference.Dpo",
    "simpo": "pipeline.objectives.preference.SimPo",
    "orpo": "pipeline.objectives.preference.Orpo",
    "grpo": "pipeline.objectives.grpo.Grpo",
    "distill": "pipeline.objectives.distillation.Distillation",
    "mlm": "pipeline.objectives.masked.MaskedLanguageModel",
    "classify": "pipeline.objectives.sequence_objectives.Classification",
    "regress": "pipeline.objectives.sequence_objectives.Regression",
    "reward": "pipeline.objectives.sequence_objectives.RewardModelling",
}


@dataclass(frozen=True, kw_only=True)
class Section:
    def to_dict(self) -> dict[str, Any]:
        """Return nested dictionaries in the layout of the YAML config."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        arguments = values.pop("arguments", {})
        sections = {name: value.to_dict() for name, value in values.items() if isinstance(value, Section)}
        return values | sections | arguments


@dataclass(frozen=True, kw_only=True)
class Component(Section):
    """A section with a `_target_` class. Keys that are not fields of the section are constructor arguments."""

    _target_: NonEmptyStr
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        return instantiate.instantiate_target(self._target_, *args, **self.arguments, **kwargs)


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Component):
    weight: PositiveFloat = 1
    validation: ValidationSplit | None = None  # None: data.validation


@dataclass(frozen=True, kw_only=True)
class DataSettings(Section):
    shuffle: bool
    validation: ValidationSplit
    dedup: Literal["none", "exact", "near"]
    sources: Mapping[str, SourceSettings]
    is_mixture: bool

    def to_dict(self) -> dict[str, Any]:
        values = {"shuffle": self.shuffle, "validation": self.validation, "dedup": self.dedup}
        if not self.is_mixture:
            (source,) = self.sources.values()
            return values | {"_target_": source._target_, **source.arguments}
        sources = {
            name: {**source.arguments, "weight": source.weight}
            | ({} if source.validation is None else {"validation": source.validation})
            for name, source in self.sources.items()
        }
        return values | {"sources": sources}


@dataclass(frozen=True, kw_only=True)
class PretrainedTokenizer(Section):
    name: NonEmptyStr | None
    revision: NonEmptyStr | None = None
    chat_template: NonEmptyStr | None = None
    add_tokens: TokenList | None = None
    extend: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class PackerSettings(Component):
    isolate: bool


@dataclass(frozen=True, kw_only=True)
class ModelPreset(Section):
    layers: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    mlp_width: PositiveInt
    seq_len: PositiveInt
    context: PositiveInt
    tie_embeddings: bool
    init: Literal["normal", "mimetic", "auto"] = "auto"
    trust_remote_code: bool = False  # for a pretrained tokenizer

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            raise PipelineError(
                f"model.width ({self.width}) must be a multiple of twice model.heads ({self.heads}), "
                f"and model.heads a multiple of model.kv_heads ({self.kv_heads})."
            )


@dataclass(frozen=True, kw_only=True)
class PretrainedModel(Section):
    name: NonEmptyStr
    revision: NonEmptyStr | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Section):
    kind: Literal["lora", "qlora"]
    rank: PositiveInt
    alpha: PositiveFloat
    dropout: ProperFraction
    modules: StrOrList
    tokens: TokenList | Auto = "auto"
    merge: bool = True
    unquantized_experts: bool = False


@dataclass(frozen=True, kw_only=True)
class AutoLearningRates(Section):
    scratch: PositiveFloat
    adapter: PositiveFloat
    full: PositiveFloat


@dataclass(frozen=True, kw_only=True)
class OptimSettings(Component):
    lr: PositiveFloat | Auto
    auto_lr: AutoLearningRates | None = None


@dataclass(frozen=True, kw_only=True)
class BuiltInOptimizerArguments:
    """The argument types of the built-in optimizers, for validation without importing torch. Defaults are unused."""

    betas: Betas = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat | Auto = "auto"
    momentum: ProperFraction = 0.95
    orthogonalization: Literal["newton_schulz", "polar_express", "auto"] = "auto"
    fused: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(Section):
    objective: NonEmptyStr
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the objective's constructor arguments
    batch_size: PositiveInt | Auto
    steps: PositiveInt | None
    epochs: PositiveInt | Auto
    overlong: Literal["error", "truncate", "split", "drop"]
    warmup: Fraction
    decay: Fraction
    clip: NonNegativeFloat
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    device: Literal["auto", "cpu", "cuda"]
    memory: ByteSize | None
    micro_batch_size: PositiveInt | Auto
    compile: bool | Auto
    deterministic: bool = True
    save_every: NonNegativeInt | Auto
    keep_checkpoints: PositiveInt
    eval_every: NonNegativeInt | Auto
    eval_tokens: PositiveInt
    time_limit: Duration | None
    profile: PositiveInt | None = None

    @property
    def objective_target(self) -> str:
        return OBJECTIVES.get(self.objective, self.objective)

    def build_objective(self) -> Any:
        return instantiate.instantiate_target(self.objective_target, **self.arguments)


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Section):
    tasks: StrOrList | None
    shots: NonNegativeInt | None
    limit: PositiveInt | None
    max_tokens: PositiveInt
    definitions: NonEmptyStr | None
    rank_by: NonEmptyStr | None
    metrics: StrOrList = "exact_match"
    chat_template: bool | Auto = "auto"


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Section):
    functions: StrOrList | None = None
    weights: _Weight | Annotated[list[_Weight], Meta(description="a list of numbers")] | None = None
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        if self.weights is not None and not self.functions:
            raise PipelineError(f"reward.weights={self.weights} requires reward.functions.")


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(Section):
    processes: PositiveInt | Auto
    machines: PositiveInt
    machine_rank: NonNegativeInt
    address: NonEmptyStr
    port: Annotated[int, Meta(ge=1, le=65535, description="a port from 1 to 65535")] | None
    sharding: Literal["none", "fsdp"]
    timeout: Duration
    cluster: Literal["local", "ray"]
    ray_address: NonEmptyStr | None
    workers: PositiveInt | Auto

    def __post_init__(self) -> None:
        if self.ray_address and self.cluster != "ray":
            raise PipelineError(f"launch.ray_address requires launch.cluster=ray; got launch.cluster={self.cluster}.")
        if self.machine_rank >= self.machines:
            raise PipelineError(
                f"launch.machine_rank={self.machine_rank} must be less than launch.machines={self.machines}."
            )


@dataclass(frozen=True, kw_only=True)
class WandbSettings(Section):
    mode: Literal["offline", "online", "disabled"]
    project: NonEmptyStr
    entity: NonEmptyStr | None
    group: NonEmptyStr | None


@dataclass(frozen=True, kw_only=True)
class Settings(Section):
    seq_len: Annotated[int, Meta(ge=1, le=1 << 22, description="an integer from 1 to 4,194,304")] | Auto
    start_from: NonEmptyStr | None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1, description="an integer from 0 to below 2^63")]
    run_dir: NonEmptyStr | None
    cache_dir: NonEmptyStr
    task: Component
    data: DataSettings
    tokenizer: Component | PretrainedTokenizer
    packer: PackerSettings
    model: ModelPreset | PretrainedModel
    adapter: AdapterSettings | None
    optim: OptimSettings
    trainer: TrainerSettings
    evaluate: EvaluateSettings
    reward: RewardSettings
    launch: LaunchSettings
    wandb: WandbSettings
    choices: Mapping[str, str | None]  # the selected option of each config group
    overrides: list[str]  # the command-line overrides, verbatim
    sweep: str | None = None  # the sweep name, for a sweep job
    sweep_job: str | None = None  # the swept overrides that identify this job

    def __post_init__(self) -> None:
        if isinstance(self.model, ModelPreset) and self.adapter:
            raise PipelineError(f"adapter={self.adapter.kind} requires model=pretrained model.name=NAME.")
        if isinstance(self.tokenizer, PretrainedTokenizer):
            if self.tokenizer.name is None:
                raise PipelineError("tokenizer=pretrained requires tokenizer.name: a hub name or a directory.")
        elif isinstance(self.model, PretrainedModel) and self.choices["task"] != "plan":
            raise PipelineError(f"model=pretrained requires tokenizer=pretrained; got {self.choices['tokenizer']}.")
        if self.launch.machines > 1 and self.launch.port is None and self.choices["task"] != "plan":
            raise PipelineError(
                f"launch.machines={self.launch.machines} requires launch.port. "
                "Set the same launch.address and launch.port on every node."
            )
        if self.launch.sharding == "fsdp" and self.optim._target_.startswith("bitsandbytes."):
            raise PipelineError(
                f"optim={self.choices['optim']} requires full tensors, so it cannot be sharded. "
                "Set optim=muon or optim=adamw, or launch.sharding=none."
            )
        if self.launch.sharding == "fsdp" and self.adapter and self.adapter.kind == "qlora":
            raise PipelineError("4-bit weights cannot be sharded. Set adapter=lora, or launch.sharding=none.")

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir).expanduser().absolute()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | ({} if self.adapter else {"adapter": {"kind": "none"}})


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings into one dictionary with dotted keys."""
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat_values |= flatten_dict(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat_values
