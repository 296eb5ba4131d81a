"""Runs one job in a worker process, or in several that accelerate starts, and sends its events to the parent."""

import json
import logging
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from pipeline.errors import OutOfMemoryError, PipelineError, is_out_of_memory, translate_os_errors
from pipeline.executors.child_process import STOP_SIGNALS, exit_on_disconnect
from pipeline.model.environment import configure_libraries
from pipeline.utils.cpu_count import select_thread_count
from pipeline.workers.rank_layout import RankLayout

EventSender = Callable[[int, str, Any], None]  # local rank, event kind, JSON content


def run_job(pickled_job: bytes, layout: RankLayout, events: Connection) -> NoReturn:
    # numba's thread pool creates a lock. With forkserver, the default since Python 3.14, that is a named semaphore:
    # it starts a resource tracker process, which reports it as leaked after `os._exit`.
    multiprocessing.set_start_method("fork", force=True)
    lock = multiprocessing.Lock()

    def send_event(local_rank: int, kind: str, content: Any) -> None:
        with lock:
            events.send_bytes(json.dumps([local_rank, kind, content]).encode())

    def run_rank() -> NoReturn:
        sys.stdout = sys.__stdout__
        exit_on_disconnect(events)
        _run_rank(pickled_job, int(os.environ["LOCAL_RANK"]) if layout.process_count > 1 else 0, send_event)

    configure_libraries()
    if layout.process_count == 1:
        run_rank()
    exit_on_disconnect(events)
    # In the main thread, torch's launcher would handle stop signals, and kill the ranks that take over 30 s to save.
    launcher = threading.Thread(target=_launch_ranks, args=(run_rank, layout, send_event))
    launcher.start()
    launcher.join()
    os._exit(0)


def _launch_ranks(run_rank: Callable[[], None], layout: RankLayout, send_event: EventSender) -> None:
    from accelerate import notebook_launcher
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable()  # the parent reports failures
    try:
        with redirect_stdout(None):
            notebook_launcher(
                run_rank,
                num_processes=layout.process_count,
                num_nodes=layout.world_size // layout.process_count,
                node_rank=int(os.environ["RANK"]) // layout.process_count,
                master_addr=os.environ["MASTER_ADDR"],
                use_port=os.environ["MASTER_PORT"],
                rdzv_conf={"timeout": layout.timeout_seconds},
            )
    except ChildFailedError as error:
        failure = error.get_first_failure()[1]
        send_event(failure.local_rank, "exit", failure.exitcode)
    except Exception as error:
        send_event(0, *_describe_error(error))


def _run_rank(pickled_job: bytes, local_rank: int, send_event: EventSender) -> NoReturn:
    import torch

    logging.disable(logging.NOTSET)
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    torch.set_num_threads(select_thread_count(torch.get_num_threads()))
    send_event(local_rank, "started", os.getpid())
    try:
        with translate_os_errors():
            job = pickle.loads(pickled_job)
            results = pkgutil.resolve_name(job.ENTRY_POINT)(job, lambda metrics: send_event(0, "step", metrics))
            sys.stdout.flush()
            send_event(local_rank, "results", results)
    except Exception as error:
        send_event(local_rank, *_describe_error(error))
    os._exit(0)  # the process group's destructor would hang if a peer has exited


def _describe_error(error: Exception) -> tuple[str, Any]:
    if isinstance(error, PipelineError):
        return type(error).__name__, str(error)
    if is_out_of_memory(error):
        return OutOfMemoryError.__name__, f"Training ran out of memory: {str(error).split('. If reserved')[0]}"
    if "does not have a deterministic implementation" in str(error):
        operation = str(error).partition(" ")[0]
        message = f"This model uses {operation}, which is nondeterministic on a GPU. Set trainer.deterministic=false."
        return PipelineError.__name__, message
    return "crash", [repr(error), traceback.format_exc()]
