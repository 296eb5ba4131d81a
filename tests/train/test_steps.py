"""Compares the trainer's steps with a reference PyTorch loop."""

import copy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import pipeline
from pipeline.model.build import build_model, build_model_spec
from pipeline.model.config import ModelConfig
from pipeline.model.hardware import Hardware
from pipeline.objectives import Loss, Objective
from pipeline.settings.compose import compose
from pipeline.settings.config_groups import get_built_in_options
from pipeline.utils.hashing import hash_integers
from tests.helpers import SMALL_RUN, make_chats, write_jsonl
from tests.model.training_fixture import CHAT_OVERRIDES, TrainingFixture
from tests.tiny_models import compute_reference_loss, save_model

SGD_LR = 0.125  # at 0.5, ten unclipped steps amplify rounding errors 10,000 times
SGD_CONFIG = f"_target_: torch.optim.SGD\nlr: {SGD_LR}\n"


@pytest.mark.parametrize("clip", [0, 0.05, 1000])
def test_steps_match_reference_loop_with_clipping_and_schedule(project, clip):
    """Uses SGD, because Adam is invariant to the gradient's scale and would hide a scaling error."""
    Path("mine/optim").mkdir(parents=True)
    Path("mine/optim/sgd.yaml").write_text(SGD_CONFIG)
    schedule = ["trainer.steps=10", "trainer.warmup=0.2", "trainer.decay=0.4", f"trainer.clip={clip}"]
    fixture = TrainingFixture(
        ["--config-dir=mine", *SMALL_RUN, "optim=sgd", "packer=bestfit", "model.tie_embeddings=true", *schedule],
        micro_batch_tokens=40,
    )
    reference = transformers.Qwen3ForCausalLM(copy.deepcopy(fixture.spec.config))
    reference.load_state_dict(fixture.model.transformer.state_dict())
    trainer, optimizer = fixture.build_trainer(), torch.optim.SGD(reference.parameters())
    for step, lr_fraction in enumerate([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25], 1):
        loss = compute_reference_loss(reference, fixture.batches[step - 1])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip or torch.inf)
        optimizer.param_groups[0]["lr"] = SGD_LR * lr_fraction
        optimizer.step()
        optimizer.zero_grad()
        metrics = trainer.run_step(step)[0]
        assert metrics["lr"] == SGD_LR * lr_fraction and 0.05 < norm < 1000
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(fixture.model.transformer.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


def test_preset_initialization_matches_scaled_transformers_weights(project):
    fixture = TrainingFixture([*SMALL_RUN, "seed=3", "model.init=normal"])
    torch.manual_seed(3)
    reference = transformers.Qwen3ForCausalLM(copy.deepcopy(fixture.spec.config))
    scales = {"embed_tokens": 50, "lm_head": 0.1, "o_proj": 0.5, "down_proj": 0.5}
    expected = {name: weight * scales.get(name.split(".")[-2], 1) for name, weight in reference.state_dict().items()}
    torch.testing.assert_close(fixture.model.transformer.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_half_precision_metrics_are_close_to_fp32(project, precision, adapter):
    save_model(Path("base"))
    write_jsonl("chats.jsonl", make_chats(8))
    arguments = [*CHAT_OVERRIDES, f"adapter={adapter}", "trainer.steps=6", "optim.lr=1e-3"]
    fp32_trainer, half_trainer = (
        TrainingFixture(arguments, Hardware("cpu", name)).build_trainer() for name in ("fp32", precision)
    )
    for step in range(1, 7):
        expected, actual = fp32_trainer.run_step(step)[0], half_trainer.run_step(step)[0]
        assert actual == pytest.approx(expected, rel=0.03) and actual["loss"] != expected["loss"]
    assert {weight.dtype for weight in half_trainer.model.get_trainable_parameters().values()} == {torch.float32}


def test_fp16_retries_overflowing_step_and_fails_at_min_loss_scale(project):
    baseline, overflow_trainer = (TrainingFixture(SMALL_RUN, Hardware("cpu", "fp16")).build_trainer() for _ in range(2))
    overflow_trainer.train_step.loss_scaler.scale = 2.0**30
    assert overflow_trainer.run_step(1)[0] == pytest.approx(baseline.run_step(1)[0], rel=1e-3)
    assert overflow_trainer.train_step.loss_scaler.scale < 2**30

    overflow_trainer.model.transformer.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(pipeline.PipelineError, match=r"step 2.*overflows in fp16.*trainer.precision=bf16"):
        overflow_trainer.run_step(2)


class Denoising(Objective):
    """Masks tokens by seed, step and sample id, like masked LM, so `Loss.count` differs from the token count."""

    def prepare(self, batch, seed, step):
        mask = hash_integers(batch.sample_ids * 1000 + batch.positions, seed, step or 0) % 4 == 0
        return replace(batch, tokens=np.where(mask, 2, batch.tokens), labels=np.where(mask, batch.tokens, -100))

    def loss(self, model, batch):
        return Loss(model.cross_entropy(batch), len(batch.labels))


def test_custom_label_objective_is_invariant_to_micro_batch_size(project):
    fixtures = [
        TrainingFixture([*SMALL_RUN, "packer=bestfit"], micro_batch_tokens=tokens, objective=Denoising())
        for tokens in (32, 500)
    ]
    small_trainer, large_trainer = (fixture.build_trainer() for fixture in fixtures)
    for step in (1, 2):
        assert small_trainer.run_step(step)[0] == pytest.approx(large_trainer.run_step(step)[0], abs=1e-5)
    scores = [fixture.compute_validation_scores() for fixture in fixtures]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5) and scores[0]["val_bpb"] is None


@pytest.mark.parametrize(
    "option",
    [f"{group}={name}" for group in ("optim", "packer", "adapter") for name in get_built_in_options()[group]]
    + ["trainer=sft"],
)
def test_one_step_reduces_loss_for_every_option(project, option):
    save_model(Path("base"))
    data = ["data.path=corpus.jsonl", "seq_len=64", "trainer.overlong=split", "trainer.batch_size=4", "trainer.steps=1"]
    fixture = TrainingFixture(["model=pretrained", "model.name=base", *data, "optim.lr=1e-3", option])
    assert fixture.build_trainer().run_step(1)[0]["loss"] > fixture.compute_loss().item() + 1e-3


@pytest.mark.parametrize(
    ("preset", "vocab_size", "millions"),
    [("tiny", 8192, 7), ("small", 8192, 34), ("base", 50257, 124), ("medium", 50257, 360), ("large", 32768, 1126)],
)
def test_preset_has_documented_parameter_count(preset, vocab_size, millions):
    tokenizer = SimpleNamespace(vocab_size=vocab_size, bos=0, eos=1, parse_token_names=list)
    model_config = ModelConfig(
        base=compose([f"model={preset}"]).model,
        tokenizer_directory=None,
        head_type="causal_lm",
        trust_remote_code=False,
    )
    model = build_model(build_model_spec(model_config, tokenizer, Hardware("cpu", "fp32"), 256), torch.device("meta"))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions
