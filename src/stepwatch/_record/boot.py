"""Starts and ends recording in a process, and follows it across forks."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

from stepwatch import _format as fmt
from stepwatch._record import limit
from stepwatch._record.hooks import Hooks, hide_frame
from stepwatch._record.imports import after_import
from stepwatch._record.listener import Session
from stepwatch._record.recorder import Options
from stepwatch._record.session import Recording
from stepwatch._record.writer import warn

MAX_WORKER_FILES = 3

_session: Session = Session()
_hooks: Hooks | None = None
_options: Options | None = None
_started_from_environment = False
_process_hooked = False


def active() -> Recording | None:
    return _session if isinstance(_session, Recording) and not _session.recorder.stopped else None


def start_from_environment() -> None:
    """Called by every Python that starts below `stepwatch run`, perhaps twice."""
    global _started_from_environment
    if _started_from_environment or not os.environ.get("STEPWATCH_RUN"):
        return
    _started_from_environment = True
    steps = os.environ.get("STEPWATCH_STEPS")
    options = Options(
        folder=os.environ["STEPWATCH_RUN"],
        script=os.environ.get("STEPWATCH_SCRIPT"),
        steps=int(steps) if steps else None,
        seconds=float(os.environ.get("STEPWATCH_SECONDS") or 0) or None,
        ops="STEPWATCH_OPS" in os.environ,
    )
    if plugin := os.environ.get("STEPWATCH_PLUGIN"):
        _start_plugin(plugin)
    helper = any(word.startswith("from multiprocessing") or "compile_worker" in word for word in sys.orig_argv)
    start(options, None, dormant=helper)
    atexit.register(stop, "exit")


def _start_plugin(name: str) -> None:
    """`tune` guards the user's files this way. Without its guard, the script must not run."""
    try:
        import_module(name).start()
    except Exception as error:
        warn(f"cannot guard this run ({type(error).__name__}: {error}).")
        os._exit(2)


def start(options: Options, frame: FrameType | None, dormant: bool = False) -> None:
    global _options
    try:
        _options = options
        _hook_process()
        _switch(Dormant() if dormant else _new_recording(options, frame))
        after_import("torch", _use_torch)
    except Exception as error:
        warn(f"cannot start recording ({type(error).__name__}: {error}). The job goes on without it.")


def stop(reason: str, wait_s: float = 10.0) -> None:
    global _hooks, _options
    recording = _session if isinstance(_session, Recording) else None
    if recording is not None:
        failed = getattr(sys, "last_value", None) if reason == "exit" else None
        recording.recorder.finish(type(failed).__name__ if failed else reason, 1.0 if failed else wait_s)
        recording.recorder.abandon()
    _options = None
    _switch(Session())
    if _hooks is not None:
        _hooks.remove()
        _hooks = None


def _new_recording(options: Options, frame: FrameType | None) -> Recording:
    recording = Recording(options, frame)
    if (options.steps or options.seconds) and options.role == "main":
        recording.on_step.append(limit.StepLimit(recording))
    return recording


def _switch(session: Session) -> None:
    global _session
    _session = session
    if _hooks is not None:
        _hooks.brief.end()
        _hooks.rest()
        if isinstance(session, Recording):
            session.use_torch(sys.modules["torch"], _hooks)
        _hooks.session = session


def _use_torch(torch: Any) -> None:

    def hook() -> None:
        global _hooks
        _hooks = Hooks(torch, Session())
        _switch(_session)

    if _options is None or _hooks is not None:
        return
    if isinstance(_session, Recording):
        _session.recorder.aside(hook)
    else:
        _guarded(hook)


def _guarded(work: Callable[[], Any]) -> None:
    try:
        work()
    except Exception as error:
        warn(f"cannot record this process ({type(error).__name__}: {error}). The job goes on without it.")
        _switch(Session())


def _hook_process() -> None:
    global _process_hooked
    if _process_hooked:
        return
    _process_hooked = True
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_in_forked_child)
    if _started_from_environment:
        for name in ("_exit", "execv", "execve"):
            setattr(os, name, _saving_first(getattr(os, name)))


def _saving_first(leave: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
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
    if isinstance(_session, Recording):
        _session.recorder.abandon()
        _session.recorder.sampler.release_collector()
    _switch(Dormant() if _options is not None and _started_from_environment else Session())


class Dormant(Session):
    """A child process. It is recorded only once it turns out to train, or to be a loader's first worker."""

    def _wake(self, frame: FrameType | None, role: str = "main") -> Session:
        assert _options is not None
        options = Options(**{**vars(_options), "role": role})
        _guarded(lambda: _switch(_new_recording(options, frame)))
        return _session

    def _in_worker(self) -> bool:
        return sys.modules["torch"].utils.data.get_worker_info() is not None

    def begin_pass(self, loader: Any, frame: FrameType) -> tuple[int, int]:
        return (0, -1) if self._in_worker() else self._wake(frame).begin_pass(loader, frame)

    def begin_backward(self, outputs: Any, frame: FrameType) -> int:
        if not self._in_worker():
            self._wake(frame)
        return -1

    def fetcher_made(self, fetcher: Any) -> Any:
        worker = sys.modules["torch"].utils.data.get_worker_info()
        if worker is None or worker.id != 0 or _options is None or _worker_files(_options.folder) >= MAX_WORKER_FILES:
            return fetcher
        session, fetch = self._wake(None, "worker"), fetcher.fetch

        def timed(indexes: Any) -> Any:
            session.mark(fmt.FETCH, 0, None, 0)
            try:
                return fetch(indexes)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                session.mark(fmt.FETCHED, 0, None, 0)

        fetcher.fetch = timed
        return fetcher


def _worker_files(folder: str) -> int:
    try:
        return sum(name.startswith("worker-") for name in os.listdir(folder))
    except OSError:
        return MAX_WORKER_FILES
