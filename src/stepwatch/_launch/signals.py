"""Passes signals on to the job, so that each reaches it once.

The job shares our process group, so that the terminal treats it as it would without us. A signal for the group, such
as Ctrl-C, therefore reaches it directly, and only a signal for us alone must be passed on. The system does not say
which kind a signal was. A third process in the group, the witness, tells them apart.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable

# `timeout` signals its child and then the group, and Slurm signals one process after another. What arrives within
# this time counts as one sending.
SAME_SENDING_S = 0.1
MOST_WAITS = 20  # or an endless stream of signals would never be passed on
WITNESS_PATIENCE_S = 2
POLL_S = 0.02

# Answers each byte with the signals that it has had, and a zero. One that we never asked about did not reach us,
# so it is soon forgotten. It starts with every signal blocked.
WITNESS = """
import os, select, signal, time
had = {}
while True:
    asked = select.select([0], [], [], 0.5)[0]
    for number in signal.sigpending():
        had[signal.sigwait([number])] = time.monotonic()
    if asked:
        if not os.read(0, 1):
            break
        os.write(1, bytes([number for number in had if time.monotonic() - had[number] < 1] + [0]))
        had.clear()
"""


class Witness:
    def __init__(self, job_argv: list[str]) -> None:
        # With the job's words in its command line, `pkill -f train.py` finds both, and `pkill stepwatch` neither.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", WITNESS, *job_argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def signals_had(self) -> set[int]:
        """Since it was last asked."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None and answers is not None
        with contextlib.suppress(OSError):
            questions.write(b"?")
            if select.select([answers], [], [], WITNESS_PATIENCE_S)[0]:
                return set(answers.read(1024)) - {0}
        return set()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class Relay:
    """Signals are blocked and fetched, not handled: a real crash of ours still ends us, and an ignored one stays so."""

    def __init__(self) -> None:
        self._signals = set(map(int, signal.valid_signals())) - {signal.SIGKILL, signal.SIGSTOP}
        self._stops = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
        self._blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        # If this is ignored, the kernel discards the job's exit code.
        self._on_child_before = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._witness: Witness | None = None
        self._asked_to_stop: int | None = None

    def restore_in_job(self) -> None:
        signal.signal(signal.SIGCHLD, self._on_child_before)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked_before)

    def job_started(self, argv: list[str]) -> None:
        with contextlib.suppress(OSError):  # without a witness, a signal for the group arrives twice
            self._witness = Witness(argv)

    def pass_on(self, job: subprocess.Popen[bytes], wait_s: float) -> None:
        """Returns after a signal, a change in the job's state, or `wait_s`."""
        first = _next_signal(self._signals, wait_s)
        if first is not None:
            received, for_group = self._gather(first)
            for number in self._missed_by(job, received, for_group):
                job.send_signal(number)
        self._stop_if_it_has(job)

    def close(self) -> None:
        """With the job gone, most signals could only replace its exit code. Those that mean "stop" work again."""
        if self._witness is not None:
            self._witness.close()
        _waiting_signals(self._signals)
        wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, *self._stops}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, wanted - self._blocked_before)

    def _gather(self, first: int) -> tuple[list[int], set[int]]:
        """Our signals and the witness's, until a pause, so that the last one too has had time to reach both."""
        received = [first]
        for_group: set[int] = set()
        for _ in range(MOST_WAITS):
            time.sleep(SAME_SENDING_S)
            if self._witness is not None:
                for_group |= self._witness.signals_had()
            more = _waiting_signals(self._signals)
            if not more:
                break
            received += more
        return received, for_group

    def _missed_by(self, job: subprocess.Popen[bytes], received: list[int], for_group: set[int]) -> list[int]:
        for number in received:
            if number in self._stops:
                self._asked_to_stop = number
            elif number == signal.SIGCONT:
                self._asked_to_stop = None
        missed = [number for number in received if number not in for_group]
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(job.pid) != os.getpgrp():
                missed += for_group.intersection(received)
        return missed

    def _stop_if_it_has(self, job: subprocess.Popen[bytes]) -> None:
        """After Ctrl-Z, the shell waits for us to stop. A job may handle that signal and go on, and then so do we."""
        if self._asked_to_stop is None or not _is_stopped(job.pid):
            return
        number, self._asked_to_stop = self._asked_to_stop, None
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])


class ConsoleRelay:
    """On Windows the console tells every process of Ctrl-C, so it is enough to outlive it."""

    restore_in_job = None

    def __init__(self) -> None:
        numbers = [getattr(signal, name) for name in ("SIGINT", "SIGBREAK") if hasattr(signal, name)]
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}

    def job_started(self, argv: list[str]) -> None:
        pass

    def pass_on(self, job: subprocess.Popen[bytes], wait_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(wait_s)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


def new_relay() -> Relay | ConsoleRelay:
    return Relay() if hasattr(os, "killpg") else ConsoleRelay()


def _next_signal(numbers: Iterable[int], wait_s: float) -> int | None:
    """The kernel's SIGCHLD ends the wait, but is about our own children, and is not returned."""
    if not hasattr(signal, "sigtimedwait"):  # macOS
        time.sleep(min(wait_s, POLL_S))
        waiting = signal.sigpending().intersection(numbers) - {signal.SIGCHLD}
        return signal.sigwait(waiting) if waiting else None
    found = signal.sigtimedwait(numbers, wait_s)
    # After a stop that outlasts the wait, some versions of Python return an unfilled record.
    if found is None or found.si_signo not in numbers:
        return None
    from_kernel = found.si_code > 0
    return None if found.si_signo == signal.SIGCHLD and from_kernel else found.si_signo


def _waiting_signals(numbers: set[int]) -> list[int]:
    found = []
    while signal.sigpending() & numbers:
        number = _next_signal(numbers, 0)
        if number is not None:
            found.append(number)
        elif signal.sigpending() & numbers == {signal.SIGCHLD}:
            break
    return found


def _is_stopped(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
