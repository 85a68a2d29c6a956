"""Wraps functions so that tracebacks, warnings and torch.compile see them as they were."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from stepwatch._record import compiler

Function = TypeVar("Function", bound=Callable[..., Any])
# `warnings` and `logging` look past a frame whose file name has these words, when they ask who called.
UNSEEN = " (unseen, like importlib._bootstrap)"


def unseen(wrapper: Function) -> Function:
    code = wrapper.__code__
    wrapper.__code__ = code.replace(co_filename=code.co_filename + UNSEEN)
    return wrapper


def hide_frame(error: BaseException) -> None:
    """Take a wrapper's frame out of a traceback, just before a bare `raise`."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
    if sys.version_info < (3, 11):  # where `raise` takes the traceback from the thread, not from the exception
        parts = [ctypes.py_object(part) for part in (type(error), error, error.__traceback__)]
        for part in parts:
            ctypes.pythonapi.Py_IncRef(part)
        ctypes.pythonapi.PyErr_SetExcInfo(*parts)


class Patches:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._made: dict[tuple[Any, str], tuple[Any, Any]] = {}

    def put(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a function by `make(function)`, once, if this torch has it."""
        original = vars(owner).get(name)
        if original is None or (owner, name) in self._made:
            return
        function = original.__func__ if isinstance(original, staticmethod) else original
        wrapper: Any = unseen(functools.wraps(function)(make(function)))
        compiler.skip(self._torch, wrapper.__code__, with_callees=False)
        installed = staticmethod(wrapper) if isinstance(original, staticmethod) else wrapper
        self._made[owner, name] = (original, installed)
        setattr(owner, name, installed)

    def around(
        self,
        owner: Any,
        name: str,
        before: Callable[[Any], object] | None = None,
        after: Callable[[Any, Any, Any, Any], object] | None = None,
        failed: Callable[[Any], object] | None = None,
    ) -> None:
        """For rarely called functions: `before(args)`, then `after(frame, args, kwargs, result)` or `failed(args)`."""
        compiling = self._torch.compiler.is_dynamo_compiling

        def make(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if compiling():
                    return original(*args, **kwargs)
                if before:
                    before(args)
                try:
                    result = original(*args, **kwargs)
                except BaseException as error:
                    if failed:
                        failed(args)
                    hide_frame(error)
                    raise
                if after:
                    after(sys._getframe().f_back, args, kwargs, result)
                return result

            return wrapper

        self.put(owner, name, make)

    def switch(self, owner: Any, name: str, on: bool) -> None:
        """Someone may have wrapped our wrapper since. It then stays."""
        original, installed = self._made.get((owner, name), (None, None))
        if vars(owner).get(name, False) is (original if on else installed):
            setattr(owner, name, installed if on else original)

    def remove(self) -> None:
        for owner, name in self._made:
            self.switch(owner, name, False)
        self._made.clear()
