"""Flushes what the script has written, where Python's own exit will not get to."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import os
from typing import Any

BUFFERED = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})


_inherited: set[tuple[int, int]] = set()


def flush_all() -> None:
    for file in _buffered_files():
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file.flush()


def flush_own() -> None:
    """Not the files from before a fork, whose buffers hold what the parent will write too."""
    for file in _buffered_files():
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if _identity(file.fileno()) not in _inherited:
                file.flush()


def note_inherited() -> None:
    """In a forked child. multiprocessing empties the standard streams before it forks, so those count as its own."""
    with contextlib.suppress(OSError):
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2}:
            with contextlib.suppress(OSError):
                _inherited.add(_identity(descriptor))


def _identity(descriptor: int) -> tuple[int, int]:
    return descriptor, os.fstat(descriptor).st_ino


def _buffered_files() -> list[Any]:
    # The list of all objects is made, searched and dropped within one call into C. If another thread ran meanwhile,
    # a tuple that it is still building would have a second owner, and CPython would raise SystemError there.
    everything = itertools.chain.from_iterable(map(gc.get_objects, [None]))
    objects, same_objects = itertools.tee(everything)
    return list(itertools.compress(objects, map(BUFFERED.__contains__, map(type, same_objects))))
