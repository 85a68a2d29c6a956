"""Runs a function in processes of its own. This is the caller's side, and `trials/server.py` the other.

A fresh server process loads the function and runs the set-up once. It then forks for each job, so that no job sees
another's state. Where it cannot fork safely, it runs one job and ends. It is started anew, and not forked from the
caller, because OpenMP's threads and CUDA do not survive a fork.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from stepwatch._experiments.trials.settings import Settings
from stepwatch._launch.family import Family, kill_tree
from stepwatch._launch.keeper import Keeper
from stepwatch._messages import say

POLL_S = 0.01
INTERRUPT_WAIT_S = 5


@dataclass
class Job:
    configs: list[Any]  # run one after another, in one process
    seed: int
    timeout_s: float | None = None


@dataclass
class Outcome:
    """Resume folders hold these, pickled, so the class must keep its name, its module and its fields."""

    value: Any = None
    error: str | None = None
    wall_s: float | None = None


class Mailbox:
    """The files through which the caller and the server talk."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.function = Path(folder, "function")
        self.job = Path(folder, "job")
        self.started = Path(folder, "started")  # the id of the job's process
        self.outcomes = Path(folder, "outcomes")
        self.ended = Path(folder, "ended")  # a forked job's exit code
        self.why_alone = Path(folder, "why-alone")  # what the set-up left that a fork would break


def packed(function: Callable[..., Any], setup: Callable[[], Any] | None) -> bytes:
    try:
        return pickle.dumps((Settings.of_this_process(), cloudpickle.dumps((function, setup))))
    except Exception as error:
        raise TypeError(
            f"the function, or something that it uses, cannot be sent to another process ({error}). "
            "Build such things inside the function, or in `setup`."
        ) from error


class Server:
    def __init__(self, function: Callable[..., Any] | bytes, preload: bool = True) -> None:
        self._payload = function if isinstance(function, bytes) else packed(function, None)
        self._preload = preload
        self._family = Family()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Server:
        self._scratch = tempfile.TemporaryDirectory(prefix="stepwatch-")
        self._mail = Mailbox(self._scratch.name)
        self._mail.function.write_bytes(self._payload)
        self._keeper = Keeper(self._family, self._scratch.name)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        try:
            if kind is None:
                self._let_it_end()
            elif issubclass(kind, KeyboardInterrupt):
                self._interrupt()
        finally:
            self._kill()
            self._keeper.dismiss()
            self._scratch.cleanup()

    @property
    def why_alone(self) -> str | None:
        return self._mail.why_alone.read_text() if self._mail.why_alone.exists() else None

    def run(self, job: Job) -> list[Outcome]:
        mail = self._mail
        for file in (mail.started, mail.outcomes, mail.ended):
            file.unlink(missing_ok=True)
        try:
            mail.job.write_bytes(cloudpickle.dumps(job))
        except Exception as error:
            return [Outcome(error=f"its config cannot be sent to another process: {error}")]
        process = self._process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), b"\n")
        began = None
        while self._is_busy():
            if began is None and mail.started.exists():
                began = time.monotonic()
            if began and job.timeout_s and time.monotonic() - began > job.timeout_s:
                self._time_out(process)
                if mail.outcomes.exists():
                    say("stepwatch: a trial returned, but its threads or clean-up ran past timeout_s, and were ended.")
                    return unpacked(mail.outcomes.read_bytes())
                return [Outcome(error=f"timed out after {job.timeout_s:g} s", wall_s=job.timeout_s)]
            time.sleep(POLL_S)
        code = int(mail.ended.read_text()) if mail.ended.exists() else process.returncode
        if process.poll() is not None:
            self._kill()
        if mail.outcomes.exists():
            return unpacked(mail.outcomes.read_bytes())
        return [Outcome(error=f"crashed: {_ending(code)}", wall_s=began and time.monotonic() - began)]

    def _start(self) -> subprocess.Popen[bytes]:
        # The function may come from any module that the caller can import.
        start = (
            f"import sys; sys.path[:] = {sys.path!r}; sys.argv[:] = {sys.argv!r}; "
            f"from stepwatch._experiments.trials.server import serve; serve({self._mail.folder!r}, {self._preload})"
        )
        environment = {**os.environ, **self._family.environment()}
        return subprocess.Popen([sys.executable, "-c", start], stdin=subprocess.PIPE, env=environment)

    def _is_busy(self) -> bool:
        return self._process is not None and self._process.poll() is None and not self._mail.ended.exists()

    def _time_out(self, process: subprocess.Popen[bytes]) -> None:
        """After a forked job, the server and its set-up are kept."""
        kill_tree(int(self._mail.started.read_text()))
        while self._is_busy():
            time.sleep(POLL_S)
        if process.poll() is not None:
            self._kill()

    def _interrupt(self) -> None:
        """Give a running job its own Ctrl-C, and a moment in which to close its files."""
        if self._is_busy() and self._mail.started.exists() and os.name == "posix":
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(self._mail.started.read_text()), signal.SIGINT)
        self._let_it_end(INTERRUPT_WAIT_S)

    def _let_it_end(self, wait_s: float | None = None) -> None:
        """With no more orders, the server exits, and cleans up after its set-up."""
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=wait_s)

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            self._family.end(process.pid if process.poll() is None else None)
            process.wait()
            assert process.stdin is not None
            process.stdin.close()


def unpacked(outcomes: bytes) -> list[Outcome]:
    try:
        return pickle.loads(outcomes)
    except Exception as error:
        return [Outcome(error=f"its result cannot be read back: {type(error).__name__}: {error}")]


def _ending(code: int) -> str:
    if code >= 0:
        return f"the process ended with exit code {code}"
    names = {each.value: each.name for each in signal.Signals}
    name = names.get(-code, f"signal {-code}")
    hint = ", which is what running out of memory looks like" if name == "SIGKILL" else ""
    return f"the process was ended by {name}{hint}"
