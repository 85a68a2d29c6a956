"""Interrupts the script, and tells its code from the recorder's where one has interrupted the other."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from stepwatch._record.patches import UNSEEN
from stepwatch._record.stacks import PACKAGE


class MainThreadCall:
    """Runs a function in the main thread between two bytecodes, as a signal handler would, but without a signal.

    The C function that is queued is PyObject_IsTrue, so an exception such as KeyboardInterrupt reaches the script.
    A ctypes callback would swallow it.
    """

    def __init__(self, action: Callable[[FrameType], None]) -> None:
        self._action = action
        self._queued = False
        prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
        self._add = prototype(("Py_AddPendingCall", ctypes.pythonapi))
        self._function = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the queue holds no reference

    def request(self) -> None:
        if not self._queued:
            self._queued = self._add(self._function, self) == 0

    def __bool__(self) -> bool:
        try:
            frame = sys._getframe().f_back
            if frame is not None:
                self._action(frame)
        finally:
            # Last of all: under tracing, Python 3.11 spins for ever on a call that is queued while this one runs.
            self._queued = False
        return False


def from_a_signal_handler(error: Exception) -> bool:
    """The script's handler can run, and raise, in the middle of our code. That exception is the script's."""
    signal = sys.modules["_signal"]
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = [getattr(each, "__code__", None) for function in functions for each in (function, type(function).__call__)]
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
        if name.startswith(PACKAGE + "_record") and not name.endswith(UNSEEN):
            return True
        frame = frame.f_back
    return False
