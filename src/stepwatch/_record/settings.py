"""The switches and the hardware that change a run's speed."""

from __future__ import annotations

import contextlib
import itertools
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


def idle_gpus(torch: Any) -> dict[str, Any]:
    """The GPUs that a run on the CPU could have used. Does not start CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (visible is not None and visible.strip() in ("", "-1")) or not (count := _nvml.gpu_count()):
        return {}
    # CUDA reads the list up to its first entry that names no GPU.
    entries = [entry.strip() for entry in visible.split(",")] if visible else map(str, range(count))
    usable = itertools.takewhile(lambda e: int(e) < count if e.isdecimal() else e.startswith(("GPU-", "MIG-")), entries)
    return {"count": count, "usable": len(list(usable)), "cuda_build": bool(torch.version.cuda)}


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
