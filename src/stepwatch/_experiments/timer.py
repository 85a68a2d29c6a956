"""`stepwatch.timer`: a block's true time, without making the GPU wait."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from stepwatch._record import boot, cuda
from stepwatch._record.session import Recording
from stepwatch._words import count, duration

Function = TypeVar("Function", bound=Callable[..., Any])
READ_AFTER = 32
WRITE_AFTER_S = 2
MAX_RECORDED = 200


class Totals:
    """Times in seconds, added up over calls. Reading `true_s`, `first_s` or `later_s` may wait for the device."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = 0
        self.host_s = 0.0
        self._true_s = self._first_s = 0.0
        self._done = 0

    @property
    def true_s(self) -> float | None:
        _read(wait=self._done < self.calls)
        return self._true_s if self.calls else None

    @property
    def first_s(self) -> float | None:
        return None if self.true_s is None else self._first_s

    @property
    def later_s(self) -> float | None:
        """The mean of the calls after the first."""
        return ((self.true_s or 0) - self._first_s) / (self.calls - 1) if self.calls > 1 else None

    def __repr__(self) -> str:
        text = f"{self.name}: {duration(self.true_s)} (host {duration(self.host_s)})"
        if self.calls > 1:
            text += (
                f" in {count(self.calls, 'call')}: the first {duration(self.first_s)}, "
                f"then {duration(self.later_s)} each"
            )
        return text


@dataclass
class _Call:
    totals: tuple[Totals, ...]
    began: float
    host_s: float
    start: Any
    stop: Any


_by_name: dict[str, Totals] = {}
_pending: deque[_Call] = deque()
_lock = threading.RLock()


class timer(Totals):
    """Time a block or a function. `true_s` is what it costs the run, and `host_s` what time.time() would show.

    A timer that is used again adds up. `total` adds up all timers of the same name.
    """

    def __new__(cls, name: Any = None) -> Any:
        return timer()(name) if callable(name) else super().__new__(cls)  # as a bare @timer

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name or "timer")
        self._named = name is not None
        self._open: dict[int, list[tuple[float, Any]]] = {}

    @property
    def total(self) -> Totals:
        return _by_name.get(self.name) or _by_name.setdefault(self.name, Totals(self.name))

    def __enter__(self) -> timer:
        start = _event()
        self._open.setdefault(threading.get_ident(), []).append((time.perf_counter(), start))
        return self

    def __exit__(self, *_: Any) -> None:
        ended = time.perf_counter()
        stack = self._open[threading.get_ident()]
        began, start = stack.pop()
        if stack:
            return  # a recursive call, which the outer one includes
        call = _Call((self, self.total, *_Recorded.totals_for(self.name, ended)), began, ended - began, start, _event())
        with _lock:
            for totals in call.totals:
                totals.calls += 1
                totals.host_s += call.host_s
            _pending.append(call)
            if call.stop is None or len(_pending) % READ_AFTER == 0:
                _read(wait=False)

    def __call__(self, function: Function) -> Function:
        if not self._named:
            self.name = function.__qualname__

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        timed.timer = self  # type: ignore[attr-defined]
        return timed  # type: ignore[return-value]


def _capturing(torch: Any) -> bool:
    recording = boot.active()
    return bool(recording and recording.recorder.captures) or (torch.cuda.is_initialized() and cuda.capturing(torch))


def _event() -> Any:
    torch = sys.modules.get("torch")
    backend = torch and cuda.started_backend(torch)
    if not backend or not (used := cuda.devices_in_use(torch, backend)) or _capturing(torch):
        return None
    module = getattr(torch, backend)
    event = module.Event(enable_timing=True)
    event.record(module.current_stream(used[0]))
    return event


def _read(wait: bool) -> None:
    with _lock:
        while _pending:
            call = _pending[0]
            with cuda.queries_allowed() if call.stop else contextlib.nullcontext():
                if call.stop and not wait and (_capturing(sys.modules["torch"]) or not call.stop.query()):
                    return
                true_s = _true_s(call)
            _pending.popleft()
            for totals in call.totals:
                totals._first_s = totals._first_s if totals._done else true_s
                totals._true_s += true_s
                totals._done += 1


def _true_s(call: _Call) -> float:
    if call.stop is None:
        return call.host_s
    if not call.stop.query():
        call.stop.synchronize()
    if call.start is not None and call.start.device == call.stop.device:
        return call.start.elapsed_time(call.stop) * 1e-3
    # The block itself started the device. An event on an idle stream, now, tells when the block's work ended.
    module = getattr(sys.modules["torch"], call.stop.device.type)
    now = module.Event(enable_timing=True)
    now.record(module.Stream(call.stop.device))
    now.synchronize()
    return max(time.perf_counter() - call.stop.elapsed_time(now) * 1e-3 - call.began, call.host_s)


class _Recorded:
    """The totals of the calls made during one recording."""

    current: _Recorded | None = None

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._totals: dict[str, Totals] = {}
        self._written = time.perf_counter()
        recording.recorder.on_finish.append(self._write)

    @classmethod
    def totals_for(cls, name: str, now: float) -> tuple[Totals, ...]:
        recording = boot.active()
        if recording is None:
            return ()
        if cls.current is None or cls.current.recording is not recording:
            cls.current = cls(recording)
        own = cls.current
        if now - own._written > WRITE_AFTER_S:
            own._written = now
            own._write(wait=False)
        if name not in own._totals and len(own._totals) < MAX_RECORDED:
            own._totals[name] = Totals(name)
        return (own._totals[name],) if name in own._totals else ()

    def _write(self, wait: bool = True) -> None:
        _read(wait)
        for name, t in list(self._totals.items()):
            if t._done:
                self.recording.recorder.writer.note(
                    "timer", name=name, calls=t.calls, host_s=t.host_s, true_s=t._true_s, first_s=t._first_s
                )


def _forget_in_child() -> None:
    cuda.keep_forever(list(_pending))
    _pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
