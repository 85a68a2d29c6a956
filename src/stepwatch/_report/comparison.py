"""Two sets of runs, side by side. The steps of one run are not independent, so each run counts once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from stepwatch._errors import InputError
from stepwatch._model import PROBLEM, SCHEMA, Report, plain

# With one run on a side, nothing shows how much runs vary. This much is common on a shared machine.
ASSUMED_SPREAD = 0.06
MAX_LINES = 6
SAME_LENGTH = 0.9  # of the other side's steps. Runs that stop by the clock differ a little


@dataclass
class Change:
    name: str
    before_s: float
    after_s: float
    code: str | None = None


@dataclass
class Comparison:
    before_s: float
    after_s: float
    change_pct: float
    interval_pct: tuple[float, float]
    verdict: str  # "slower", "faster" or "inconclusive"
    runs: tuple[int, int]
    regression: bool = False
    phases: list[Change] = field(default_factory=list)
    lines: list[Change] = field(default_factory=list)
    findings_new: list[str] = field(default_factory=list)
    findings_gone: list[str] = field(default_factory=list)
    settings: dict[str, list[Any]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)  # the runs that crashed or were cut short

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **plain(self)}


def compare(before: Sequence[Report], after: Sequence[Report], fail_above_pct: float | None = None) -> Comparison:
    from scipy.special import stdtrit

    if len({report.source for report in [*before, *after]}) > 1:
        raise InputError("cannot compare a run with a trace: the profiler slows the steps that it records.")
    unfinished = _unfinished("Before", before) + _unfinished("After", after)
    by_step = all(report.steps for report in [*before, *after])
    if not by_step and any(report.steps for report in [*before, *after]):
        raise InputError(" ".join(["cannot compare these: some have steps, and some have none.", *unfinished]))
    sides = [[_steady_times(report) if by_step else _whole_time(report) for report in side] for side in (before, after)]
    levels = [np.log([times.mean() for times in side]) for side in sides]
    (variance_a, freedom_a), (variance_b, freedom_b) = (
        _variance(side, level) for side, level in zip(sides, levels, strict=True)
    )
    variance = variance_a + variance_b
    freedom = variance**2 / (variance_a**2 / freedom_a + variance_b**2 / freedom_b)  # Welch's
    half, change = float(stdtrit(freedom, 0.975)) * math.sqrt(variance), float(levels[1].mean() - levels[0].mean())
    low, middle, high = (100 * math.expm1(min(value, 50)) for value in (change - half, change, change + half))
    verdict = "slower" if low > 0 else "faster" if high < 0 else "inconclusive"
    before_s, after_s = (math.exp(level.mean()) for level in levels)
    result = Comparison(before_s, after_s, middle, (low, high), verdict, (len(before), len(after)))
    result.regression = fail_above_pct is not None and verdict == "slower" and middle > fail_above_pct
    result.unfinished = unfinished
    result.phases = _changes(before, after, _phases, result)
    result.lines = _line_changes(before, after, result)
    old, new = _problems(before), _problems(after)
    result.findings_new, result.findings_gone = (
        [new[k] for k in new if k not in old],
        [old[k] for k in old if k not in new],
    )
    names = dict.fromkeys([*before[0].settings, *after[0].settings])
    pairs = {name: [before[0].settings.get(name), after[0].settings.get(name)] for name in names}
    result.settings = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    if min(result.runs) == 1:
        result.notices.append(
            f"With one run on a side, runs are assumed to vary by {ASSUMED_SPREAD:.0%}. For a tighter answer, "
            "record three or more of each, in turn."
        )
    if not by_step:
        result.notices.append("No steps were found, so the whole time past start-up is compared.")
    elif any(report.step_time.steady_s is None for report in [*before, *after]):
        result.notices.append("Not every run reached a steady state, so its mean step is used.")
    fewer, more = sorted(min(report.steps or 0 for report in side) for side in (before, after))
    if fewer < SAME_LENGTH * more:
        # A crash in a thread, or one whose exit code a shell has dropped, shows in nothing else.
        result.notices.append(f"One side stopped after {fewer:,} steps, and the other after {more:,}. Did both finish?")
    if "batch_size" in result.settings:
        result.notices.append("The batch size differs, so a step is not the same work on both sides.")
    return result


def _unfinished(label: str, side: Sequence[Report]) -> list[str]:
    return [
        f"{label}{f', run {number}' if len(side) > 1 else ''}: {sentence}"
        for number, report in enumerate(side, 1)
        for sentence in report._detail.unfinished
    ]


def _steady_times(report: Report) -> np.ndarray:
    times, profiled = report._detail.step_times, report._detail.profiled
    if profiled is not None and not profiled.all():
        times = times[~profiled]
    return np.maximum(times[min(max(report.step_time.warmup_steps or 0, 1), len(times) - 1) :], 1e-9)


def _whole_time(report: Report) -> np.ndarray:
    if report.source == "gpu-log" or not report.wall_s:
        raise InputError(f"cannot compare {report.name}: it has no times of steps or of work.")
    return np.array([max(report.wall_s - (report.phases or {}).get("startup_s", 0), 1e-9)])


def _variance(side: list[np.ndarray], levels: np.ndarray) -> tuple[float, float]:
    """Of the side's mean logarithm, with its degrees of freedom."""
    if len(side) > 1:
        return max(float(levels.var(ddof=1)), 0.002**2) / len(side), len(side) - 1
    blocks = np.array([block.mean() for block in np.array_split(side[0], min(len(side[0]), 6))])
    within = float(blocks.var(ddof=1) / blocks.mean() ** 2 / len(blocks)) if len(blocks) > 1 else 0.0
    return within + ASSUMED_SPREAD**2, 30


def _phases(report: Report) -> dict[str, float]:
    parts = report.phases or {"busy_s": report.device.busy_s or 0.0, **(report.idle or {})}
    return {name: s / (report.steps or 1) for name, s in parts.items() if name not in ("startup_s", "first_use_s")}


def _changes(
    before: Sequence[Report], after: Sequence[Report], of: Callable[[Report], dict[Any, float]], result: Comparison
) -> list[Change]:
    sides = [[of(report) for report in side] for side in (before, after)]
    keys = dict.fromkeys(key for side in sides for values in side for key in values)
    means = [{key: float(np.mean([values.get(key, 0.0) for values in side])) for key in keys} for side in sides]
    found = [Change(key, means[0][key], means[1][key]) for key in keys]
    least = max(0.05 * abs(result.after_s - result.before_s), 0.01 * result.before_s)
    return sorted((c for c in found if abs(c.after_s - c.before_s) > least), key=lambda c: -abs(c.after_s - c.before_s))


def _line_changes(before: Sequence[Report], after: Sequence[Report], result: Comparison) -> list[Change]:
    """Lines are matched by their text, so that they may move. The files of single scripts may be renamed too."""
    labels: dict[tuple[str, str], str] = {}

    def lines(report: Report) -> dict[tuple[str, str], float]:
        found: Counter[tuple[str, str]] = Counter()
        for line in report.lines:
            key = (
                "" if line.file == report.name else PurePath(line.file).name,
                "".join((line.code or str(line.line)).split()),
            )
            found[key] += report._detail.step_lines.get((line.file, line.line), 0.0)  # type: ignore[assignment]
            labels[key] = f"{line.file}:{line.line}\n{line.code or ''}"
        return dict(found)

    changes = _changes(before, after, lines, result)[:MAX_LINES]
    for change in changes:
        change.name, change.code = labels[change.name].rsplit("\n", 1)  # type: ignore[index]
    return changes


def _problems(side: Sequence[Report]) -> dict[tuple[str, str | None], str]:
    """The problems that most of a side's runs have."""
    found = [
        ((f.kind, f.place.code if f.place else None), f"{f.kind}{f' at {f.place}' if f.place else ''}")
        for report in side
        for f in report.findings
        if f.severity == PROBLEM
    ]
    counts = Counter(key for key, _ in found)
    return {key: text for key, text in found if counts[key] > len(side) / 2}
