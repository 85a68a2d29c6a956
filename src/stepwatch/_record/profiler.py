"""Starts and stops torch's profiler by its low-level calls: its context manager synchronises and would start CUDA."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def is_running(torch: Any) -> bool:
    return bool(torch.autograd._profiler_enabled())


def _config(torch: Any, state: str, shapes: bool = False, memory: bool = False) -> Any:
    native, stacks, flops, modules = torch._C._profiler, False, False, False
    return native.ProfilerConfig(
        getattr(native.ProfilerState, state), shapes, memory, stacks, flops, modules, native._ExperimentalConfig()
    )


def start(torch: Any) -> None:
    # A first session without the GPU would leave every later one in the process without it, the script's own too.
    kinds = torch._C._profiler.ProfilerActivity
    activities, config = (
        {kinds.CPU, *[kinds.CUDA] * (torch.cuda.device_count() > 0)},
        _config(torch, "KINETO", shapes=True),
    )
    with _quiet():
        torch._C._autograd._prepare_profiler(config, activities)
        torch._C._autograd._enable_profiler(config, activities)


def stop(torch: Any, path: str) -> None:
    with _quiet():
        torch._C._autograd._disable_profiler().save(path)


@contextmanager
def host_events(torch: Any) -> Iterator[list[Any]]:
    """Operators and allocations, by the older profiler, which leaves nothing attached to slow later calls."""
    events: list[Any] = []
    torch._C._autograd._enable_profiler_legacy(_config(torch, "CPU", memory=True))
    try:
        yield events
    finally:
        events += [event for thread in torch._C._autograd._disable_profiler_legacy() for event in thread]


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
