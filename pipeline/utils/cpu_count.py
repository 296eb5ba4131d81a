"""The number of CPU cores that this process can use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT, _MEMBERSHIP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_usable_cores(cgroup_root: Path = _CGROUP_ROOT, membership_file: Path = _MEMBERSHIP_FILE) -> int:
    """Respect the affinity mask and a container's CPU quota: the kernel throttles threads beyond the quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for paths in _iter_quota_files(cgroup_root, membership_file):
        with suppress(OSError):
            quota, period = " ".join(path.read_text() for path in paths).split()
            if quota.isdecimal():
                core_count = min(core_count, math.ceil(int(quota) / int(period)))
    return core_count


def select_thread_count(default_count: int) -> int:
    """Return OMP_NUM_THREADS if it is set. Otherwise limit torch's `default_count`, which ignores a CPU quota."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (int(requested) if requested.isdecimal() else 0) or min(default_count, count_usable_cores())


def _iter_quota_files(cgroup_root: Path, membership_file: Path) -> Iterator[list[Path]]:
    """Yield the files of this process's cgroup and its ancestors. Only a cgroup namespace makes the former the root."""
    try:
        memberships = membership_file.read_text(errors="surrogateescape").splitlines()
    except OSError:  # not Linux
        return
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        cgroup = Path(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            if not controllers:  # cgroup v2
                yield [cgroup_root / directory / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [cgroup_root / "cpu" / directory / f"cpu.cfs_{field}_us" for field in ("quota", "period")]
