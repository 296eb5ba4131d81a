"""Logs a run to wandb from a background thread, so that a hang or failure does not affect training."""

import json
import os
import queue
import secrets
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from pipeline.runs.metrics_file import iter_metrics
from pipeline.runs.run_records import Summary
from pipeline.settings.schema import WandbSettings
from pipeline.utils.filesystem import write_atomically
from pipeline.utils.logging import log_info, log_warning
from pipeline.utils.run_filenames import METRICS_FILE

_CLOSED_MARKER_FILE = "closed"  # exists only if the client flushed all metrics and closed
_CONNECT_TIMEOUT_SECONDS, _FINISH_TIMEOUT_SECONDS = 15, 60


def _read_last_logged_step(directory: Path) -> int:
    """Return the last step in the newest offline log that has one. wandb's reader is only available as a command."""
    command = [sys.executable, "-P", "-m", "wandb", "leet", "history", "--keys=step", "--last=1"]
    environment = os.environ | {"WANDB_MODE": "offline"}  # otherwise it may send telemetry
    for path in sorted(directory.absolute().glob("offline-run-*/*.wandb"), reverse=True):
        if rows := json.loads(subprocess.check_output([*command, path], env=environment))["rows"]:
            return rows[-1]["step"]
    return 0


class WandbLogger:
    def __init__(
        self,
        settings: WandbSettings,
        sweep: str | None,
        name: str | None,
        run_dir: Path,
        summary: Summary,
        enabled: bool,
    ) -> None:
        self._settings, self._group, self._run_dir = settings, settings.group or sweep, run_dir
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, args=[summary], daemon=True)
        self._name, self._exit_code = name or run_dir.name, 1
        if not enabled or settings.mode == "disabled":
            return
        closed_marker = run_dir / "wandb" / _CLOSED_MARKER_FILE
        self._previous_metrics = [] if closed_marker.exists() else list(iter_metrics(run_dir / METRICS_FILE))
        closed_marker.unlink(missing_ok=True)
        self._thread.start()

    def log(self, metrics: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._calls.put(lambda run: run.log(metrics))

    def finish(self, results: Summary) -> None:
        def log_results(run: Any) -> None:
            import wandb

            samples = [[sample["prompt"], sample["text"]] for sample in results["samples"]]
            run.log({"samples": wandb.Table(columns=["prompt", "text"], data=samples)})
            memory = {f"memory/{key}": results["memory"][key] for key in ("predicted_bytes", "measured_bytes")}
            run.summary.update({"start": results["start"], **memory})

        self._exit_code = 0
        self._calls.put(log_results)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._thread.is_alive():
            return
        self._calls.put(None)
        if self._settings.mode == "online":
            log_info("Waiting for wandb to finish uploading.")
        self._thread.join(_FINISH_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            log_warning(f"The wandb upload timed out. To finish it, run `wandb sync` on {self._run_dir / 'wandb'}.")

    def _process_queue(self, summary: Summary) -> None:
        directory = self._run_dir / "wandb"
        try:
            with _set_wandb_environment(directory):
                last_written_step = _read_last_logged_step(directory) if self._previous_metrics else 0
                run = self._start_run()
                # wandb drops non-increasing steps, and a resumed run repeats steps, so use a custom step metric.
                run.define_metric("step")
                run.define_metric("*", step_metric="step")
                run.summary.update({f"packing/{key}": value for key, value in summary["packing"].items()})
                # Replay metrics: a killed client loses its buffered steps, which may precede the checkpoint.
                last_received_step = last_written_step if run.offline else run.summary.get("step", 0)
                for metrics in self._previous_metrics[last_received_step:]:
                    run.log(metrics)
                for call in iter(self._calls.get, None):
                    call(run)
                url = None if run.offline else run.url
                run.finish(self._exit_code)
        except Exception as error:
            log_warning(f"wandb failed; training continues without it: {error}")
            return
        (directory / _CLOSED_MARKER_FILE).touch()
        sync_command = f"wandb sync {shlex.quote(str(directory))}/offline-run-*"
        log_info(f"wandb: {url}" if url else f"wandb is offline. To upload the run: {sync_command}")

    def _start_run(self) -> Any:
        import wandb

        id_file, settings = self._run_dir / "wandb" / "id", self._settings
        if not id_file.exists():
            with write_atomically(id_file) as temporary_path:
                temporary_path.write_text(secrets.token_hex(6))

        def init_run(mode: Literal["online", "offline"]) -> Any:
            return wandb.init(
                mode=mode,
                project=settings.project,
                entity=settings.entity,
                group=self._group,
                id=id_file.read_text(),
                name=self._name,
                dir=str(self._run_dir.absolute()),  # the service keeps the working directory of its first run
                config=yaml.safe_load((self._run_dir / "config.yaml").read_bytes()),
                reinit="create_new",  # the caller may have an active wandb run
                settings=wandb.Settings(
                    console="off", silent=True, init_timeout=_CONNECT_TIMEOUT_SECONDS, x_disable_meta=mode == "offline"
                ),
                resume="allow",  # otherwise syncing a resumed offline run overwrites the previous steps
            )

        if settings.mode == "online":
            try:
                if wandb.login(prompt=False, verify=False):  # wandb.init would prompt for an API key
                    return init_run("online")
                log_warning("wandb has no key, so it logs offline. `wandb login` sets one.")
            except Exception as error:
                log_warning(f"wandb cannot connect, so it logs offline: {error}")
        return init_run("offline")


@contextmanager
def _set_wandb_environment(directory: Path) -> Iterator[None]:
    """Without WANDB_DATA_DIR, samples are staged in a directory that a later `wandb sync` may not find."""
    variables = {"WANDB_ERROR_REPORTING": "false", "WANDB_DATA_DIR": str(directory.absolute())}
    variables = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
