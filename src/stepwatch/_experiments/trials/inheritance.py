"""What a forked trial inherits from the set-up, and must leave for the next trial as it found it.

A trial exits as any Python program does. Left alone, that would also run the set-up's clean-up, and delete a temporary
folder that later trials need. So that clean-up stays with the server, which runs it once, at the end.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import multiprocessing.util  # now, so that its exit function runs after ours
import os
import stat
import sys
import threading
import time
import traceback
import weakref
import zipfile
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from stepwatch import _format as fmt
from stepwatch._experiments.trials.user_code import is_library_file
from stepwatch._record import open_files

HELPERS_WAIT_S = 3


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    position: int
    reads: bool
    writes: bool
    is_log: bool  # each trial should write after the last one, and not over it


class Inheritance:
    def __init__(self) -> None:
        self._exit_functions: list[Callable[..., Any]] = []
        self._finalisable: list[Any] = []
        self._files: list[OpenFile] = []
        self._helpers: list[threading.Thread | BaseProcess] = []  # those that Python's exit would wait for

    @contextlib.contextmanager
    def being_built(self) -> Iterator[None]:
        """Around the set-up."""
        # Frozen, torch's many objects are left out of the searches below, and of each trial's last collection.
        gc.freeze()
        frozen = gc.get_freeze_count()
        earlier = {file.descriptor for file in _open_files()}
        atexit.register(self._end_helpers)
        with self._noting_exit_functions(), self._noting_threads():
            yield
        self._helpers += [child for child in multiprocessing.active_children() if not child.daemon]
        if gc.get_freeze_count() > frozen:  # the set-up froze its objects too, which hides them from the search
            gc.unfreeze()
        _flush_everything()
        self._finalisable = [thing for thing in gc.get_objects() if hasattr(type(thing), "__del__")]
        self._files = [file for file in _open_files() if file.descriptor not in earlier]

    @contextlib.contextmanager
    def _noting_exit_functions(self) -> Iterator[None]:
        register = atexit.register

        def note_and_register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not _serves_whole_library(function):
                self._exit_functions.append(function)
            return register(function, *args, **kwargs)

        atexit.register = note_and_register
        try:
            yield
        finally:
            atexit.register = register

    @contextlib.contextmanager
    def _noting_threads(self) -> Iterator[None]:
        start = threading.Thread.start

        def start_as_daemon(thread: threading.Thread) -> None:
            if not thread.daemon and thread.ident is None:
                thread.daemon = True
                self._helpers.append(thread)
            start(thread)

        threading.Thread.start = start_as_daemon  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            threading.Thread.start = start  # type: ignore[method-assign]

    def _end_helpers(self) -> None:
        """A prefetcher or a server of the set-up's never ends by itself, and would hold the sweep up for ever."""
        deadline = time.monotonic() + HELPERS_WAIT_S
        for helper in self._helpers:
            helper.join(max(deadline - time.monotonic(), 0))
            if isinstance(helper, BaseProcess):
                helper.kill()

    def obstacle(self) -> str | None:
        """What the set-up has left that would lose or corrupt data in a fork."""
        for thread in threading.enumerate():
            # tqdm keeps one that only redraws its bars.
            if thread is not threading.main_thread() and not type(thread).__module__.startswith("tqdm"):
                return f"a running thread ({thread.name})"
        streams = [thing for thing in self._finalisable if issubclass(type(thing), io.IOBase)]
        for stream in streams:
            if type(stream).__module__ != "_io" and _writes_to_a_file(stream):
                return f"a {type(stream).__name__} open for writing"
        if any(type(thing) is zipfile.ZipFile and thing.fp and thing.mode != "r" for thing in self._finalisable):
            return "a ZipFile open for writing"
        plain = {stream.fileno() for stream in streams if type(stream) is io.FileIO and not stream.closed}
        for file in self._files:
            # A library such as HDF5 or sqlite keeps part of its file in memory. A mapped file is shared whole.
            if file.writes and file.descriptor not in plain and not _is_mapped(file.path):
                return f"{file.path} open for writing"
        return None

    def fork(self) -> int:
        # Trials run one at a time, so putting each position back is as good as a position for each.
        for file in self._files:
            if file.reads and not file.is_log:
                with contextlib.suppress(OSError):
                    os.lseek(file.descriptor, file.position, os.SEEK_SET)
        child = os.fork()
        if not child:
            self._disown()
        return child

    def _disown(self) -> None:
        self._helpers.clear()
        for function in self._exit_functions:
            atexit.unregister(function)
        for finaliser in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finaliser.detach()
        # With a reference that is never given back, their `__del__` never runs here.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._finalisable))
        # Or the exit would end the set-up's processes.
        multiprocessing.process._children.clear()  # type: ignore[attr-defined]


def _flush_everything() -> None:
    """Or each trial would write what is buffered again."""
    handlers = [thing for thing in gc.get_objects() if issubclass(type(thing), logging.Handler)]
    for buffer in filter(None, (*handlers, sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            buffer.flush()
    open_files.flush_all()


def _serves_whole_library(function: Callable[..., Any]) -> bool:
    """Such as `logging.shutdown`, which a library registers once, and which a trial's own objects need too."""
    caller = sys._getframe(2)
    importing = any(
        frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in traceback.walk_stack(caller)
    )
    is_weakrefs = getattr(function, "__module__", None) == "weakref"  # it registers on first use
    return is_weakrefs or (importing and is_library_file(caller.f_code.co_filename))


def _open_files() -> Iterator[OpenFile]:
    if sys.platform != "linux":  # trials are only forked there
        return
    import fcntl

    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if not stat.S_ISREG(status.st_mode) or path.endswith(fmt.SUFFIX):
                continue
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            reads = access & os.O_ACCMODE != os.O_WRONLY
            writes = access & os.O_ACCMODE != os.O_RDONLY
            is_log = writes and position >= status.st_size and not access & os.O_APPEND
            yield OpenFile(descriptor, path, position, reads, writes, is_log)


def _writes_to_a_file(stream: Any) -> bool:
    try:
        return stream.writable() and stream.fileno() > 2 and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError, AttributeError):
        return False


def _is_mapped(path: str) -> bool:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return any(line.rstrip("\n").endswith(path) for line in maps)
