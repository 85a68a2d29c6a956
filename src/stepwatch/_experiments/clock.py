"""Times calls of one function on the host and on the device."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from stepwatch._record.cuda import devices_in_use, started_backend

Action = Callable[[], Any]
NO_WORK_S = 1.5e-6
TRIES, QUICK_S = 4, 0.01


def accelerator() -> Any:
    """torch's module for the device in use, or None."""
    torch = sys.modules.get("torch")
    backend = torch and started_backend(torch)
    if torch and not backend and torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        backend = "mps"
    return getattr(torch, backend) if backend else None


def settle() -> None:
    if (device := accelerator()) is None:
        return
    if device.__name__ != "torch.cuda":
        device.synchronize()
        return
    for index in devices_in_use(sys.modules["torch"], "cuda"):  # a bare synchronize() covers only the current device
        device.synchronize(index)


def whole_s(action: Action) -> tuple[float, Any]:
    """One call, from an idle device to an idle device."""
    settle()
    began = time.perf_counter()
    result = action()
    settle()
    return time.perf_counter() - began, result


class Clock:
    """Holds the stream with a sleeping kernel while work is queued, to keep launch delays out of device time."""

    def __init__(self, cold_cache: bool) -> None:
        self._cold_cache = cold_cache
        self._mode = "host"
        self._hold_s = 0.0
        self._buffer: Any = None
        self._started_early = False

    def calibrate(self, prepare: Callable[[], Action]) -> float:
        """Find out how the function uses the device. Returns a rough time for one call."""
        device = accelerator()
        if device is None or device.__name__ != "torch.cuda":
            self._mode = "host" if device is None else "whole"
            return min(host_s for host_s, _ in self._try_out(prepare))
        self._mode, self._hold_s = "events", 0.0
        host_s, device_s = min(self._try_out(prepare))
        self._hold_s = 2 * host_s
        held = [seconds or 0.0 for _, seconds in self._try_out(prepare) if not self._started_early]
        if not held:  # the function waits for the device, so a hold would count as its host time
            self._mode = "whole"
        elif min(held) < NO_WORK_S:
            self._mode = "host" if whole_s(prepare())[0] < 2 * host_s + 1e-3 else "whole"  # another stream's work
        return max(host_s, min(held) if self._mode == "events" else device_s or 0)

    def _try_out(self, prepare: Callable[[], Action]) -> Iterator[tuple[float, float | None]]:
        """A quick function gets several tries, since one pause of the machine would mislead."""
        for _ in range(TRIES):
            host_s, device_s = self.measure(prepare(), 1)
            yield host_s, device_s
            if max(host_s, device_s or 0) > QUICK_S:
                return

    def measure(self, action: Action, calls: int) -> tuple[float, float | None]:
        """Host time and device time for each call."""
        if self._cold_cache:
            self._empty_cache()
        if self._mode == "events":
            return self._with_events(action, calls)
        if self._mode == "whole":
            settle()
        began = time.perf_counter()
        for _ in range(calls):
            action()
        host_s = (time.perf_counter() - began) / calls
        if self._mode == "host":
            return host_s, None
        settle()
        return host_s, (time.perf_counter() - began) / calls

    def _with_events(self, action: Action, calls: int) -> tuple[float, float]:
        cuda = accelerator()
        cycles_per_s, empty_s = _device_constants(cuda.current_device())
        start, stop = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        settle()
        if self._hold_s:
            cuda._sleep(int((self._hold_s * calls + 300e-6) * cycles_per_s))
        start.record()
        began = time.perf_counter()
        for _ in range(calls):
            action()
        host_s = time.perf_counter() - began
        stop.record()
        self._started_early = start.query()
        stop.synchronize()
        return host_s / calls, max(start.elapsed_time(stop) * 1e-3 - empty_s, 0.0) / calls

    def _empty_cache(self) -> None:
        """Overwrites a buffer that is larger than the last-level cache."""
        import torch

        if self._buffer is None:
            on_gpu = self._mode != "host" and accelerator() is torch.cuda
            size = (
                2 * getattr(torch.cuda.get_device_properties(torch.cuda.current_device()), "L2_cache_size", 1 << 26)
                if on_gpu
                else 1 << 26
            )
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
        self._buffer.zero_()


@functools.cache
def _device_constants(index: int) -> tuple[float, float]:
    """The sleeping kernel's cycles in a second, and the time between two events with nothing between them."""
    cuda, cycles = accelerator(), 1_000_000
    rates, gaps = [], []
    for _ in range(5):
        first, second, third = (cuda.Event(enable_timing=True) for _ in range(3))
        cuda._sleep(cycles)
        first.record()
        cuda._sleep(cycles)
        second.record()
        third.record()
        third.synchronize()
        rates.append(cycles / (first.elapsed_time(second) * 1e-3))
        gaps.append(second.elapsed_time(third) * 1e-3)
    return max(rates), sorted(gaps)[2]
