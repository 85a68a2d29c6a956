"""Runs the user's command so that signals reach it exactly once, and ends as it did."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from stepwatch._errors import InputError

SET_PARENT_DEATH_SIGNAL = 1
FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class _Canary:
    """Dies of any signal sent to our whole process group. The job got that one too, so it must not be forwarded."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._renew()

    def _renew(self) -> None:
        if os.name != "posix":  # on Windows the console tells every process, and os.kill() ends the job outright
            return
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


def run(
    argv: list[str],
    environment: dict[str, str] | None,
    meanwhile: Callable[[], object] = lambda: None,
    cut: Path | None = None,
) -> int:
    """The command's exit code, or minus the signal that ended it. It is ended, with code 0, once `cut` exists."""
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
            jobs.append(subprocess.Popen(argv, env=environment, close_fds=False, preexec_fn=_dying_with_us()))
        except OSError as error:
            raise InputError(f"cannot run {argv[0]}: {error.strerror}.") from None
        meanwhile()
        while cut is not None and jobs[0].poll() is None:
            if cut.exists():
                jobs[0].send_signal(getattr(signal, "SIGSTOP", signal.SIGTERM))  # or it would see its child die
                kill_descendants(jobs[0].pid)
                jobs[0].kill()
                jobs[0].wait()
                return 0
            time.sleep(0.05)
        return jobs[0].wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        canary.close()


def _dying_with_us() -> Callable[[], object] | None:
    """SIGKILL cannot be forwarded, and must end the job as it would without stepwatch."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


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
