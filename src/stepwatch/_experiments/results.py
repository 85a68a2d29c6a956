"""What `bench` returns. Printing one gives its table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from stepwatch._experiments import statistics
from stepwatch._words import duration, size


class Text(str):
    """Shows as it prints, also as a notebook cell's value."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(repr=False)
class Timing:
    name: str
    median_s: float  # what a call costs in a loop: the longer of its host and its device time
    interval_s: tuple[float, float]
    first_s: float
    host_s: float
    device_s: float | None
    forward_s: float | None
    backward_s: float | None
    peak_bytes: int | None
    calls: int
    warmup_calls: int
    steady: bool
    warnings: list[str]
    _explanation: str = field(default="", compare=False)

    def explain(self) -> str:
        """What the first call did that later ones do not."""
        return Text("\n".join([self._explanation, *(w for w in self.warnings if "autocast" in w)]))

    def __repr__(self) -> str:
        return "\n".join([_table([self]), *(f"Warning: {warning}" for warning in self.warnings)])


class Comparison(Mapping[str, Timing]):
    def __init__(
        self, timings: dict[str, Timing], fastest: str | None, warnings: list[str], times: dict[str, np.ndarray]
    ) -> None:
        self._timings, self._times = timings, times
        self.fastest = fastest
        self.warnings = warnings + list(dict.fromkeys(w for timing in timings.values() for w in timing.warnings))

    def __getitem__(self, name: str) -> Timing:
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def explain(self) -> str:
        return Text("\n\n".join(f"{name}: {timing.explain()}" for name, timing in self.items()))

    def __repr__(self) -> str:
        lines = [_table(list(self.values()))]
        if len(self) > 1:
            best, second = sorted(self, key=lambda name: self[name].median_s)[:2]
            low, high = statistics.median_interval(self._times[second] / self._times[best])
            verdict = f"{best} is the fastest" if self.fastest else "No winner is established"
            lines.append(f"{verdict}: {second} takes {low:.2f} to {high:.2f} times as long as {best}.")
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


def _table(timings: list[Timing]) -> str:
    from stepwatch._render.terminal import plain_table

    columns = {"": [str(t.name) for t in timings], "median": [duration(t.median_s) for t in timings]}
    columns["95% interval"] = [f"{duration(t.interval_s[0])} to {duration(t.interval_s[1])}" for t in timings]
    optional = ["device_s", "host_s"] * any(t.device_s is not None for t in timings) + ["forward_s", "backward_s"] * (
        timings[0].forward_s is not None
    )
    columns.update({name.removesuffix("_s"): [duration(getattr(t, name)) for t in timings] for name in optional})
    columns["first call"] = [duration(t.first_s) for t in timings]
    columns["peak memory"] = [size(t.peak_bytes) for t in timings]
    return plain_table(zip(*columns.values(), strict=True), list(columns), left=(0,))
