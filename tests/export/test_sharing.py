"""model/ and adapter/ can be published, and moved to another machine."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import pipeline
from pipeline.report.model_card import format_model_card
from pipeline.runs.run_records import RunRecord
from pipeline.runs.stored_run import StoredRun
from tests.helpers import SMALL_RUN, make_chat, make_sentences, write_jsonl
from tests.tiny_models import load_reference_model, save_model

SECRET = "zanzibar"
LORA = ["experiment=finetune", "wandb.mode=disabled", "trainer.steps=2", "optim.lr=0.01", "adapter.rank=3"]
TOKEN_IDS = torch.arange(5, 15)[None]


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A directory with a pretraining run, and a LoRA run over it. Every path setting is absolute."""
    directory = tmp_path_factory.mktemp("private_home")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        write_jsonl("corpus.jsonl", [{"text": text} for text in make_sentences(60)])
        write_jsonl("chats.jsonl", [make_chat(f"{text} {SECRET}", SECRET) for text in make_sentences(20, max_words=4)])
        write_jsonl("[quiz]|.jsonl", [{"query": f"the {SECRET}", "choices": ["a", "road"], "gold": 0}])
        pipeline.run([*SMALL_RUN, "trainer.steps=2", "seq_len=128", f"run_dir={directory}/outputs/base"])
        paths = {
            "model.name": "outputs/base",
            "data.path": "chats.jsonl",
            "evaluate.tasks": "[quiz]|.jsonl",
            "run_dir": "outputs/chat",
        }
        pipeline.run([*LORA, *(f"{key}='{directory / path}'" for key, path in paths.items())])
    return directory


def test_cards_have_the_settings_and_scores(trained_project):
    summary = json.loads((trained_project / "outputs/chat/summary.json").read_text())
    for name, library in (("model", "transformers"), ("adapter", "peft")):
        card = ModelCard.load(trained_project / "outputs/chat" / name / "README.md")
        assert card.data.to_dict() == {"library_name": library, "pipeline_tag": "text-generation"}
        assert f"| held-out loss | {summary['start']['val_loss']:.4f} | {summary['val_loss']:.4f} |" in card.text
        for text in ("| adapter.rank | 3 |", "| optim.lr | 0.01 |", "from a local model", r"| \[quiz\]\|/acc |"):
            assert text in card.text
        assert f"| trainer.precision | {summary['hardware']['precision']} |" in card.text
    assert "from random weights" in (trained_project / "outputs/base/model/README.md").read_text()


def test_card_names_a_hub_base_and_omits_path_settings(trained_project, tmp_path):
    directory = shutil.copytree(trained_project / "outputs/chat", tmp_path / "run")
    record = RunRecord.read(directory)
    paths = {"trainer.teacher": "private_teacher", "reward.functions": ["/private/judge", "private.score_length"]}
    replace(record, base=("org/name", "a" * 40), identity=record.identity | paths).write(directory)
    card = ModelCard(format_model_card(StoredRun.read(directory), is_adapter=True))
    assert (card.data.base_model, card.data["base_model_relation"]) == ("org/name", "adapter")
    assert "a" * 40 in card.text and "judge, score_length" in card.text and "private" not in card.content


def test_shared_files_have_no_local_path_and_no_training_text(trained_project, monkeypatch):
    monkeypatch.chdir(trained_project)
    pipeline.run(["task=export", "model.name=outputs/chat"])
    for name in ("base/model", "chat/model", "chat/adapter", "chat/transformers"):
        files = list(Path("outputs", name).iterdir())
        assert Path("outputs", name, "README.md") in files
        for file in files:
            assert not any(text.encode() in file.read_bytes() for text in ("private_home", SECRET, ".jsonl")), file


@pytest.mark.parametrize("base_destination", ["outputs/base/model", "received/base/model"])
def test_moved_adapter_finds_its_base_by_content(trained_project, project, base_destination):
    shutil.copytree(trained_project / "outputs/chat/adapter", "received/adapter")
    export = ["task=export", "model.name=received/adapter", "run_dir=merged"]
    with pytest.raises(pipeline.PipelineError, match=r"trained on the local model \./outputs/base/model, which is mis"):
        pipeline.run(export)
    save_model("outputs/base/model")
    with pytest.raises(pipeline.PipelineError, match="has changed since"):
        pipeline.run(export)
    shutil.copytree(trained_project / "outputs/base/model", base_destination, dirs_exist_ok=True)
    expected = load_reference_model(trained_project / "outputs/chat/model")(TOKEN_IDS).logits
    torch.testing.assert_close(load_reference_model(pipeline.run(export)["folder"])(TOKEN_IDS).logits, expected)


def test_peft_loads_the_adapter_of_a_moved_project(trained_project, project):
    for name in ("outputs/base/model", "outputs/chat/adapter"):
        shutil.copytree(trained_project / name, name)
    logits = peft.AutoPeftModelForCausalLM.from_pretrained("outputs/chat/adapter")(TOKEN_IDS).logits
    expected = load_reference_model(trained_project / "outputs/chat/model")(TOKEN_IDS).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_copied_classifier_adapter_keeps_its_head_and_labels(project):
    records = [{"text": text, "label": ["no", "yes"][index % 2]} for index, text in enumerate(make_sentences(20))]
    pipeline.run([*LORA, "trainer=classify", f"model.name={save_model('base')}", "run_dir=run"], dataset=records)
    shutil.copytree("run/adapter", "copied")
    directories = ("run/model", pipeline.run(["task=export", "model.name=copied"])["folder"])
    expected, model = map(transformers.AutoModelForSequenceClassification.from_pretrained, directories)
    assert model.config.id2label == {0: "no", 1: "yes"}
    torch.testing.assert_close(model(TOKEN_IDS).logits, expected(TOKEN_IDS).logits)
