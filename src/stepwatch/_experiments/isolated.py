"""Runs a function in processes of its own.

A fresh server process loads the function and runs the set-up once. It then forks for each job, so that no job sees
another's state. Where it cannot fork safely, it runs one job and ends. It is started anew, and not forked from the
caller, because OpenMP's threads and CUDA do not survive a fork.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from stepwatch._launch.process import kill_descendants

POLL_S = 0.01


@dataclass
class Job:
    configs: list[Any]  # run one after another, in one process
    seed: int
    timeout_s: float | None = None


@dataclass
class Outcome:
    value: Any = None
    error: str | None = None
    wall_s: float | None = None


def packed(function: Callable[..., Any], setup: Callable[[], Any] | None) -> bytes:
    try:
        return pickle.dumps((_torch_settings(), cloudpickle.dumps((function, setup))))
    except Exception as error:
        raise TypeError(
            f"the function, or something that it uses, cannot be sent to another process ({error}). "
            "Build such things inside the function, or in `setup`."
        ) from error


class Server:
    def __init__(self, function: Callable[..., Any] | bytes, preload: bool = True) -> None:
        self._payload = function if isinstance(function, bytes) else packed(function, None)
        self._preload = preload
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Server:
        self._scratch = tempfile.TemporaryDirectory(prefix="stepwatch-")
        self._folder = Path(self._scratch.name)
        (self._folder / "function").write_bytes(self._payload)
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop()
        self._scratch.cleanup()

    def run(self, job: Job) -> list[Outcome]:
        for name in ("started", "outcomes", "ended"):
            (self._folder / name).unlink(missing_ok=True)
        (self._folder / "job").write_bytes(cloudpickle.dumps(job))
        process = self._process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), b"\n")
        began = None
        while process.poll() is None and not (self._folder / "ended").exists():
            began = began or (time.monotonic() if (self._folder / "started").exists() else None)
            if began and job.timeout_s and time.monotonic() - began > job.timeout_s:
                self._time_out(process)
                return [Outcome(error=f"timed out after {job.timeout_s:g} s", wall_s=job.timeout_s)]
            time.sleep(POLL_S)
        code = int((self._folder / "ended").read_text()) if (self._folder / "ended").exists() else process.returncode
        if process.poll() is not None:
            self._stop()
        if (self._folder / "outcomes").exists():
            return pickle.loads((self._folder / "outcomes").read_bytes())
        return [Outcome(error=f"crashed: {_ending(code)}", wall_s=began and time.monotonic() - began)]

    def _start(self) -> subprocess.Popen[bytes]:
        # The function may come from any module that the caller can import.
        start = f"import sys; sys.path[:] = {sys.path!r}; sys.argv[:] = {sys.argv!r}; from {__name__} import serve; "
        start += f"serve({str(self._folder)!r}, {self._preload})"
        return subprocess.Popen([sys.executable, "-c", start], stdin=subprocess.PIPE)

    def _time_out(self, process: subprocess.Popen[bytes]) -> None:
        if (self._folder / "started").read_text() == "forked":  # the server, and its set-up, can be kept
            kill_descendants(process.pid)
            while process.poll() is None and not (self._folder / "ended").exists():
                time.sleep(POLL_S)
        else:
            self._stop()

    def _stop(self) -> None:
        if self._process is not None:
            kill_descendants(self._process.pid)
            self._process.kill()
            self._process.communicate()
            self._process = None


def _ending(code: int) -> str:
    if code >= 0:
        return f"the process ended with exit code {code}"
    hint = ", which is what running out of memory looks like" if -code == signal.SIGKILL else ""
    return f"the process was ended by {signal.Signals(-code).name}{hint}"


def _torch_settings() -> dict[str, Any] | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    found = {
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "benchmark": torch.backends.cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    with contextlib.suppress(RuntimeError):
        found["precision"] = torch.get_float32_matmul_precision()
    return found


def serve(folder_name: str, preload: bool) -> None:
    folder, orders = Path(folder_name), os.fdopen(os.dup(0), "rb", 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller ends this process
    try:
        function, shared, threads = _load(folder, preload)
    except Exception:
        _publish(folder / "outcomes", cloudpickle.dumps([Outcome(error="the set-up failed: " + _error_text())]))
        return
    torch = sys.modules.get("torch")
    can_fork = preload and sys.platform == "linux" and not (torch and (torch.cuda._initialized or _driver_started()))
    while orders.read(1):
        child = os.fork() if can_fork else 0
        if child:
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)  # loader workers that a crash has left behind
            _publish(folder / "ended", str(code).encode())
            continue
        try:
            if can_fork:
                os.setpgid(0, 0)
            if threads and torch:
                torch.set_num_threads(threads)
            _publish(folder / "started", b"forked" if can_fork else b"alone")
            job = pickle.loads((folder / "job").read_bytes())
            _publish(
                folder / "outcomes",
                _packed_outcomes([_call(function, config, shared, job.seed) for config in job.configs]),
            )
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            if not can_fork:
                kill_descendants(os.getpid())
            os._exit(0)


def _driver_started() -> bool:
    """`torch.cuda.is_available()` starts the driver, and a forked child then cannot use it."""
    child = os.fork()
    if not child:
        os._exit(int(sys.modules["torch"].cuda._is_in_bad_fork()))
    return os.waitpid(child, 0)[1] != 0


def _load(folder: Path, preload: bool) -> tuple[Callable[..., Any], tuple[Any, ...], int | None]:
    settings, payload = pickle.loads((folder / "function").read_bytes())
    if settings:
        import torch

        torch.set_num_threads(1)  # OpenMP hangs in a forked child once its threads have been started
        if preload:
            import torch._dynamo  # every optimizer imports it, which takes seconds
        torch.set_default_dtype(settings["dtype"])
        torch.backends.cudnn.benchmark = settings["benchmark"]
        if settings["deterministic"]:
            torch.use_deterministic_algorithms(True)
        if "precision" in settings:
            torch.set_float32_matmul_precision(settings["precision"])
    function, setup = pickle.loads(payload)
    _seed(0)
    return function, (setup(),) if setup else (), settings and settings["threads"]


def _seed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _call(function: Callable[..., Any], config: Any, shared: tuple[Any, ...], seed: int) -> Outcome:
    from stepwatch._experiments.clock import settle
    from stepwatch._record.imports import after_import

    _seed(seed)
    for name, reseed in (
        ("torch", lambda torch: torch.manual_seed(seed)),
        ("numpy", lambda numpy: numpy.random.seed(seed)),
    ):
        if name not in sys.modules:  # the trial may import it
            after_import(name, reseed)
    began = time.perf_counter()
    try:
        value = function(config, *shared)
        settle()
        return Outcome(value, None, time.perf_counter() - began)
    except (Exception, SystemExit):
        return Outcome(None, _error_text(), time.perf_counter() - began)


def _error_text() -> str:
    """The exception on the first line, and its traceback below."""
    kind, error, trace = sys.exc_info()
    return f"{kind.__name__ if kind else ''}: {error}\n" + "".join(traceback.format_tb(trace)[1:]).rstrip()


def _packed_outcomes(outcomes: list[Outcome]) -> bytes:
    try:
        return cloudpickle.dumps(outcomes)
    except Exception as error:
        return cloudpickle.dumps([Outcome(None, f"its result cannot be sent back: {error}", outcomes[-1].wall_s)])


def _publish(path: Path, data: bytes) -> None:
    path.with_suffix(".part").write_bytes(data)
    path.with_suffix(".part").replace(path)
