"""What the process is given and what it uses: cores, memory, waiting for a core."""

from __future__ import annotations

import os
import sys
from typing import Any

RANK_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "TORCHELASTIC_RESTART_COUNT",
)


def _words(path: str) -> list[str]:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return []
    try:
        return os.read(descriptor, 256).decode().split()
    finally:
        os.close(descriptor)


def name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "host")


def process() -> dict[str, Any]:
    return {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "host": name(),
        "python": sys.version.split()[0],
        "platform": sys.platform,
        "cwd": os.getcwd(),
        "cores": cores(),
        "memory_bytes": _memory_limit_bytes(),
        "launch": {key: int(os.environ[key]) for key in RANK_VARIABLES if os.environ.get(key, "").isdigit()},
    }


def cores() -> float:
    """The cores that this process can use, after affinity and a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _words("/sys/fs/cgroup/cpu.max") or (
        _words("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") + _words("/sys/fs/cgroup/cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2 and quota[0].isdigit():
        return min(count, int(quota[0]) / int(quota[1]))
    return count


def _memory_limit_bytes() -> int | None:
    limits = _words("/sys/fs/cgroup/memory.max") + _words("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    known = [int(word) for word in limits if word.isdigit()]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        known.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(known, default=None)


class Usage:
    def __init__(self, native_thread: int) -> None:
        self._schedstat = f"/proc/self/task/{native_thread}/schedstat"
        self._process: Any = None
        if sys.platform != "linux":  # on Linux, one small file saves the job an import
            try:
                import psutil

                self._process = psutil.Process()
            except ImportError:
                pass

    def resident_bytes(self) -> int | None:
        if self._process is not None:
            return self._process.memory_info().rss
        pages = _words("/proc/self/statm")
        return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else None

    def starved_ns(self) -> int | None:
        """How long the script's thread has been ready to run but without a core."""
        words = _words(self._schedstat)
        return int(words[1]) if words else None
