"""Thread settings for the tasks that run torch in the caller's process instead of in a worker."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.utils.cpu_count import select_thread_count
from pipeline.utils.thread_waiting import build_waiting_defaults


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Import torch with a worker's thread count and waiting policy. Restore the caller's thread count on exit."""
    if "torch" not in sys.modules:
        os.environ.update(build_waiting_defaults())
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(select_thread_count(previous_count))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
