"""Counts steps as they run, for `--steps`, `--ops` and the surveys. The report counts them again, from the marks."""

from __future__ import annotations

from collections.abc import Callable

# Without an optimizer, steps are counted by the best signal there is.
BY_FETCH, BY_BACKWARD, BY_UPDATE, BY_HAND = range(4)
MOST_ACCUMULATED = 64


class Steps:
    def __init__(self, calls_in_source: set[str]) -> None:
        self.count = 0
        self.counted_by = BY_FETCH
        self.listeners: list[Callable[[int], None]] = []  # each is given the number of steps that are done
        self._calls_in_source = calls_in_source

    def add(self, signal: int) -> None:
        if signal > self.counted_by:
            self.counted_by, self.count = signal, 0
        self.count += 1

    def tell_listeners(self, update_expected: bool) -> None:
        if not self._better_signal_expected(update_expected):
            for listener in self.listeners[:]:
                listener(self.count - (self.counted_by < BY_UPDATE))  # the others are counted as they begin

    def _better_signal_expected(self, update_expected: bool) -> bool:
        """A pass that finds the data's mean, or the first of many accumulated batches, is not yet a step."""
        if self.counted_by < BY_HAND and "stepwatch.step(" in self._calls_in_source:
            return True
        if self.counted_by == BY_FETCH:
            return bool(self._calls_in_source)
        return self.counted_by == BY_BACKWARD and update_expected and self.count < MOST_ACCUMULATED
