"""Finds and ends all the processes of a job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process

# These free the shared memory and scratch space of processes that have died, and then end by themselves.
JANITORS = ("resource_tracker", "torch_shm_manager", "stepwatch._launch.keeper")
PATIENCE_S = 2
POLL_S = 0.01


def _new_mark() -> str:
    return f"STEPWATCH_JOB_{os.urandom(6).hex().upper()}"


@dataclass(frozen=True)
class Family:
    """A process and all that it has started. An orphan is still known by a variable that it has inherited."""

    mark: str = field(default_factory=_new_mark)

    def environment(self) -> dict[str, str]:
        return {self.mark: "1"}

    def members(self, root: int | None) -> list[Process]:
        """Oldest first, so that a parent comes before its children."""
        import psutil

        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process not in found and (process.pid == root or self.mark in process.environ()):
                    found.update([process, *process.children(recursive=True)])
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def end(self, root: int | None) -> None:
        """Kill them outright. All are frozen first, or one could see another die, and run its clean-up."""
        import psutil

        frozen: list[Process] = []
        janitors: list[Process] = []
        while newcomers := [each for each in self.members(root) if each not in frozen and each not in janitors]:
            for process in newcomers:
                if process.pid != root and _is_janitor(process):
                    janitors.append(process)
                    continue
                frozen.append(process)
                with contextlib.suppress(psutil.Error):
                    process.suspend()
        _kill(frozen)
        _wait_for(frozen + janitors)
        _kill(janitors)


def files_open_for_writing(processes: Iterable[Process]) -> Iterator[tuple[str, int]]:
    """Each one's path and descriptor. Only Linux gives the mode, so elsewhere these are all the open files."""
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                if getattr(file, "mode", "w") != "r":
                    yield file.path, file.fd


def kill_tree(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        _kill([root, *root.children(recursive=True)])


def _kill(processes: list[Process]) -> None:
    import psutil

    # Children first: when a parent dies, the kernel wakes its frozen children if they have a group of their own.
    for process in reversed(processes):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_janitor(process: Process) -> bool:
    import psutil

    try:
        words = " ".join(process.cmdline())
    except psutil.Error:
        return False
    return any(name in words for name in JANITORS)


def _wait_for(processes: list[Process]) -> None:
    """Not psutil's wait, which would take the exit code from whoever started the process."""
    import psutil

    deadline = time.monotonic() + PATIENCE_S
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(POLL_S)
