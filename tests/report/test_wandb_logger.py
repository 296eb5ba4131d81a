import os
import subprocess
import sys
from pathlib import Path

from pipeline.report.wandb_logger import WandbLogger
from pipeline.settings.schema import WandbSettings
from tests.helpers import SMALL_RUN, write_jsonl
from tests.report.wandb_helpers import read_wandb_history


def test_steps_missing_from_truncated_log_are_replayed_once(project):
    run_dir = Path("run")
    run_dir.mkdir()
    (run_dir / "config.yaml").write_text("seed: 0")
    settings = WandbSettings(mode="offline", project="test", entity=None, group=None)
    records = [{"step": step, "loss": 1 / step} for step in range(1, 301)]

    with WandbLogger(settings, "sweep", None, run_dir, {"packing": {}}, enabled=True) as logger:
        for record in records:
            logger.log(record)
    write_jsonl(run_dir / "metrics.jsonl", records)

    # A killed client leaves a truncated log and no marker. The old date keeps the two log directories distinct.
    (log_directory,) = run_dir.glob("wandb/offline-run-*")
    (log_path,) = log_directory.rename(run_dir / "wandb/offline-run-20200101_000000").glob("*.wandb")
    os.truncate(log_path, log_path.stat().st_size // 2)
    (run_dir / "wandb/closed").unlink()
    assert 0 < len(read_wandb_history(run_dir)[1]) < len(records)

    with WandbLogger(settings, "sweep", None, run_dir, {"packing": {}}, enabled=True):
        pass
    runs, losses = read_wandb_history(run_dir)
    assert runs == {((run_dir / "wandb/id").read_text(), "sweep")}
    assert losses == [(record["step"], record["loss"]) for record in records]


def test_log_is_in_the_run_directory_after_a_change_of_working_directory(project):
    script = f"""
import os, pipeline
overrides = [*{SMALL_RUN!r}, "trainer.steps=2", "wandb.mode=offline", "data.path=" + os.path.abspath("corpus.jsonl")]
for name in ("first", "second"):
    os.mkdir(name)
    os.chdir(name)
    pipeline.run([*overrides, "run_dir=run"])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for run_dir in ("first/run", "first/second/run"):
        assert list(dict(read_wandb_history(run_dir)[1])) == [1, 2]
