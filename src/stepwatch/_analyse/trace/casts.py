"""Splits the operators that run under autocast into casts, allocation and the operation itself."""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np

from stepwatch._analyse.trace.operators import device_ns
from stepwatch._analyse.trace.profile import ALLOCATE, Profile

MAX_CALLS = 4000
WEIGHT_ARGUMENT = {"aten::addmm": 2, "aten::baddbmm": 2}


@dataclass
class Call:
    operator: int
    product_s: float = 0.0
    input_cast_s: float = 0.0
    weight_cast_s: float = 0.0
    allocation_s: float = 0.0
    weight_shape: list[int] | None = None
    cached: bool = False  # the weight is float32, and yet it was not cast

    @property
    def cast_s(self) -> float:
        return self.input_cast_s + self.weight_cast_s


def autocast_calls(profile: Profile) -> list[Call]:
    """Under autocast an operator appears twice, the second time inside the first, with the casts before it."""
    rows, parent = profile.operators, profile.nest.parent
    inner = np.flatnonzero((parent >= 0) & (rows["name"] == rows["name"][parent]) & profile.named(rows, "aten::"))
    inner = inner[(rows["types"][inner] != rows["types"][parent[inner]]) | (rows["types"][inner] <= 1)][-MAX_CALLS:]
    if not len(inner):
        return []
    cost = _inclusive_s(profile)
    children: dict[int, list[int]] = {}
    for cast in np.flatnonzero(profile.named(rows, "aten::to$") & np.isin(parent, parent[inner])).tolist():
        children.setdefault(int(parent[cast]), []).append(cast)
    allocations = np.flatnonzero(profile.named(profile.calls, ALLOCATE))
    allocating = np.bincount(profile.call_operator[allocations] + 1, profile.call_own_ns[allocations], len(rows) + 1)[
        1:
    ]
    calls = []
    for product in inner.tolist():
        outer = int(parent[product])
        shapes, types = _listed(profile, outer, "shapes"), _listed(profile, outer, "types")
        position = WEIGHT_ARGUMENT.get(profile.name(rows[outer]), 1)
        weight = shapes[position] if position < len(shapes) else None
        call = Call(outer, float(cost[product]), allocation_s=float(allocating[outer]) * 1e-9, weight_shape=weight)
        casts = children.get(outer, [])
        # If input and weight have one shape, one cast between them is the input's, since that is never cached.
        alike = [cast for cast in casts if weight and _listed(profile, cast, "shapes")[:1] == [weight]]
        input_alike = shapes[:1] == [weight] and types[:1] == ["float"]
        weight_cast = alike[-1] if len(alike) > input_alike else None
        call.weight_cast_s = 0.0 if weight_cast is None else float(cost[weight_cast])
        call.input_cast_s = float(sum(cost[cast] for cast in casts if cast != weight_cast))
        call.cached = weight_cast is None and bool(weight) and types[position : position + 1] == ["float"]
        if casts or call.cached:
            calls.append(call)
    return calls


def _listed(profile: Profile, operator: int, column: str) -> list:
    try:
        value = json.loads(profile.trace.texts[profile.operators[column][operator]])
    except (ValueError, RecursionError):
        return []
    return value if isinstance(value, list) else []


def _inclusive_s(profile: Profile) -> np.ndarray:
    """Each operator's time with all that is inside it: on the device if there is one, else on the host."""
    rows = profile.operators
    if not len(profile.work) or not device_ns(profile).any():
        return (rows["end"] - rows["start"]) * 1e-9
    linked = profile.launch >= 0
    calls = profile.calls[profile.launch[linked]]
    at = profile.nest.innermost(calls["thread"], calls["start"])
    seconds, total = (profile.work["end"] - profile.work["start"])[linked] * 1e-9, np.zeros(len(rows))
    for _ in range(64):
        at, seconds = at[at >= 0], seconds[at >= 0]
        total += np.bincount(at, seconds, len(rows))
        at = profile.nest.parent[at]
    return total
