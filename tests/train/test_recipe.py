"""The initialization and the orthogonalization that `auto` selects for small presets."""

from pathlib import Path

import pytest
import torch
import transformers
import yaml

import pipeline
from pipeline.train.muon import orthogonalize
from tests.helpers import SMALL_RUN
from tests.train.test_stored_runs import copy_stored_run


def read_choices(run_dir):
    config = yaml.safe_load(Path(run_dir, "config.yaml").read_text())
    return config["model"]["init"], config["optim"]["orthogonalization"]


@pytest.mark.parametrize("shape", [(48, 48), (32, 96), (96, 32), (3, 32, 64)])
@pytest.mark.parametrize("magnitude", [1e-6, 1e3])
def test_polar_express_approximates_the_polar_factor(shape, magnitude):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrices = left * torch.logspace(0, -1.5, right.shape[-2]) * magnitude @ right
    error = orthogonalize(matrices, "polar_express") - left @ right
    assert torch.linalg.matrix_norm(error, 2).max() < 0.12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_polar_express_is_bounded_for_low_rank_and_zero_gradients(dtype):
    torch.manual_seed(0)
    matrices = torch.randn(200, 16, 1) @ torch.randn(200, 1, 24)
    matrices[0] = 0
    norms = torch.linalg.matrix_norm(orthogonalize(matrices.to(dtype), "polar_express").float(), 2)
    assert norms[0] == 0 and norms[1:].min() > 0.7 and norms.max() < 1.3


@pytest.mark.parametrize("kv_heads", [4, 1])
def test_mimetic_model_starts_out_predicting_its_context(project, kv_heads):
    shape = ["model.layers=2", "model.width=128", "model.heads=4", f"model.kv_heads={kv_heads}"]
    tokens, gains = torch.tensor([[100, 100, 100, 100, 200]]), {}
    for init in ("normal", "mimetic"):
        pipeline.run([*SMALL_RUN, *shape, "trainer.steps=1", "optim.lr=1e-9", f"model.init={init}", f"run_dir={init}"])
        logits = transformers.AutoModelForCausalLM.from_pretrained(f"{init}/model")(tokens).logits[0, -1]
        gains[init] = (logits[100] - logits.mean()).item()
    assert abs(gains["normal"]) < 0.1 and gains["mimetic"] > 0.15 * kv_heads + 0.15


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ("mimetic", "polar_express")),
        (["model.tie_embeddings=true"], ("normal", "newton_schulz")),
        (["model.layers=5", "model.width=256"], ("normal", "newton_schulz")),
    ],
)
def test_auto_selects_the_recipe_only_for_small_untied_models(project, overrides, expected):
    assert read_choices(pipeline.run([*SMALL_RUN, "trainer.steps=1", *overrides])["run_dir"]) == expected


def test_start_from_keeps_the_recipe_of_a_format_4_run(project):
    run_dir = copy_stored_run("format_4_pretraining")["run_dir"]
    summary = pipeline.run([f"start_from={run_dir}", "trainer.steps=32"])
    assert read_choices(summary["run_dir"]) == ("normal", "newton_schulz")
