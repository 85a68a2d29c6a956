"""Settings of a process that only Linux has. Elsewhere, each does nothing."""

from __future__ import annotations

import ctypes
import signal
import sys

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4


def die_with_parent() -> None:
    """SIGKILL cannot be passed on, so the kernel is asked to send it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def forbid_core_dump() -> None:
    """A limit of zero bytes is not enough where cores are piped to a program, such as systemd-coredump."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
