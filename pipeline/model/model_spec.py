"""Everything that determines how a model is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from pipeline.model.hardware import Hardware
from pipeline.model.heads import HEADS, Head
from pipeline.settings.schema import AdapterSettings
from pipeline.settings.value_types import HeadType
from pipeline.sources.labels import LabelSchema
from pipeline.utils.pretrained_source import PretrainedSource

# At the default scale, the layers' outputs soon dominate the token embedding in the residual stream.
_EMBEDDING_SCALE = 50


@dataclass(frozen=True)
class ModelSpec:
    config: Any
    source: PretrainedSource | None  # None for a preset
    adapter: AdapterSettings | None
    hardware: Hardware
    max_sequence_length: int
    trust_remote_code: bool = False
    new_tokens: Mapping[int, list[int]] = field(default_factory=dict)  # id -> ids whose mean embedding initializes it
    trainable_tokens: Sequence[int] = ()  # tokens whose embeddings are trained with the adapter
    initial_adapter: Path | None = None  # peft weights file that initializes the adapter
    head_type: HeadType = "causal_lm"
    is_inference_only: bool = False
    labels: LabelSchema | None = None  # set if a sequence head is trained; `config` then has them too
    has_mimetic_init: bool = False

    @property
    def head_class(self) -> type[Head]:
        return HEADS[self.head_type]

    @property
    def auto_class(self) -> Any:
        """A multimodal checkpoint keeps its own class: the text-only class has other names, and drops the towers."""
        config_class = type(self.config)
        if self.head_class.generates_text and config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            is_text_only = any(name.endswith("ForCausalLM") for name in self.config.architectures or ())
            if not (is_text_only and config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
                return transformers.AutoModelForImageTextToText
        return self.head_class.auto_class

    @property
    def vocab_size(self) -> int:
        return max(self.config.get_text_config().vocab_size, max(self.new_tokens, default=-1) + 1)

    @property
    def weight_dtype(self) -> torch.dtype:
        """Trainable weights are fp32, because 16-bit rounding would discard small updates."""
        return self.hardware.dtype if self.adapter or self.is_inference_only else torch.float32

    @property
    def is_quantized(self) -> bool:
        return bool(self.adapter and self.adapter.kind == "qlora")

    @property
    def embedding_scale(self) -> float:
        """Multiplier for the initial values and the learning rate of a preset's untied input embeddings."""
        return 1 if self.source or self.config.tie_word_embeddings else _EMBEDDING_SCALE
