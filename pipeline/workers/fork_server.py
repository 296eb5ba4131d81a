"""A process that imports torch once, while the parent prepares data, and then forks a fresh worker for each job."""

import atexit
import gc
import importlib
import os
import pickle
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from pipeline.executors.child_process import STOP_SIGNALS, ChildProcess
from pipeline.model.environment import build_library_defaults, configure_libraries
from pipeline.workers.rank_layout import RankLayout, build_worker_environment, has_gpu_driver
from pipeline.workers.worker import run_job

# Libraries read these variables on import, so a server cannot be reused after one has changed.
_IMPORT_TIME_PREFIXES = ("HF_", "TRANSFORMERS_", "TORCH", "PYTORCH_", "CUDA_", "NUMBA_", "OMP_", "MKL_", "XDG_")
_idle_servers: list["ForkServer"] = []


class ForkServer(ChildProcess):
    def __init__(self) -> None:
        self._variables = _get_import_time_variables()
        super().__init__(f"{__name__}.serve_jobs", build_worker_environment())

    @classmethod
    def acquire(cls) -> "ForkServer":
        while _idle_servers:
            server = _idle_servers.pop()
            if server.poll() is None and server._variables == _get_import_time_variables():
                return server
            server.close()
        return cls()

    def release(self) -> None:
        _idle_servers.append(self)

    def submit(
        self, job: object, layout: RankLayout, output_fds: tuple[int, int], lock_fd: int | None, is_last_job: bool
    ) -> Connection:
        """Return the connection on which the job's ranks send events. Closing it terminates them.

        The last job runs in the server's own process, so that no idle process takes memory beside it.
        """
        events, worker_events = Pipe()
        with worker_events, suppress(ConnectionError):  # if the server has died, `events` is at its end
            fds = [worker_events.fileno(), *output_fds, *([] if lock_fd is None else [lock_fd])]
            os.umask(umask := os.umask(0o077))
            self.connection.send((pickle.dumps(job), layout, Path.cwd(), umask, len(fds), is_last_job))
            for fd in fds:
                send_handle(self.connection, fd, self.pid)
        return events

    def wait_for_exit_code(self) -> int:
        """Wait for the process that runs the current job."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return self.wait()


def preload_torch(has_memory_limit: bool) -> None:
    """Import torch in a server while the caller prepares its job. Under a memory limit, the two must not overlap."""
    if not has_memory_limit:
        ForkServer.acquire().release()


def serve_jobs(connection: Connection) -> None:
    for signum in STOP_SIGNALS:  # a terminal or a scheduler signals every process, and only the ranks must react
        signal.signal(signum, signal.SIG_IGN)
    configure_libraries()
    gc.disable()  # garbage collection would add 0.5 s to these imports and free almost nothing
    # CUDA cannot be used after a fork once it is initialized, which importing a model library may do.
    for module in ["accelerate"] if has_gpu_driver() else ["accelerate", "pipeline.workers.training"]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    while True:
        pickled_job, layout, working_directory, umask, fd_count, is_last_job = connection.recv()
        fds = [recv_handle(connection) for _ in range(fd_count)]
        if is_last_job or (process_id := os.fork()) == 0:
            if not is_last_job:
                connection.close()
            os.dup2(fds[1], 1)
            os.dup2(fds[2], 2)
            os.chdir(working_directory)
            os.umask(umask)
            os.environ.clear()
            os.environ.update(layout.environment)
            sys.path[:] = layout.environment["PYTHONPATH"].split(os.pathsep)
            importlib.invalidate_caches()
            run_job(pickled_job, layout, Connection(fds[0]))
        for fd in fds:
            os.close(fd)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))


def _get_import_time_variables() -> dict[str, str]:
    """Include the defaults: a task that runs torch in the parent sets them there, which changes nothing in a server."""
    variables = build_library_defaults() | build_worker_environment()
    return {name: value for name, value in variables.items() if name.startswith(_IMPORT_TIME_PREFIXES)}


@atexit.register
def _close_idle_servers() -> None:
    while _idle_servers:
        _idle_servers.pop().close()
