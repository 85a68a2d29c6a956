"""Starts and stops torch's profiler by its low-level calls: its context manager synchronises and would start CUDA."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def is_running(torch: Any) -> bool:
    return bool(torch.autograd._profiler_enabled())


def start(torch: Any, device: bool = False, memory: bool = False) -> None:
    native, calls = torch._C._profiler, torch._C._autograd
    activities = {native.ProfilerActivity.CPU, *[native.ProfilerActivity.CUDA] * device}
    shapes, stacks, flops, modules = True, False, False, False
    config = native.ProfilerConfig(
        native.ProfilerState.KINETO, shapes, memory, stacks, flops, modules, native._ExperimentalConfig()
    )
    with _quiet():
        calls._prepare_profiler(config, activities)
        calls._enable_profiler(config, activities)


def stop(torch: Any, path: str | None = None) -> Any:
    with _quiet():
        result = torch._C._autograd._disable_profiler()
        if path is not None:
            result.save(path)
    return result


@contextmanager
def _quiet() -> Iterator[None]:
    """The profiler logs each start and stop from C++, into the script's own output."""
    if sys.stderr is not None:
        sys.stderr.flush()
    saved, nothing = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nothing, 2)
    os.close(nothing)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
