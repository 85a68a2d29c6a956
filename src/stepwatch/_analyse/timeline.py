"""The marks of one process on both clocks. Interval i runs from mark i to mark i + 1. Times are in seconds."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import clocks
from stepwatch._analyse.stacks import Stacks
from stepwatch._read.recording import Recording

NO_LAG_S = 200e-6  # below this, the queue counts as empty
BRIEF_STEP_S = 11e-6  # measured cost of a step with one brief mark


class Timeline:
    def __init__(self, recording: Recording, stacks: Stacks) -> None:
        host_ns, code, cost = _with_an_end(recording)
        self.origin_ns = int(host_ns[0])
        self.at = (host_ns - self.origin_ns) * 1e-9
        self.kind = (code & fmt.KIND_MASK).astype(np.uint8)
        self.traced = (code & fmt.TRACED) != 0
        self.brief = (code & fmt.BRIEF) != 0
        self.owner = ((code >> fmt.OWNER_SHIFT) & fmt.OWNER_MASK).astype(np.int32)
        self.site = (code >> fmt.NODE_SHIFT).astype(np.int32)  # the stack at the mark
        self.site[self.site >= len(stacks)] = 0
        self.node = self._running_nodes(stacks)  # the stack that runs after it
        self._join_returns_to_a_statement(stacks)
        self.has_device = recording.events.shape[1] > 1
        self.stamped = np.zeros(len(self.at), bool)
        self.lag = self._lags(recording, host_ns)
        self.true_at = np.maximum.accumulate(self.at + self.lag) if self.has_device else self.at
        self.own = self._own_time(recording, cost)
        self.host = np.diff(self.at) - self.own
        # While the device has work left, stepwatch's own time delays nothing.
        self.felt = np.where(self.lag[1:] < NO_LAG_S, self.own, 0) if self.has_device else self.own
        self.true = np.maximum(np.diff(self.true_at) - self.felt, 0) if self.has_device else self.host
        self.wall_s = float(self.true_at[-1])
        self.sample_at = self.seconds(recording.samples[0])
        self.sample_node = np.where(recording.samples[1] < len(stacks), recording.samples[1], 0)
        self.sample_function = recording.samples[2]

    def seconds(self, host_ns: np.ndarray | int) -> np.ndarray:
        return (np.asarray(host_ns) - self.origin_ns) * 1e-9

    def mark_before(self, host_ns: int) -> int:
        return max(int(np.searchsorted(self.at, self.seconds(host_ns), "right")) - 1, 0)

    def of_kind(self, *kinds: int) -> np.ndarray:
        wanted = np.zeros(fmt.KIND_MASK + 1, bool)
        wanted[list(kinds)] = True
        return np.flatnonzero(wanted[self.kind])

    @cached_property
    def known(self) -> np.ndarray:
        """The intervals whose line was seen directly."""
        return np.flatnonzero(self.traced[:-1] | (self.kind[:-1] == fmt.PAUSE))

    def _running_nodes(self, stacks: Stacks) -> np.ndarray:
        running = self.site.copy()
        fetching = self.of_kind(fmt.PASS, fmt.FETCH)
        inside = np.arange(len(stacks))
        for node in np.flatnonzero(np.bincount(self.site[fetching])):
            inside[node] = stacks.with_tag(int(node), fmt.FETCH_TAG)
        running[fetching] = inside[self.site[fetching]]
        leaving = self.of_kind(fmt.BACKWARD_END, fmt.UPDATE_END)
        outside = np.array([node.parent if node.line < 0 else number for number, node in enumerate(stacks.nodes)])
        running[leaving] = outside[self.site[leaving]]
        return running

    def _join_returns_to_a_statement(self, stacks: Stacks) -> None:
        """Python comes back to the first line of a call that spans several, and to a `with` as it ends."""
        marks = np.flatnonzero(self.kind[1:] == fmt.LINE) + 1
        pairs = stacks.line_node[self.node[marks - 1]] * len(stacks) + self.site[marks]
        distinct, which = np.unique(pairs, return_inverse=True)

        def returns(before: int, node: int) -> bool:
            old, new = stacks.nodes[before], stacks.nodes[node]
            if old.parent != new.parent or old.name != new.name or old.line <= new.line:
                return False
            left, reached = stacks.statement(before), stacks.statement(node)
            if left is None or reached is None:
                return False
            return left is reached or (type(reached.node).__name__ == "With" and reached in left.enclosing())

        again = np.array([returns(*divmod(pair, len(stacks))) for pair in distinct.tolist()], bool)
        self.kind[marks[again[which]]] = fmt.RESUME

    def _lags(self, recording: Recording, host_ns: np.ndarray) -> np.ndarray:
        if not self.has_device:
            return np.zeros(len(host_ns), np.float32)
        event_host, event_device = recording.events
        # The device's clock starts again from 0 when the recorder moves to another device.
        starts = np.flatnonzero(event_device == 0)[1:]
        pieces = zip(np.split(event_host, starts), np.split(event_device, starts), strict=True)
        lag = np.concatenate([clocks.lags(host, device) for host, device in pieces]) * 1e-9
        self.stamped[np.minimum(np.searchsorted(host_ns, event_host), len(host_ns) - 1)] = True
        # Between events, the last known lag holds: an event follows every long interval, but may not precede it.
        latest = np.searchsorted(event_host, host_ns, "right") - 1
        following = np.minimum(latest + 1, len(lag) - 1)
        held = np.minimum(lag[latest], lag[following] + np.abs(event_host[following] - host_ns) * 1e-9)
        return np.where(latest < 0, 0.0, held)

    def _own_time(self, recording: Recording, cost: np.ndarray) -> np.ndarray:
        own = (np.minimum(cost[:-1] & 0xFFFFFFFF, fmt.MAX_MARK_NS) + (cost[1:] >> 32)) * 1e-9
        own[self.brief[:-1]] += BRIEF_STEP_S
        for aside in recording.notes["aside"]:
            own[min(self.mark_before(aside["start"]), len(own) - 1)] += aside["ns"] * 1e-9
        return np.minimum(own, np.diff(self.at))


def _with_an_end(recording: Recording) -> np.ndarray:
    """A killed job has no last mark. Its last sign of life stands in."""
    marks = recording.marks
    if marks[1, -1] & fmt.KIND_MASK == fmt.END and marks.shape[1] > 1:
        return marks
    last = max(marks[0, -1], recording.samples[0].max(initial=0))
    ended = np.concatenate([marks, [[last], [fmt.END], [0]]], axis=1)
    if ended[1, -2] & fmt.KIND_MASK != fmt.PAUSE:
        ended[1, -2] &= ~fmt.TRACED  # later marks may have been lost, so the samples say more
    return ended
