"""Times the garbage collector's pauses."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterator
from functools import partial
from operator import neg
from time import perf_counter_ns

LONG_NS = 1_000_000


class Pauses:
    """The callback must run no Python code: a signal that arrived during the pause would be handled inside it, where
    the collector drops exceptions. Ctrl-C would then do nothing to a script that collects often.

    So it is `getattr(phases, phase, info)`, and reading either phase appends the time: negated for a start.
    """

    def __init__(self) -> None:
        self._times: deque[int] = deque(maxlen=20_000)
        self._began = 0
        clock = iter(perf_counter_ns, None)
        times = {"start": map(neg, clock), "stop": clock}
        phases = {phase: property(partial(next, map(self._times.append, each))) for phase, each in times.items()}
        self._callback = partial(getattr, type("Phases", (), phases)())

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def take_long(self) -> Iterator[tuple[int, int]]:
        """The end and the length of each long pause since the last call."""
        for _ in range(len(self._times)):
            time = self._times.popleft()
            if time > 0 and self._began and time - self._began > LONG_NS:
                yield time, time - self._began
            self._began = max(-time, 0)
