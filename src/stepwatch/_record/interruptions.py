"""Tells the recorder's own code from the script's, where one has interrupted the other."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from stepwatch._record.stacks import PACKAGE


def from_a_signal_handler(error: Exception) -> bool:
    """The script's handler can run, and raise, in the middle of our code. That exception is the script's."""
    signal = sys.modules["_signal"]
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(code is known for code, _ in path_of(error) for known in codes)


def path_of(error: Exception) -> list[tuple[CodeType, int]]:
    found, entry = [], error.__traceback__
    while entry is not None:
        found.append((entry.tb_frame.f_code, entry.tb_lineno))
        entry = entry.tb_next
    return found


def inside_stepwatch(frame: FrameType | None) -> bool:
    """Whether one of the recorder's own functions was interrupted. Its thin wrappers around torch do not count."""
    while frame is not None:
        name = frame.f_code.co_filename
        if name.startswith(PACKAGE + "_record") and not name.endswith("hooks.py"):
            return True
        frame = frame.f_back
    return False
