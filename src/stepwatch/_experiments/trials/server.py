"""The process that loads a function, runs its set-up, and then runs jobs for `isolated.Server`.

A job's process ends by returning from `serve`, so Python itself joins its threads, runs its `atexit` functions and
closes its files.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import random
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from stepwatch._experiments.isolated import Job, Mailbox, Outcome
from stepwatch._experiments.trials import script_objects
from stepwatch._experiments.trials.inheritance import Inheritance
from stepwatch._experiments.trials.settings import Settings
from stepwatch._record import open_files
from stepwatch._record.imports import after_import


@dataclass
class Loaded:
    function: Callable[..., Any]
    shared: tuple[Any, ...]  # what the set-up returned, if there is one
    settings: Settings


def serve(folder: str, preload: bool) -> None:
    mail = Mailbox(folder)
    orders = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C ends
    # Registered first, so it runs last. A forked job flushes the set-up's files, but does not close them.
    atexit.register(open_files.flush_all)
    inheritance = Inheritance()
    try:
        loaded = _load(mail, preload, inheritance)
    except Exception:
        _publish(mail.outcomes, cloudpickle.dumps([Outcome(error="the set-up failed: " + _error_text())]))
        return
    forks = preload and sys.platform == "linux" and not _has_started_cuda()
    if forks and (obstacle := inheritance.obstacle()):
        _publish(mail.why_alone, obstacle.encode(errors="replace"))
        forks = False
    while os.read(orders, 1):
        if not forks:
            return _run_job(mail, loaded)
        child = inheritance.fork()
        if not child:
            os.setpgid(0, 0)
            return _run_job(mail, loaded)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)  # loader workers that a crash has left behind
        _publish(mail.ended, str(code).encode())


def _load(mail: Mailbox, preload: bool, inheritance: Inheritance) -> Loaded:
    settings, payload = pickle.loads(mail.function.read_bytes())
    if settings.start_method:
        import multiprocessing

        multiprocessing.set_start_method(settings.start_method, force=True)
    if settings.torch:
        import torch

        torch.set_num_threads(1)  # OpenMP hangs in a forked child once its threads have been started
        if preload:
            import torch._dynamo  # every optimizer imports it, which takes seconds
        settings.torch.apply(torch)
    script_objects.send_by_value()
    with inheritance.being_built():
        function, setup = pickle.loads(payload)
        script_objects.name_in_main()
        _seed(0)
        return Loaded(function, (setup(),) if setup else (), settings)


def _has_started_cuda() -> bool:
    """Even `torch.cuda.is_available()` starts the driver, and only a forked child can tell that it has."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.cuda.is_initialized():
        return True
    child = os.fork()
    if not child:
        os._exit(int(torch.cuda._is_in_bad_fork()))
    return os.waitpid(child, 0)[1] != 0


def _run_job(mail: Mailbox, loaded: Loaded) -> None:
    if loaded.settings.torch:
        sys.modules["torch"].set_num_threads(loaded.settings.torch.threads)
    signal.signal(signal.SIGINT, _interrupt_once)
    _publish(mail.started, str(os.getpid()).encode())
    try:
        job: Job = pickle.loads(mail.job.read_bytes())
        outcomes = [_call(loaded, config, job.seed) for config in job.configs]
    except KeyboardInterrupt:
        return
    except Exception:
        outcomes = [Outcome(error="its config cannot be read in another process: " + _error_text())]
    _publish(mail.outcomes, _packed(outcomes))


def _interrupt_once(*_: Any) -> None:
    """One Ctrl-C can come from both the terminal and the caller, and the second would break off the clean-up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _seed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _call(loaded: Loaded, config: Any, seed: int) -> Outcome:
    from stepwatch._experiments.clock import settle

    random.seed(seed)
    # At once, or when the trial imports them.
    after_import("torch", lambda torch: torch.manual_seed(seed))
    after_import("numpy", lambda numpy: numpy.random.seed(seed))
    began = time.perf_counter()
    try:
        value = loaded.function(config, *loaded.shared)
        settle()
        return Outcome(value, None, time.perf_counter() - began)
    except (Exception, SystemExit):
        return Outcome(None, _error_text(), time.perf_counter() - began)


def _error_text() -> str:
    """The exception on the first line, and its traceback below."""
    kind, error, trace = sys.exc_info()
    return f"{kind.__name__ if kind else ''}: {error}\n" + "".join(traceback.format_tb(trace)[1:]).rstrip()


def _packed(outcomes: list[Outcome]) -> bytes:
    try:
        return cloudpickle.dumps(outcomes)
    except Exception as error:
        return cloudpickle.dumps([Outcome(None, f"its result cannot be sent back: {error}", outcomes[-1].wall_s)])


def _publish(path: Path, data: bytes) -> None:
    path.with_suffix(".part").write_bytes(data)
    path.with_suffix(".part").replace(path)
