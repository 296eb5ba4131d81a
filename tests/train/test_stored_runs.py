"""Runs interrupted under earlier releases must resume. Never regenerate a fixture; add one per format version."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml

import pipeline
from pipeline.resolve.data_rules import compute_previous_data_hashes, detect_version_2_splits
from pipeline.resolve.sources import find_corpora
from pipeline.runs.migrations import read_migrated
from pipeline.settings.compose import compose
from pipeline.sources import files
from tests.helpers import SMALL_RUN, make_sentences, write_jsonl
from tests.sources.test_split_detection import write_tar

STORED_RUNS_DIRECTORY = Path(__file__).with_name("stored_runs")
NOTICE = "data rules have since been corrected"


def copy_stored_run(name):
    """The fixture is a working directory after SIGTERM, minus the cache. `expected.json` is the uninterrupted run."""
    shutil.copytree(STORED_RUNS_DIRECTORY / name, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def list_arrays(batches):
    return [(batch.inputs.tolist(), batch.targets.tolist()) for batch in batches]


def test_token_id_run_resumes_in_default_directory(project):
    """The fixture is a run directory plus its corpus, without the model and the last checkpoint."""
    fixture_directory = STORED_RUNS_DIRECTORY / "format_1"
    settings = yaml.safe_load((fixture_directory / "config.yaml").read_text())
    shutil.copytree(fixture_directory, settings["run_dir"])
    shutil.copy(fixture_directory / "ids.jsonl", "ids.jsonl")
    expected = project.load_metrics(settings["run_dir"])
    assert pipeline.run(settings["overrides"])["run_dir"] == settings["run_dir"]
    resumed_metrics = project.load_metrics(settings["run_dir"])
    assert resumed_metrics[:4] == expected[:4]  # equal `seconds` values show that these steps were not repeated
    assert [line["loss"] for line in resumed_metrics] == pytest.approx([line["loss"] for line in expected], abs=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "format_1_pretraining",
        "format_1_lora",
        "format_3_pretraining",
        "format_3_lora",
        "format_3_dpo",
        "format_4_pretraining",
        "format_4_lora",
        "format_4_classifier",
        "format_5_pretraining",
    ],
)
def test_stored_run_resumes_with_original_batches_and_losses(project, name):
    expected = copy_stored_run(name)
    initial_metrics = project.load_metrics(expected["run_dir"])

    assert pipeline.run(expected["overrides"])["run_dir"] == expected["run_dir"]
    resumed_metrics = project.load_metrics(expected["run_dir"])
    assert resumed_metrics[: expected["stopped_at"]] == initial_metrics
    assert [line["lr"] for line in resumed_metrics] == expected["rates"]
    assert [line["loss"] for line in resumed_metrics] == pytest.approx(expected["losses"], abs=1e-4)

    batches = pipeline.batches(expected["overrides"])
    for step, digest in enumerate(expected["batches"]):
        arrays = (batches[step].inputs, batches[step].targets, batches[step].positions)
        assert hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest().startswith(digest)
    assert "already finished" in project.run_cli(*expected["overrides"])


@pytest.mark.parametrize(
    ("name", "validation"), [("format_2_copies", 0.02), ("format_2_splits", "auto"), ("format_1_tool_chats", 0.02)]
)
def test_affected_run_resumes_under_current_data_rules(project, name, validation):
    overrides = [text for text in copy_stored_run(name)["overrides"] if "time_limit" not in text]
    (run_dir,) = Path("outputs").glob("*/*")
    initial_metrics, record = project.load_metrics(run_dir), (run_dir / "run.json").read_bytes()
    initial_summary = json.loads((run_dir / "summary.json").read_text())

    assert project.run_cli(*overrides).count(NOTICE) == 1
    metrics, summary = project.load_metrics(run_dir), json.loads((run_dir / "summary.json").read_text())
    assert metrics[: len(initial_metrics)] == initial_metrics and (run_dir / "run.json").read_bytes() == record
    assert summary["status"] == "finished" and len(metrics) == initial_summary["planned_steps"]
    assert [line["lr"] for line in metrics] == json.loads(Path("expected.json").read_text()).get("rates", mock.ANY)
    assert summary["packing"]["source_tokens"] != initial_summary["packing"]["source_tokens"]

    batch_size = initial_summary["packing"]["batch_size"]
    new_run = [*overrides, "run_dir=new", f"data.validation={validation}", f"trainer.batch_size={batch_size}"]
    assert list_arrays(pipeline.batches(overrides)) == list_arrays(pipeline.batches(new_run))
    assert NOTICE not in project.run_cli(*overrides, "task=prepare")
    assert "already finished" in project.run_cli(*overrides)


def test_run_under_current_data_rules_gets_no_notice(project):
    assert NOTICE not in project.run_cli(*copy_stored_run("format_3_pretraining")["overrides"], "task=prepare")


def write_version_2_run(overrides, monkeypatch):
    """Train with the file selection of version 2, and mark the run as started under that version."""
    with monkeypatch.context() as patch:
        patch.setattr(files, "detect_splits", lambda paths, *_: detect_version_2_splits(paths, [1] * len(paths)))
        run_dir = Path(pipeline.run(overrides)["run_dir"])
    for name in ("run.json", "summary.json"):
        record = json.loads((run_dir / name).read_text())
        (run_dir / name).write_text(json.dumps(record | {"data_rules": 2, "status": "stopped"}))
    shutil.rmtree(run_dir / "split_history")
    return str(run_dir)


@pytest.mark.parametrize(("name", "document_count"), [("corpus_test", 60), ("test_questions", 120)])
def test_version_2_run_continues_with_corrected_or_ambiguous_splits(project, monkeypatch, name, document_count):
    Path("set").mkdir()
    shutil.move("corpus.jsonl", "set")
    write_jsonl(f"set/{name}.jsonl", [{"text": text} for text in make_sentences(60, seed=1)])
    overrides = [*SMALL_RUN, "data.path=set", "trainer.steps=2"]
    run_dir = write_version_2_run(overrides, monkeypatch)
    assert project.load_summary(run_dir)["data"]["documents"] == 120
    assert project.run_cli(*overrides).count(NOTICE) == (document_count == 60)
    assert project.load_summary(run_dir)["data"]["documents"] == document_count
    assert NOTICE not in project.run_cli(*overrides, "task=prepare")


def test_version_2_hash_of_many_tars_is_reproduced(project):
    """The expected hash is that of the release that listed at most 16 tars."""
    Path("set").mkdir()
    for index in range(17):
        write_tar(Path(f"set/{index}.tar"), {f"{'train' if index else 'test'}/{index}.txt": b"a"})
    assert (
        compute_previous_data_hashes(find_corpora(compose(["data.path=set"]), "document"))[1] == "8fddee284a47c10dd35c"
    )


def test_affected_run_does_not_match_changed_files(project):
    expected = copy_stored_run("format_2_splits")
    with Path("set/train.jsonl").open("a") as file:
        file.write('{"input_ids": [1, 2, 3]}\n')
    with pytest.raises(pipeline.PipelineError, match="the data content changed"):
        pipeline.run([*expected["overrides"], f"run_dir={expected['run_dir']}"])


def test_start_from_affected_run_continues_its_batches(project):
    overrides = [f"start_from={copy_stored_run('format_2_splits')['run_dir']}", "trainer.steps=4"]
    output = project.run_cli(*overrides)
    assert output.count(NOTICE) == 1 and "restarts at batch 0" not in output
    assert "already finished" in project.run_cli(*overrides)


def test_migration_preserves_explicit_finetuning_batch_size(project):
    path = Path(copy_stored_run("format_1_lora")["run_dir"], "run.json")
    record = json.loads(path.read_text())
    record["identity"]["trainer.batch_size"] = 8
    path.write_text(json.dumps(record))
    assert read_migrated(path)["identity"]["trainer.batch_size"] == 8


def test_chats_that_differ_in_system_message_are_no_longer_dropped(project):
    expected = copy_stored_run("format_3_system_chats")
    overrides, run_dir = expected["overrides"], expected["run_dir"]
    initial_metrics, initial_summary = project.load_metrics(run_dir), project.load_summary(run_dir)
    assert initial_summary["packing"]["held_out_copies"] > 0
    with pytest.raises(pipeline.PipelineError, match=r"corrected data rules hold out \d+, and it may have trained on"):
        pipeline.run(["task=evaluate", f"model.name={run_dir}"])

    assert project.run_cli(*overrides).count(NOTICE) == 1
    metrics, summary = project.load_metrics(run_dir), project.load_summary(run_dir)
    assert metrics[: expected["stopped_at"]] == initial_metrics and len(metrics) == initial_summary["planned_steps"]
    assert summary["data"]["training_documents"] + summary["data"]["held_out_documents"] == 75
    assert summary["status"] == "finished" and not summary["packing"]["held_out_copies"]
    new_run = [*overrides, "run_dir=new", f"trainer.batch_size={initial_summary['packing']['batch_size']}"]
    assert list_arrays(pipeline.batches(overrides)) == list_arrays(pipeline.batches(new_run))
    assert NOTICE not in project.run_cli(*overrides, "task=prepare")
