"""Puts the device's clock on the host's, with no synchronisation to go by.

No event completes before it was recorded, so `host - device` never exceeds the true offset, and it equals the offset
whenever the queue was empty. The offset is therefore the upper envelope of those differences.
"""

from __future__ import annotations

import numpy as np

MAX_DRIFT = 2e-3
WANDER = 5e-6  # how fast the drift itself may change the offset
BUCKETS = 200


def lags(host_ns: np.ndarray, device_ns: np.ndarray) -> np.ndarray:
    """For each event, how long after its mark it completed."""
    time = (host_ns - host_ns[0]).astype(float)
    difference = time - (device_ns - device_ns[0])
    level = difference - _drift(time, difference) * time
    ahead = np.maximum.accumulate(level + WANDER * time) - WANDER * time
    behind = np.maximum.accumulate((level - WANDER * time)[::-1])[::-1] + WANDER * time
    return np.maximum(np.maximum(ahead, behind) - level, 0)


def _drift(time: np.ndarray, difference: np.ndarray) -> float:
    # On an empty queue, two events lie as far apart as their marks. Without such pairs, a queue that never
    # empties would pass for drift.
    gap = np.diff(time)
    idle = np.flatnonzero((gap > 5_000) & (np.abs(np.diff(difference)) < 4_000 + gap * MAX_DRIFT / 4)) + 1
    if len(idle) < 4:
        return 0.0
    groups = np.split(idle, np.searchsorted(time[idle], np.linspace(time[idle[0]], time[idle[-1]], BUCKETS)[1:-1]))
    hull: list[tuple[float, float]] = []
    for group in filter(len, groups):
        best = group[np.argmax(difference[group])]
        point = (time[best], difference[best])
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) <= _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    edges = [(b[0] - a[0], _slope(a, b)) for a, b in zip(hull, hull[1:], strict=False)]
    length, slope = max((edge for edge in edges if abs(edge[1]) <= MAX_DRIFT), default=(0.0, 0.0))
    return slope if length > 0.15 * time[-1] else 0.0


def _slope(a: tuple[float, float], b: tuple[float, float]) -> float:
    return (b[1] - a[1]) / max(b[0] - a[0], 1)
