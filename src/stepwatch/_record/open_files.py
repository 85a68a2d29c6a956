"""Flushes what the script has written, where Python's own exit will not get to."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

BUFFERED = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})

_inherited: set[tuple[int, int]] = set()  # the descriptor and inode of each file that was open at the fork


def flush_all() -> None:
    for file in _instances_of(BUFFERED):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file.flush()
    _flush_native_streams()


def save_own() -> None:
    """Before a kill. Not the files from before a fork, whose buffers hold what the parent will write too."""
    _save_each(BUFFERED, lambda file: file.fileno(), lambda file: file.flush())
    # An archive that was opened for appending is unreadable until it is closed, its older entries too. One that is
    # being written anew is left open: it may be a checkpoint that another thread has yet to finish.
    _save_each(_loaded("zipfile", "ZipFile"), lambda file: file.fp.fileno(), _close_zip_if_appended)
    _save_each(_loaded("gzip", "GzipFile"), lambda file: file.fileno(), _close_gzip_if_appended)
    _save_each(_loaded("h5py", "File"), lambda file: file.id.get_vfd_handle(), lambda file: file.flush())


def _save_each(kinds: frozenset[type], descriptor_of: Callable[[Any], int], save: Callable[[Any], None]) -> None:
    for file in _instances_of(kinds) if kinds else []:
        with contextlib.suppress(Exception):  # closed already, or not on a disk
            if _identity(descriptor_of(file)) not in _inherited:
                save(file)


def _close_zip_if_appended(file: Any) -> None:
    if file.mode == "a":
        file.close()


def _close_gzip_if_appended(file: Any) -> None:
    if "a" in file.fileobj.mode:
        file.close()


def _loaded(module: str, name: str) -> frozenset[type]:
    kind = getattr(sys.modules.get(module), name, None)
    return frozenset([kind] if kind else [])


def _flush_native_streams() -> None:
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def note_inherited() -> None:
    """In a forked child. multiprocessing empties the standard streams before it forks, so those count as its own."""
    with contextlib.suppress(OSError):
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2}:
            with contextlib.suppress(OSError):
                _inherited.add(_identity(descriptor))


def _identity(descriptor: int) -> tuple[int, int]:
    return descriptor, os.fstat(descriptor).st_ino


def _instances_of(kinds: frozenset[type]) -> list[Any]:
    # The list of all objects is made, searched and dropped within one call into C. If another thread ran meanwhile,
    # a tuple that it is still building would have a second owner, and CPython would raise SystemError there.
    everything = itertools.chain.from_iterable(map(gc.get_objects, [None]))
    objects, same_objects = itertools.tee(everything)
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, same_objects))))
