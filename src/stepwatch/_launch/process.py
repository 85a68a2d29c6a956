"""Runs the user's command as if nothing stood in between, and ends as it did."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable

from stepwatch._errors import InputError
from stepwatch._launch import linux, signals
from stepwatch._launch.cut import POLL_S, Cut

LONGEST_WAIT_S = 1.0  # the job's end wakes the launcher at once


def run(
    argv: list[str],
    environment: dict[str, str] | None,
    meanwhile: Callable[[], object] = lambda: None,
    cut: Cut | None = None,
) -> int:
    """The command's exit code, or minus the signal that ended it. If the cut has ended it, 0."""
    with contextlib.closing(signals.new_relay()) as relay:
        job = _start(argv, environment, relay.restore_in_job)
        relay.job_started(argv)
        helper = threading.Thread(target=meanwhile, daemon=True)
        with contextlib.suppress(RuntimeError):  # at the limit on threads, the job matters more
            helper.start()
        code = job.poll()
        while code is None:
            relay.pass_on(job, POLL_S if cut else LONGEST_WAIT_S)
            code = job.poll()
            if cut is not None and cut.reached:
                cut.end_job(job.pid)
                job.wait()
                code = code or 0
    if helper.is_alive():
        helper.join()
    return code


def _start(
    argv: list[str], environment: dict[str, str] | None, restore_signals: Callable[[], None] | None
) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        assert restore_signals is not None
        linux.die_with_parent()
        restore_signals()

    try:
        return subprocess.Popen(argv, env=environment, close_fds=False, preexec_fn=prepare if restore_signals else None)
    except OSError as error:
        raise InputError(f"cannot run {argv[0]}: {error.strerror}.") from None


def exit_like(code: int) -> int:
    """Die of the signal that the job died of, if it did. Otherwise, give the code to exit with."""
    if code >= 0:
        return code
    import resource

    # Our core would take the place of the job's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.forbid_core_dump()
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(-code, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
    os.kill(os.getpid(), -code)
    return 128 - code
