"""What a function's first call did that its later ones do not."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from stepwatch._experiments import clock
from stepwatch._record import profiler
from stepwatch._words import count, duration

CAST = "aten::_to_copy"


@dataclass
class Seen:
    seconds: float
    calls: Counter[str] = field(default_factory=Counter)
    host_s: dict[str, float] = field(default_factory=dict)
    peak_bytes: int | None = None
    device_allocations: int = 0
    started_device: bool = False


def observe(action: clock.Action) -> Seen:
    """One call under torch's profiler, on the host's side alone."""
    torch = sys.modules.get("torch")
    if torch is None or profiler.is_running(torch):
        return Seen(clock.whole_s(action)[0])
    was_started, allocations = torch.cuda.is_initialized(), _device_allocations(torch)
    with profiler.host_events(torch) as events:
        seen = Seen(clock.whole_s(action)[0])
    begun = {event.handle(): event for event in events if event.kind() == "push" and event.name().startswith("aten::")}
    for event in events:
        if event.kind() == "pop" and (start := begun.pop(event.handle(), None)):
            seen.calls[start.name()] += 1
            seen.host_s[start.name()] = seen.host_s.get(start.name(), 0.0) + start.cpu_elapsed_us(event) * 1e-6
    changes = [event for event in events if event.kind() == "memory_alloc"]
    on_device = any(event.cuda_memory_usage() for event in changes)
    sizes = (event.cuda_memory_usage() if on_device else event.cpu_memory_usage() for event in changes)
    seen.peak_bytes = max(accumulate(sizes, initial=0))
    seen.device_allocations = _device_allocations(torch) - allocations
    seen.started_device = torch.cuda.is_initialized() and not was_started
    return seen


def _device_allocations(torch: Any) -> int:
    return torch.cuda.memory_stats().get("segment.all.allocated", 0) if torch.cuda.is_initialized() else 0


def hidden_casts(prepare: Any, later: Seen) -> str | None:
    """Inside an open autocast region, every call after the first finds its weights already cast."""
    torch = sys.modules.get("torch")
    if torch is None or not any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
        return None
    torch.clear_autocast_cache()
    fresh = observe(prepare())
    casts = fresh.calls[CAST] - later.calls[CAST]
    if casts <= 0:
        return None
    return (
        f"The open autocast region hides {count(casts, 'weight cast')}, "
        "which autocast's cache saves here and which real "
        f"training pays in every step: {duration(fresh.seconds)} with them, {duration(later.seconds)} without. "
        "Open the region inside the function."
    )


def explain(first: Seen, later: Seen) -> str:
    lines = [f"The first call took {duration(first.seconds)}, and a later one {duration(later.seconds)}."]
    if not first.calls and not later.calls:
        return lines[0] + " No operators were seen: it calls none, or another profiler was running."
    if first.started_device:
        lines.append("- It started CUDA.")
    extra = first.calls - later.calls
    for name in sorted(extra, key=lambda name: later.host_s.get(name, 0) - first.host_s[name])[:6]:
        what = " (a cast or a copy, which autocast then keeps in its cache)" if name == CAST else ""
        seconds = first.host_s[name] - later.host_s.get(name, 0)
        lines.append(f"- It ran {name} {count(extra[name], 'more time')}, for {duration(max(seconds, 0))}{what}.")
    if first.device_allocations > later.device_allocations:
        lines.append(
            f"- It asked the driver for memory {count(first.device_allocations, 'time')}. "
            "Later calls reuse that allocation."
        )
    slower = {n: first.host_s[n] - later.host_s[n] for n in first.calls if first.calls[n] == later.calls[n]}
    name = max(slower, key=lambda n: slower[n], default="")
    if name and slower[name] > max(later.host_s[name], 0.2 * first.seconds) and not extra[CAST]:
        lines.append(
            f"- {name} took {duration(slower[name])} longer: loading kernels, "
            "starting a library or touching new memory."
        )
    return "\n".join(lines if len(lines) > 1 else [*lines, "- It ran the same operators."])
