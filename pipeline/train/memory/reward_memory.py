"""Adds the reward models in `reward.functions` to a memory plan."""

import torch

from pipeline.inference.reward_model import build_reward_spec
from pipeline.inference.reward_scorer import RewardModelScorer
from pipeline.model.build import build_model
from pipeline.model.hardware import Hardware, select_hardware
from pipeline.model.model_spec import ModelSpec
from pipeline.scoring import ScoringFunctions
from pipeline.train.memory.estimator import MemoryEstimator


def build_reward_estimators(functions: ScoringFunctions | None, policy: ModelSpec) -> list[MemoryEstimator]:
    specs = [
        build_reward_spec(scorer.model_config, _select_reward_hardware(scorer, policy), policy.max_sequence_length)
        for scorer in (functions.scorers if functions else ())
        if isinstance(scorer, RewardModelScorer)
    ]
    return [MemoryEstimator.from_model(spec, build_model(spec, torch.device("meta"))) for spec in specs]


def _select_reward_hardware(scorer: RewardModelScorer, policy: ModelSpec) -> Hardware:
    """On a CPU, trainer.precision=auto is fp32 for a reward model, even where it is bf16 for the policy."""
    return select_hardware("cpu", scorer.precision) if policy.hardware.device == "cpu" else policy.hardware
