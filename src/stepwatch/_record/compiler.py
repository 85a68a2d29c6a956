"""Keeps the recorder out of torch.compile's way, and reads its record of compilations."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any


def used() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def skip(torch: Any, code: CodeType, with_callees: bool) -> None:
    """What a wrapper calls is the user's, and must be compiled as it would have been."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    else:
        frames.skip_code(code)


def skip_the_recorder(torch: Any) -> None:
    """Inside a compiled function, torch.compile would take any Python frame of ours for one more to compile."""
    for name, module in list(sys.modules.items()):
        if name.startswith("stepwatch._record."):
            for code in _code_objects(vars(module).values(), name):
                skip(torch, code, with_callees=True)


def _code_objects(things: Iterable[Any], module: str) -> Iterator[CodeType]:
    for thing in things:
        if isinstance(thing, type) and thing.__module__ == module:
            yield from _code_objects(vars(thing).values(), module)
        elif isinstance(thing, FunctionType) and thing.__module__ == module:
            yield from _code_objects([thing.__code__, getattr(thing, "__wrapped__", None)], module)
        elif isinstance(thing, CodeType):
            yield thing
            yield from _code_objects(thing.co_consts, module)


def spans() -> list[tuple[int, int]]:
    """When the compiler began and ended each piece of work, backward graphs included, on the recorder's clock."""
    utilities = sys.modules.get("torch._dynamo.utils")
    offset_ns = time.perf_counter_ns() - time.time_ns()
    found = []
    for entry in utilities.get_compilation_metrics() if utilities else []:
        if getattr(entry, "start_time_us", None) and getattr(entry, "end_time_us", None):
            start_s, end_s = entry.start_time_us * 1e-6, entry.end_time_us * 1e-6
        elif getattr(entry, "entire_frame_compile_time_s", None):  # before torch 2.6, which times no backward graph
            start_s, end_s = entry.start_time, entry.start_time + entry.entire_frame_compile_time_s
        else:
            continue
        found.append((int(start_s * 1e9) + offset_ns, int(end_s * 1e9) + offset_ns))
    return found


class Compilations:
    def __init__(self) -> None:
        self._seen_until = time.time()

    def new(self) -> Iterator[dict[str, Any]]:
        utilities = sys.modules.get("torch._dynamo.utils")
        if utilities is None or not hasattr(utilities, "get_compilation_metrics"):
            return
        offset_ns, since = time.perf_counter_ns() - time.time_ns(), self._seen_until
        failures = {(c.co_filename, c.co_firstlineno): why for c, why in list(utilities.guard_failures.items())}
        for entry in list(utilities.get_compilation_metrics()):
            start = getattr(entry, "start_time", None) or 0
            seconds = getattr(entry, "entire_frame_compile_time_s", None)
            if seconds and start > since and getattr(entry, "co_filename", None):
                self._seen_until = max(self._seen_until, start)
                known = failures.get((entry.co_filename, entry.co_firstlineno)) or [None]
                reason = getattr(entry, "recompile_reason", None) or known[-1]
                yield {
                    "start": int(start * 1e9) + offset_ns,
                    "ns": int(seconds * 1e9),
                    "function": entry.co_name,
                    "file": entry.co_filename,
                    "line": entry.co_firstlineno,
                    "reason": reason and str(reason)[:400],
                }
