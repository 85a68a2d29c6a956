"""Sets of time, and events that lie inside each other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass
class Spans:
    """Sorted stretches of time that do not overlap, in nanoseconds."""

    start: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, start: np.ndarray, end: np.ndarray) -> Spans:
        if not len(start):
            return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        first = np.append(True, start[1:] > reach[:-1])
        return cls(start[first], reach[np.append(first[1:], True)])

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> Spans:
        return cls.of(rows["start"], rows["end"])

    @property
    def seconds(self) -> float:
        return float((self.end - self.start).sum()) * 1e-9

    def __or__(self, other: Spans) -> Spans:
        return Spans.of(np.append(self.start, other.start), np.append(self.end, other.end))

    def before(self, times: np.ndarray) -> np.ndarray:
        """How much of the set lies before each time."""
        if not len(self.start):
            return np.zeros(len(times), np.int64)
        total = np.cumsum(self.end - self.start)
        last = np.searchsorted(self.start, times, "right") - 1
        return np.where(last < 0, 0, total[last] - np.maximum(self.end[last] - times, 0))

    def within(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return self.before(end) - self.before(start)

    def shared_s(self, other: Spans) -> float:
        return float(self.within(other.start, other.end).sum()) * 1e-9


class Nest:
    """Events of several threads, sorted by start, each with the one that it lies inside."""

    def __init__(self, rows: np.ndarray) -> None:
        self.end, self._thread = rows["end"].copy(), rows["thread"].copy()
        self._order = np.argsort(self._thread, kind="stable")
        self._starts = rows["start"][self._order]
        self._threads = self._thread[self._order]
        parents: list[int] = []
        stack: list[tuple[int, int]] = []
        current = -1
        columns = (self._order.tolist(), self._threads.tolist(), self._starts.tolist(), self.end[self._order].tolist())
        for index, thread, start, end in zip(*columns, strict=True):
            if thread != current:
                stack, current = [], thread
            while stack and stack[-1][1] <= start:
                stack.pop()
            parents.append(stack[-1][0] if stack else -1)
            stack.append((index, end))
        self.parent = np.empty(len(rows), np.int32)
        self.parent[self._order] = parents

    def innermost(self, thread: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The innermost event under way in each thread at each time, or -1."""
        found = np.full(len(time), -1)
        for number in np.intersect1d(np.flatnonzero(np.bincount(thread)), self._threads):
            low, high = np.searchsorted(self._threads, [number, number + 1])
            asked = np.flatnonzero(thread == number)
            last = np.searchsorted(self._starts[low:high], time[asked], "right") - 1
            found[asked] = np.where(last < 0, -1, self._order[low + last])
        over = np.flatnonzero(found >= 0)
        while len(over := over[self.end[found[over]] < time[over]]):
            found[over] = self.parent[found[over]]
            over = over[found[over] >= 0]
        return found

    def outermost(self, chosen: np.ndarray) -> np.ndarray:
        """For each event, the outermost chosen one among itself and those around it, or -1."""
        found = np.where(chosen, np.arange(len(chosen)), -1)
        above = self.parent.copy()
        while len(inner := np.flatnonzero(above >= 0)):  # the reach doubles with each round
            further = found[above[inner]]
            found[inner] = np.where(further >= 0, further, found[inner])
            above[inner] = above[above[inner]]
        return found
