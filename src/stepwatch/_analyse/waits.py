"""Lines that wait for the device: how long, for whose work, and what the run would take without the wait."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.source import Statement
from stepwatch._analyse.stacks import Line, Stacks
from stepwatch._analyse.timeline import NO_LAG_S, Timeline

MAX_REPLAYED = 30_000
MAX_FOLLOWED = 300


@dataclass
class Wait:
    line: Line
    nodes: np.ndarray  # a mask
    intervals: np.ndarray  # the marked visits that waited
    visits: int
    causes: dict[Line, float]  # shares of the wait, largest first


def find_waits(timeline: Timeline, stacks: Stacks) -> list[Wait]:
    """A line that starts with lag and ends with none has waited for the device, or else has outlasted it."""
    if not timeline.has_device:
        return []
    known = timeline.known
    before, after = timeline.lag[known], timeline.lag[known + 1]
    drained = known[(before > 2 * NO_LAG_S) & (after < np.maximum(NO_LAG_S, before / 20))]
    waits = []
    for line in list(stacks.by_line(np.bincount(timeline.node[drained], timeline.lag[drained], len(stacks))))[:30]:
        nodes = stacks.on_line(line) & ~stacks.tagged(fmt.FETCH_TAG)
        own = drained[nodes[timeline.node[drained]]]
        statement = stacks.source(line[0]).at(line[1])
        if len(own) and _waits(statement, timeline.host[own], timeline.true[own]):
            visits = int((nodes[timeline.node[known]] & (timeline.kind[known] == fmt.LINE)).sum())
            waits.append(Wait(line, nodes, own, max(visits, len(own)), work_pending_at(timeline, stacks, own)))
    return waits


def _waits(statement: Statement | None, host: np.ndarray, true: np.ndarray) -> bool:
    if statement is not None and statement.blocks:
        return True
    if statement is not None and "time.sleep" in statement.calls:
        return False
    # A line that merely outlasts the device does not end just as the device does, time after time.
    return len(host) >= 3 and float(np.mean(true < np.maximum(0.5e-3, 0.1 * host) * (true < host / 2))) > 0.7


def work_pending_at(timeline: Timeline, stacks: Stacks, intervals: np.ndarray) -> dict[Line, float]:
    """The lines whose work was still queued as these intervals began, with their shares."""
    shares = np.zeros(len(stacks))
    for interval in intervals[:: len(intervals) // MAX_FOLLOWED + 1]:
        began = timeline.at[interval]
        earlier = np.arange(max(int(np.searchsorted(timeline.true_at, began, "right")) - 1, 0), interval)
        earlier = earlier[timeline.traced[earlier] | (timeline.kind[earlier] == fmt.PAUSE)]
        covered = timeline.true_at[earlier + 1] - np.maximum(timeline.true_at[earlier], began)
        shares += np.bincount(timeline.node[earlier], np.maximum(covered, 0), len(stacks))
    return stacks.by_line(shares / max(shares.sum(), 1e-12))


def replayed_share(
    timeline: Timeline, intervals: np.ndarray, waiting: np.ndarray, unblocked: np.ndarray, removed: np.ndarray
) -> float:
    """How long the marked `intervals` would take, as a share of what they took. The other three are masks of nodes.

    The host and the queue are replayed side by side. `waiting` lines hold the host until the queue is empty,
    unless they are `unblocked`, and `removed` lines cost nothing.
    """
    intervals = intervals[-MAX_REPLAYED:]
    nothing = np.zeros_like(waiting)
    before = _replay(timeline, intervals, waiting, nothing, nothing)
    return _replay(timeline, intervals, waiting, unblocked, removed) / before if before > 0 else 1.0


def _replay(
    timeline: Timeline, intervals: np.ndarray, waiting: np.ndarray, unblocked: np.ndarray, removed: np.ndarray
) -> float:
    nodes, host, true = timeline.node[intervals], timeline.host[intervals], timeline.true[intervals]
    queued = timeline.lag[intervals + 1] > np.maximum(NO_LAG_S, waiting[nodes] * timeline.lag[intervals] / 20)
    waited = waiting[nodes] & ~queued
    own = np.where(waited, np.minimum(true, host), host) * ~removed[nodes]
    work = true * queued * ~removed[nodes]
    holds = waited & ~unblocked[nodes] & ~removed[nodes]
    # Separate stretches are joined end to end, each keeping the lag that the one before left.
    host_at = device_at = 0.0
    for host_s, work_s, hold in zip(own.tolist(), work.tolist(), holds.tolist(), strict=True):
        if hold:
            host_at = max(host_at, device_at)
        device_at = max(device_at, host_at) + work_s
        host_at += host_s
    return max(host_at, device_at)
