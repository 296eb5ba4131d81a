"""Sharing prefixes changes neither the loss nor the gradient, with every attention kernel."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import pipeline
from pipeline.data.prefix_tree import build_prefix_tree
from pipeline.model.hardware import Hardware
from pipeline.model.tensor_batch import to_tensor_batch
from pipeline.objectives.distillation import Distillation
from pipeline.objectives.grpo import Grpo
from tests.helpers import make_chat, make_sentences, write_jsonl
from tests.model.model_families import save_family
from tests.model.prefix_batches import compute_loss_and_gradients, generate_batch, generate_sequences, pack_sequences
from tests.model.test_gpu_path import mock_kernels  # noqa: F401
from tests.model.training_fixture import CHAT_OVERRIDES, TrainingFixture, assert_loss_and_gradients_close
from tests.tiny_models import compute_reference_loss, load_reference_model

OVERRIDES = [*CHAT_OVERRIDES, "seq_len=250", "trainer.batch_size=8", "data.validation=0"]


def write_model_and_chats(family):
    save_family(Path("base"), family)
    system_prompt = "the river falls over a stone " * 6
    write_jsonl("chats.jsonl", [make_chat(system_prompt + text[:12], text[:20]) for text in make_sentences(12)])


def write_model_and_records(trainer):
    """The prompts form a random prefix tree, and the answers of a pair begin with the same word."""
    save_family(Path("base"), "llama")
    sequences = generate_sequences(np.random.default_rng(0), 12, 25)
    records = []
    for index, (tokens, answer) in enumerate(zip(sequences, make_sentences(12, max_words=3), strict=True)):
        text = "".join(chr(ord("a") + token % 26) for token in tokens) + f" {index}"
        pair = {"prompt": text, "chosen": f"the {answer}", "rejected": "the end"}
        records.append({"text": text, "label": "ab"[index % 2]} if trainer == "classify" else pair)
    write_jsonl("chats.jsonl", records)


def assert_losses_and_gradients_equal(model, shared_loss, unshared_loss):
    parameters = list(model.get_trainable_parameters().values())
    actual, expected = ([loss, *torch.autograd.grad(loss, parameters)] for loss in (shared_loss, unshared_loss))
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def build_fixture(family, *overrides, kernel="cpu", **options):
    write_model_and_chats(family)
    hardware = Hardware("cpu" if kernel == "cpu" else "cuda", "fp32", kernel)
    return TrainingFixture([*OVERRIDES, *overrides], hardware, **options)


@pytest.mark.parametrize(
    ("kernel", "family", "adapter"),
    [
        ("cpu", "llama", "lora"),
        ("cpu", "qwen3_moe", "none"),
        ("cpu", "gpt2", "none"),
        ("cpu", "gpt_oss", "none"),
        ("cpu", "gemma4_text", "none"),
        ("flash", "llama", "none"),
        ("flash", "mistral", "lora"),
        ("flash", "deepseek_v3", "none"),
        ("flash", "gemma2", "none"),
        ("efficient", "gemma3_text", "none"),
    ],
)
def test_random_prefix_trees_match_unshared_batches(kernel, family, adapter):
    model = build_fixture(family, f"adapter={adapter}", kernel=kernel, checkpointed_layers=adapter == "lora").model
    assert model.is_packed and bool(model.balancing_coefficient) == (family in ("qwen3_moe", "gpt_oss"))
    for name, parameter in model.get_trainable_parameters().items():
        if "lora_B" in name:  # at zero, lora_A would have no gradient
            torch.nn.init.normal_(parameter, std=0.1)
    relative_tolerance = 1e-4 if family == "gemma4_text" else 1e-5  # its unscaled attention scores amplify rounding
    for seed in range(4):
        actual, expected = (compute_loss_and_gradients(model, generate_batch(seed), flag) for flag in (True, False))
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=relative_tolerance)


@pytest.mark.parametrize("kernel", ["cpu", "flash"])
@pytest.mark.parametrize("trainer", ["dpo", "simpo", "orpo", "reward", "classify"])
def test_stored_record_objectives_match_unshared_micro_batches(trainer, kernel):
    write_model_and_records(trainer)
    hardware = Hardware("cpu" if kernel == "cpu" else "cuda", "fp32", kernel)
    fixture = TrainingFixture([*OVERRIDES, "adapter=none", f"trainer={trainer}"], hardware, micro_batch_tokens=250)
    batches = fixture.loader.load_step(fixture.batches, 1).micro_batches
    assert sum(batch.prefix_layout.shared_token_count for batch in batches) > 50
    assert_losses_and_gradients_equal(fixture.model, fixture.compute_loss(), fixture.compute_loss(prefix_sharing=None))


@pytest.mark.parametrize("kernel", ["cpu", "flash"])
@pytest.mark.parametrize("objective", [Grpo(2, 8, 0.7, 0.1, True), Distillation("teacher", 4, False, 8, 1.0)])
def test_token_field_objectives_match_unshared_batches(objective, kernel):
    """Suffixes are longer than a tile of the CPU kernel. The tokens of one node have different field values."""
    model = build_fixture("llama", "adapter=none", kernel=kernel).model.train()
    model.max_sequence_length = 1000
    for seed in range(2):
        batch, rng = generate_batch(seed, max_suffix_length=70), np.random.default_rng(seed)
        token_count = len(batch.tokens)
        fields = {
            "advantage": rng.standard_normal(token_count, np.float32),
            "reference": rng.standard_normal(token_count, np.float32) - 6,
            "teacher_ids": rng.integers(6, 290, (token_count, 1)) + np.arange(4),
            "teacher_log_probs": np.log(rng.dirichlet(np.ones(5), token_count)).astype(np.float32),
        }
        batch = replace(batch, token_fields=fields)
        trees = (build_prefix_tree(batch, True), None)
        losses = [model(objective.loss, to_tensor_batch(batch, torch.device("cpu"), tree))[0] for tree in trees]
        assert_losses_and_gradients_equal(model, *(loss.sum / loss.count for loss in losses))


@pytest.mark.parametrize(("family", "is_shared"), [("llama", True), ("phi3", False), ("lfm2", False)])
def test_chats_with_a_common_prompt_match_transformers(family, is_shared):
    """These chats exceed phi3's original context, so LongRoPE needs a pass for each. lfm2 has convolutions."""
    fixture, reference = build_fixture(family, "adapter=none"), load_reference_model("base")
    data = fixture.loader.load_step(fixture.batches, 1)
    layouts = [batch.prefix_layout for batch in data.micro_batches]
    shared_count = sum(layout.shared_token_count for layout in layouts if layout)
    assert shared_count > data.token_count / 3 if is_shared else not shared_count
    expected = compute_reference_loss(reference, fixture.batches[0])
    assert_loss_and_gradients_close(fixture.compute_loss(), fixture.model, expected, reference)


@pytest.mark.parametrize(
    ("family", "name"),
    [("starcoder2", "residual_dropout"), ("starcoder2", "embedding_dropout"), ("gpt2", "resid_pdrop")],
)
def test_dropout_of_the_base_model_is_disabled(family, name):
    write_model_and_chats(family)
    save_family(Path("base"), family, **{name: 0.5})
    model = TrainingFixture(OVERRIDES, Hardware("cpu", "fp32")).model.train()
    actual, expected = (compute_loss_and_gradients(model, generate_batch(0), flag) for flag in (True, False))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("overrides", [["adapter.dropout=0.1"], ["adapter=none", "trainer=pretrain"]])
def test_samples_share_nothing_with_dropout_or_in_pretraining(overrides):
    fixture = build_fixture("llama", *overrides)
    batches = list(fixture.loader.load_step(fixture.batches, 1).micro_batches)
    assert max(len(batch.lengths) for batch in batches) > 1
    assert not any(batch.prefix_layout and batch.prefix_layout.shared_token_count for batch in batches)


def test_worst_case_step_computes_a_full_micro_batch():
    loader = build_fixture("llama").loader
    (batch,) = loader.create_worst_case_step(100).micro_batches
    assert len(batch.prefix_layout.fold_indices) == loader.micro_batch_tokens


@pytest.mark.parametrize(
    ("family", "checkpointed_layers", "row_count"), [("llama", 1, 6), ("gpt2", 0, 6), ("llama", 2, 30)]
)
def test_last_layer_computes_only_labelled_positions(family, checkpointed_layers, row_count):
    """Two of the shared prefix's nodes have two labels each. A checkpointed last layer computes all 30 nodes."""
    model, row_counts = build_fixture(family, "adapter=none", checkpointed_layers=checkpointed_layers).model, []
    batch = pack_sequences([[*range(10, 30)], [*range(10, 20), *range(40, 50)]])
    batch = replace(batch, labels=np.where(batch.positions % 8 == 1, np.arange(6, 46), -100))
    mlp = [module for name, module in model.named_modules() if name.endswith(".mlp")][-1]
    next(mlp.children()).register_forward_hook(lambda _, inputs, __: row_counts.append(inputs[0].shape[1]))
    actual = compute_loss_and_gradients(model, batch, True)
    assert set(row_counts) == {row_count}
    model.can_filter_last_layer = False
    torch.testing.assert_close(actual, compute_loss_and_gradients(model, batch, False), atol=1e-5, rtol=1e-5)


def test_plan_and_run_report_the_saved_tokens(project):
    write_model_and_chats("llama")
    arguments = [*OVERRIDES, "trainer.steps=1", "launch.processes=1"]
    plan_output, run_output = project.run_cli(*arguments, "task=plan"), project.run_cli(*arguments)
    rows, prefixes, token_count = pipeline.batches(arguments)[0], set(), 0
    for tokens, labels, positions in zip(rows.inputs, rows.targets, rows.positions, strict=True):
        starts = np.flatnonzero(positions == 0)[1:]
        for sample_tokens, sample_labels in zip(np.split(tokens, starts), np.split(labels, starts), strict=True):
            length = np.flatnonzero(sample_labels >= 0).max(initial=-1) + 1
            prefixes |= {tuple(sample_tokens[: end + 1]) for end in range(length)}
            token_count += length
    summary, shared_count = json.loads(Path("run/summary.json").read_text()), token_count - len(prefixes)
    assert (summary["shared_tokens"], summary["computed_tokens"]) == (shared_count, len(prefixes))
    assert f"Shared prefixes save {shared_count:,} of the first step's {token_count:,} tokens" in plan_output
    assert f"{shared_count:,} of {token_count:,} forward-pass tokens ({shared_count / token_count:.0%})" in run_output
    assert "tokens saved by shared prefixes" in Path("run/report.html").read_text()


@pytest.mark.parametrize("trainer", ["dpo", "classify"])
def test_plan_counts_the_same_tokens_as_the_run(project, without_charts, trainer):
    write_model_and_records(trainer)
    arguments = [*OVERRIDES, f"trainer={trainer}", "trainer.steps=1", "trainer.precision=fp32"]
    plan_output, summary = project.run_cli(*arguments, "task=plan"), pipeline.run(arguments)
    shared_count, token_count = summary["shared_tokens"], summary["shared_tokens"] + summary["computed_tokens"]
    assert f"Shared prefixes save {shared_count:,} of the first step's {token_count:,} tokens" in plan_output
