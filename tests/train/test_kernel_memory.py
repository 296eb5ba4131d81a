"""The memory planners compile the tiled attention kernel only for a run that calls it."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pipeline.inference.reward_scorer import RewardModelScorer
from pipeline.model.hardware import Hardware
from pipeline.model.kernels import tiled_attention
from pipeline.objectives import NextToken
from pipeline.scoring import ScoringFunctions
from pipeline.train.memory.inference_plan import InferenceMemoryPlan
from pipeline.train.memory.planner import MemoryPlanner
from tests.helpers import make_chats, write_jsonl
from tests.model.model_families import save_family
from tests.model.training_fixture import CHAT_OVERRIDES, TrainingFixture

pytestmark = pytest.mark.skipif(not tiled_attention.MAX_HEAD_DIM, reason="needs an x86 CPU")
BF16 = Hardware("cpu", "bf16")


@pytest.fixture
def kernel_calls(project, monkeypatch):
    """The names of the kernels that were launched."""
    names, launch_kernel = [], tiled_attention._launch_kernel

    def record_launch(kernel, *arguments):
        names.append(kernel.__name__)
        launch_kernel(kernel, *arguments)

    monkeypatch.setattr(tiled_attention, "_launch_kernel", record_launch)
    return names


def build_fixture(family="llama", **config):
    save_family(Path("base"), family, **config)
    write_jsonl("chats.jsonl", make_chats(4))
    return TrainingFixture([*CHAT_OVERRIDES, "adapter=none", "data.validation=0"])


@pytest.mark.parametrize(
    ("family", "config", "kernel_count"),
    [("llama", {}, 2), ("llama", {"head_dim": 160}, 0), ("gemma2", {}, 0), ("bloom", {}, 0)],
)
def test_planners_load_the_kernels_that_the_model_calls(kernel_calls, family, config, kernel_count):
    fixture = build_fixture(family, **config)
    fixture.compute_loss().backward()
    expected = list(dict.fromkeys(kernel_calls))
    assert len(expected) == kernel_count
    kernel_calls.clear()
    planner = MemoryPlanner(fixture.job, fixture.spec, NextToken())
    assert kernel_calls == expected
    kernel_calls.clear()
    InferenceMemoryPlan.from_spec(fixture.spec, planner.budget, None)
    assert kernel_calls == expected[:1]


def test_plan_task_and_causal_bf16_load_no_kernel(kernel_calls):
    fixture = build_fixture()
    kernel_calls.clear()
    MemoryPlanner(replace(fixture.job, plan_only=True), fixture.spec, NextToken())
    MemoryPlanner(fixture.job, replace(fixture.spec, hardware=BF16), NextToken())
    assert not kernel_calls


def test_reward_model_is_planned_in_fp32_with_a_bf16_policy(kernel_calls):
    fixture = build_fixture()
    kernel_calls.clear()
    scorer = RewardModelScorer("judge", "", fixture.job.model_config, "cpu", "auto")
    job = replace(fixture.job, reward_functions=ScoringFunctions([scorer]))
    (estimator,) = MemoryPlanner(job, replace(fixture.spec, hardware=BF16), NextToken()).estimator.reward_models
    assert estimator.weight_itemsize == torch.float32.itemsize
    assert kernel_calls == ["_forward_all_heads"]


def test_load_estimate_includes_compilation_without_a_cache_entry(tmp_path, monkeypatch):
    tiled_attention.load_kernels(is_training=True)
    assert tiled_attention.estimate_load_bytes() < 10e6
    kernel = SimpleNamespace(stats=SimpleNamespace(cache_path=tmp_path))
    monkeypatch.setattr(tiled_attention, "_backward_all_heads", kernel)
    assert tiled_attention.estimate_load_bytes() > 100e6
