"""Starts and ends recording in a process, and follows it across forks."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import FrameType
from typing import Any

from stepwatch._record import brief, open_files
from stepwatch._record.dormant import Dormant
from stepwatch._record.hooks import Hooks
from stepwatch._record.imports import after_import
from stepwatch._record.limit import StepLimit
from stepwatch._record.listener import Session
from stepwatch._record.options import Options, from_environment
from stepwatch._record.patches import hide_frame, unseen
from stepwatch._record.recorder import Recorder
from stepwatch._record.session import Recording
from stepwatch._record.writer import warn

_session = Session()
_hooks: Hooks | None = None
_inherited: Options | None = None  # under `stepwatch run`, child processes are recorded too
on_each_start: list[Callable[[Recorder], None]] = []  # for a plugin, which starts before any recording


def active() -> Recording | None:
    return _session if isinstance(_session, Recording) and not _session.recorder.stopped else None


def start_from_environment() -> None:
    """Called by every Python that starts below `stepwatch run`, perhaps twice."""
    global _inherited
    if _inherited is not None or not os.environ.get("STEPWATCH_RUN"):
        return
    if plugin := os.environ.get("STEPWATCH_PLUGIN"):
        _start_plugin(plugin)
    with _sparing_the_job():
        _inherited = from_environment()
        atexit.register(stop, "exit")
        for name in ("_exit", "execv", "execve"):
            setattr(os, name, _saving_first(getattr(os, name)))
        if any(word.startswith("from multiprocessing") or "compile_worker" in word for word in sys.orig_argv):
            _switch(Dormant(_inherited, start))
            after_import("torch", _use_torch)
        else:
            start(_inherited, None)


def start(options: Options, frame: FrameType | None) -> Session:
    with _sparing_the_job():
        recording = Recording(options)
        if options.cut and (options.steps or options.seconds) and options.role == "main":
            recording.steps.listeners.append(StepLimit(recording, options.cut))
        for action in on_each_start:
            action(recording.recorder)
        _switch(recording)
        recording.recorder.start(frame)
        after_import("torch", _use_torch)
    return _session


def stop(reason: str, wait_s: float = 10.0) -> None:
    with _sparing_the_job():
        if isinstance(_session, Recording):
            failed = getattr(sys, "last_value", None) if reason == "exit" and _inherited else None
            _session.recorder.finish(type(failed).__name__ if failed else reason, 1.0 if failed else wait_s)
    _drop()


@contextlib.contextmanager
def _sparing_the_job() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warned = isinstance(_session, Recording) and not active()
        _drop()
        if not warned:
            warn(f"cannot record this process ({type(error).__name__}: {error}). The job goes on without it.")


def _drop() -> None:
    global _session, _hooks
    session, hooks, _session, _hooks = _session, _hooks, Session(), None
    with contextlib.suppress(Exception):
        if isinstance(session, Recording):
            session.recorder.abandon()
    with contextlib.suppress(Exception):
        if hooks is not None:
            hooks.session = _session
            hooks.remove()
        brief.end()


def _start_plugin(name: str) -> None:
    """`tune` guards the user's files this way. Without its guard, the script must not run."""
    try:
        import_module(name).start()
    except Exception as error:
        warn(f"cannot guard this run ({type(error).__name__}: {error}).")
        os._exit(2)


def _switch(session: Session) -> None:
    global _session
    _session = session
    if _hooks is not None:
        if isinstance(session, Recording):
            session.use_torch(sys.modules["torch"], _hooks)
        _hooks.session = session


def _use_torch(torch: Any) -> None:
    def hook() -> None:
        global _hooks
        _hooks = Hooks(torch)
        _switch(_session)

    with _sparing_the_job():
        if _hooks is None and isinstance(_session, Recording):
            _session.recorder.aside(hook)
        elif _hooks is None and isinstance(_session, Dormant):
            hook()


def _saving_first(leave: Any) -> Any:
    @unseen
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # A search along PATH tries many programs that do not exist, and the script goes on after each.
        if not args or not isinstance(args[0], (str, bytes, os.PathLike)) or os.access(args[0], os.X_OK):
            stop("exit", 1.0)
        try:
            return leave(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    wrapper.__name__ = wrapper.__qualname__ = leave.__name__
    wrapper.__module__ = "os"
    return wrapper


def _in_forked_child() -> None:
    with _sparing_the_job():
        if isinstance(_session, Recording):
            _session.recorder.abandon()
        if _inherited and _inherited.cut:
            open_files.note_inherited()
        _switch(Dormant(_inherited, start) if _inherited else Session())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
