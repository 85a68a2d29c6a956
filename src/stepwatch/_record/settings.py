"""The switches that change a run's speed, and what torch knows of its own compilations."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

from stepwatch import _nvml
from stepwatch._record import machine

# Only these variables are recorded: the rest of the environment may hold secrets.
DEBUG_VARIABLES = ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING", "AMD_SERIALIZE_KERNEL")
FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers.trainer", "accelerate")


def current(torch: Any) -> dict[str, Any]:
    found = {
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "cores": machine.cores(),
        "cudnn_benchmark": torch._C._get_cudnn_benchmark(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "debug_variables": [name for name in DEBUG_VARIABLES if os.environ.get(name, "0") not in ("", "0")],
        "frameworks": [name for name in FRAMEWORKS if name in sys.modules],
    }
    with contextlib.suppress(RuntimeError):  # raised where a script has used both of torch's ways to set it
        found["tf32"] = torch.get_float32_matmul_precision() != "highest"
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        found.update(rank=distributed.get_rank(), ranks=distributed.get_world_size())
    return found


def loader(source: Any, state: dict[str, Any], torch: Any) -> dict[str, Any]:
    names = ("batch_size", "num_workers", "persistent_workers", "pin_memory", "prefetch_factor")
    found = {name: state.get(name) if type(state.get(name)) in (int, bool) else None for name in names}
    kinds = type(state.get("dataset")).__mro__
    iterable = torch.utils.data.IterableDataset in kinds
    return {**found, "dataset": kinds[0].__name__, "iterable": iterable, "type": type(source).__name__}


def idle_gpus(torch: Any) -> dict[str, Any]:
    """The GPUs that a run on the CPU could have used. Does not start CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return {"names": []}
    names = [gpu.name or "GPU" for gpu in _nvml.gpus()]
    return {"names": names, "cuda_build": bool(torch.version.cuda), "visible": visible}


def compilations(since_us: int) -> list[dict[str, Any]]:
    utilities = sys.modules.get("torch._dynamo.utils")
    if utilities is None or not hasattr(utilities, "get_compilation_metrics"):
        return []
    offset_ns = time.perf_counter_ns() - time.time_ns()
    failures = {(c.co_filename, c.co_firstlineno): reasons for c, reasons in list(utilities.guard_failures.items())}
    found = []
    for entry in list(utilities.get_compilation_metrics()):
        start_us = int((getattr(entry, "start_time", None) or 0) * 1e6)
        seconds = getattr(entry, "entire_frame_compile_time_s", None)
        if seconds and start_us > since_us and getattr(entry, "co_filename", None):
            known = failures.get((entry.co_filename, entry.co_firstlineno)) or [None]
            reason = getattr(entry, "recompile_reason", None) or known[-1]
            found.append(
                {
                    "start_us": start_us,
                    "start": start_us * 1000 + offset_ns,
                    "ns": int(seconds * 1e9),
                    "function": entry.co_name,
                    "file": entry.co_filename,
                    "line": entry.co_firstlineno,
                    "reason": reason and str(reason)[:400],
                }
            )
    return found


def subnormal_slowdown(torch: Any) -> float:
    """How many times slower this CPU multiplies subnormal numbers, as the script has left it set."""
    ordinary = torch.ones(96, 96, dtype=torch.float32, device="cpu")
    subnormal = torch.full((96, 96), 0x1000, dtype=torch.int32, device="cpu").view(torch.float32)

    def best(weights: Any) -> int:
        times = []
        for _ in range(4):
            started = time.perf_counter_ns()
            ordinary @ weights
            times.append(time.perf_counter_ns() - started)
        return min(times)

    return best(subnormal) / best(ordinary)
