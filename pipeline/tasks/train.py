"""task=train: run all stages, from data preparation to model export."""

import shutil
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.errors import Stopped
from pipeline.jobs import TrainingJob
from pipeline.report.console import print_results
from pipeline.report.model_card import write_model_cards
from pipeline.report.wandb_logger import WandbLogger
from pipeline.resolve.model_check import check_model_can_be_built
from pipeline.resolve.pretrained import find_model
from pipeline.runs.adapter_base import AdapterBaseRecord
from pipeline.runs.checkpoint_directory import get_checkpoint_step
from pipeline.runs.managed_files import ManagedDirectory
from pipeline.runs.run_records import Summary
from pipeline.runs.stored_run import StoredRun
from pipeline.runs.weight_files import find_run_weights
from pipeline.settings.schema import Settings
from pipeline.tasks.prepare import prepare_training
from pipeline.tasks.run_context import RunContext, open_run
from pipeline.utils.host_memory import is_cli_process
from pipeline.utils.logging import log_info, log_warning
from pipeline.utils.units import parse_duration
from pipeline.workers.fork_server import preload_torch
from pipeline.workers.launcher import run_workers


def run(settings: Settings) -> Summary:
    time_limit = settings.trainer.time_limit
    deadline = time.time() + parse_duration(time_limit) if time_limit else None
    with open_run(settings) as context:
        directory = context.directory
        summary = directory.read_summary()
        if summary.get("status") == "finished" and summary.get("id") == directory.id and _restore_outputs(context):
            log_info("This run is already finished.")
            if settings.evaluate.tasks and not summary.get("tasks"):
                log_warning(f"{directory.path} was trained without evaluate.tasks. Add task=evaluate to score it.")
        else:
            log_info(f"Run directory: {directory.path}")
            check_model_can_be_built(context.inputs)
            preload_torch(bool(settings.trainer.memory))
            job, summary = prepare_training(context)
            if (parent := context.inputs.parent_run) and directory.is_writer:
                parent.copy_to(directory.path, job.reference.checkpoint, context.inputs.objective.uses_reference_model)
            summary = _run_training(replace(job, deadline=deadline), context, summary)
    if directory.is_writer:
        print_results(summary)
    return summary


def _restore_outputs(context: RunContext) -> bool:
    """Restore model/ from adapter/ if needed. Return False if the outputs require a checkpoint or retraining."""
    settings, path = context.inputs.settings, context.directory.path
    checkpoints, has_model, has_adapter, _ = find_run_weights(path)
    if has_model and (has_adapter or not settings.adapter):
        return True
    if has_adapter and settings.adapter and not settings.adapter.merge:
        return True
    if checkpoints and get_checkpoint_step(checkpoints[-1]) == context.directory.read_summary()["steps"]:
        return False
    if has_adapter and context.directory.is_writer:
        merged_model = find_model(settings, "run_dir", str(path / "adapter"), None)
        with ManagedDirectory(path / "model").replace_contents() as staging_dir:
            shutil.copytree(merged_model.name, staging_dir, ignore=shutil.ignore_patterns(".*"))
        write_model_cards(StoredRun.read(path))
    return has_model or has_adapter


def _write_sharing_files(run: StoredRun) -> None:
    write_model_cards(run)
    if run.settings["adapter"]["kind"] != "none" and (record := AdapterBaseRecord.from_run(run.directory)):
        record.write(run.directory / "adapter")


def _run_training(job: TrainingJob, context: RunContext, summary: Summary) -> Summary:
    settings, directory, report = context.inputs.settings, context.directory, context.report
    progress = summary | Summary(status="unfinished")
    directory.write_summary(progress)
    report.write_without_charts()
    with WandbLogger(
        settings.wandb, settings.sweep, settings.sweep_job, directory.path, summary, enabled=directory.is_writer
    ) as wandb_logger:

        def on_step(metrics: dict[str, Any]) -> None:
            wandb_logger.log(metrics)
            predicted_bytes, measured_bytes = metrics["memory/predicted_bytes"], metrics["memory/measured_bytes"]
            progress["memory"] = {"predicted_bytes": predicted_bytes, "measured_bytes": measured_bytes}
            if "mfu" in metrics:
                progress["mfu"], progress["tokens_per_second"] = metrics["mfu"], metrics["tokens_per_second"]
            report.on_step(lambda: directory.write_summary(progress))

        try:
            results, signals = run_workers(job, directory.lock_fd, on_step, is_cli_process() and not settings.sweep)
        except Exception as error:
            progress |= Summary(status="stopped" if isinstance(error, Stopped) else "failed", message=str(error))
            with suppress(OSError):  # on a full disk, do not mask the original error
                directory.write_summary(progress)
            raise
        summary |= results | Summary(status="finished")
        if directory.is_writer:  # before the status is stored, so that a finished run always has these files
            stored_run = StoredRun.read(directory.path)
            _write_sharing_files(replace(stored_run, summary={**stored_run.summary, **summary}))
        summary = directory.write_summary(summary)
        wandb_logger.finish(results)
    if signals and settings.sweep:
        raise Stopped("Stopped by a signal after a job finished. Repeat the command to resume the sweep.", signals)
    return summary
