"""Runs the user's command so that signals reach it exactly once, and ends as it did."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from types import FrameType

from stepwatch._errors import InputError

FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class _Canary:
    """Dies of any signal sent to our whole process group. The job got that one too, so it must not be forwarded."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._renew()

    def _renew(self) -> None:
        with contextlib.suppress(OSError):
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)

    def also_got(self) -> bool:
        if self._process is None:
            return os.name != "posix"
        try:
            self._process.wait(0.1)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._renew()
        return True

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()
            self._process = None


def run(argv: list[str], environment: dict[str, str] | None, meanwhile: Callable[[], object] = lambda: None) -> int:
    """The command's exit code, or minus the signal that ended it."""
    jobs: list[subprocess.Popen[bytes]] = []
    canary = _Canary()

    def forward(number: int, frame: FrameType | None) -> None:
        if not canary.also_got() and jobs:
            with contextlib.suppress(ProcessLookupError):
                os.kill(jobs[0].pid, number)

    # A signal that is ignored, as under nohup, stays ignored for the job.
    numbers = [getattr(signal, name) for name in FORWARDED if hasattr(signal, name)]
    previous = {n: signal.signal(n, forward) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        try:
            jobs.append(subprocess.Popen(argv, env=environment, close_fds=False))
        except OSError as error:
            raise InputError(f"cannot run {argv[0]}: {error.strerror}.") from None
        meanwhile()
        return jobs[0].wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        canary.close()


def kill_descendants(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def exit_like(code: int) -> int:
    if code < 0:
        sys.stderr.flush()
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
