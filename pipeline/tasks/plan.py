"""task=plan: predict the memory of training from the model's config and the data."""

from dataclasses import replace

from pipeline.resolve.model_check import check_model_can_be_built
from pipeline.runs.run_records import Summary
from pipeline.settings.schema import Settings
from pipeline.tasks.prepare import prepare_training
from pipeline.tasks.run_context import open_run
from pipeline.utils.host_memory import is_cli_process
from pipeline.workers.fork_server import preload_torch
from pipeline.workers.launcher import run_workers


def run(settings: Settings) -> Summary:
    with open_run(settings) as context:
        check_model_can_be_built(context.inputs)
        preload_torch(bool(settings.trainer.memory))
        job, summary = prepare_training(context)
        context.directory.update_summary(summary)  # written first, because planning may fail
        job = replace(job, plan_only=True)
        is_last_job = is_cli_process() and not settings.sweep  # as in training, since it changes the memory estimate
        results = run_workers(job, context.directory.lock_fd, is_last_job=is_last_job).results
        return context.directory.update_summary(summary | results)
