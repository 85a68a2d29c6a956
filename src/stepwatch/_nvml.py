"""Reads GPUs through NVML. Whatever a driver does not offer is None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Bits of nvmlClocksEventReasons that mean lost speed. Idleness and chosen clocks do not.
THROTTLE_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


def throttle_names(mask: int | None) -> list[str]:
    return sorted({name for bit, name in THROTTLE_REASONS.items() if (mask or 0) & bit})


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        value = read()
    except Exception:  # NVML's errors, a missing library and a missing function all mean "unavailable"
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Gpu:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml, self._handle = nvml, nvml.nvmlDeviceGetHandleByIndex(index)
        self.index = index
        self.name: str | None = _attempt(lambda: nvml.nvmlDeviceGetName(self._handle))
        self.uuid: str | None = _attempt(lambda: nvml.nvmlDeviceGetUUID(self._handle))

    def read(self) -> dict[str, int | None]:
        nvml, handle = self._nvml, self._handle
        memory = _attempt(lambda: nvml.nvmlDeviceGetMemoryInfo(handle))
        return {
            "utilisation": _attempt(lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            "used_bytes": memory and memory.used,
            "total_bytes": memory and memory.total,
            "clock_mhz": _attempt(lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)),
            "throttle": _attempt(lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)),
        }

    def processes(self) -> int | None:
        """How many processes compute on it. Their ids would be the host's, which a container cannot match."""
        return _attempt(lambda: len(self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)))


def gpus() -> list[Gpu]:
    def find() -> list[Gpu]:
        import pynvml

        pynvml.nvmlInit()
        return [Gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]

    return _attempt(find) or []


def gpu_with_uuid(uuid: str | None) -> Gpu | None:
    """NVML ignores CUDA_VISIBLE_DEVICES, so torch's index cannot be used."""
    return next((gpu for gpu in gpus() if uuid and gpu.uuid and gpu.uuid.endswith(uuid)), None)
