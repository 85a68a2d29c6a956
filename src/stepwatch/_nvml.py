"""Reads GPUs through NVML. Whatever a driver does not offer is None."""

from __future__ import annotations

import _thread
import contextlib
import os
from collections.abc import Callable
from typing import Any

# Bits of nvmlClocksEventReasons that mean lost speed. Idleness and chosen clocks do not.
THROTTLE_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}

FORK_WAIT_S = 0.2
_in_a_call = _thread.RLock()
_usable = True


def _after_fork(in_child: bool) -> None:
    global _usable
    try:
        _in_a_call.release()
    except RuntimeError:  # the call did not end in time
        _usable &= not in_child


# A child that was forked in the middle of an NVML call would inherit NVML's own lock, held for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _in_a_call.acquire(timeout=FORK_WAIT_S),
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )


def throttle_names(mask: int | None) -> list[str]:
    return sorted({name for bit, name in THROTTLE_REASONS.items() if (mask or 0) & bit})


def _attempt(*ways: Callable[[Any], Any]) -> Any:
    """The result of the first way to read something that this driver offers. Each is given the pynvml module."""
    for read in ways if _usable else ():
        # NVML's errors, a missing library and a missing function all mean "unavailable".
        with contextlib.suppress(Exception), _in_a_call:
            import pynvml

            value = read(pynvml)
            return value.decode(errors="replace") if isinstance(value, bytes) else value
    return None


class Gpu:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @property
    def name(self) -> str | None:
        return _attempt(lambda nvml: nvml.nvmlDeviceGetName(self._handle))

    def read(self) -> dict[str, int | None]:
        handle = self._handle
        memory = _attempt(
            lambda nvml: nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2),
            lambda nvml: nvml.nvmlDeviceGetMemoryInfo(handle),  # counts what the driver reserves as used
        )
        return {
            "utilisation": _attempt(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            "used_bytes": memory and memory.used,
            "total_bytes": memory and memory.total,
            "clock_mhz": _attempt(lambda nvml: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)),
            "throttle": _attempt(
                lambda nvml: nvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
                lambda nvml: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),  # deprecated in CUDA 13
            ),
        }

    def processes(self) -> int | None:
        """How many processes compute on it. Their ids would be the host's, which a container cannot match."""
        return _attempt(lambda nvml: len(nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)))


def gpu_count() -> int:
    """Also starts NVML. That is quick until a handle is asked for, which starts its GPU."""
    return _attempt(lambda nvml: nvml.nvmlInit() or nvml.nvmlDeviceGetCount()) or 0


def gpus() -> dict[int, Gpu]:
    """By NVML's index. The count includes GPUs that this user may not open, as on a shared node."""
    found = {index: _open("nvmlDeviceGetHandleByIndex", index) for index in range(gpu_count())}
    return {index: gpu for index, gpu in found.items() if gpu}


def gpu_with_uuid(uuid: str | None) -> Gpu | None:
    """NVML ignores CUDA_VISIBLE_DEVICES, so torch's index cannot be used."""
    if not uuid or not gpu_count():
        return None
    return _open("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}") or _open("nvmlDeviceGetHandleByUUID", f"MIG-{uuid}")


def _open(function: str, key: int | str) -> Gpu | None:
    return _attempt(lambda nvml: Gpu(getattr(nvml, function)(key)))
