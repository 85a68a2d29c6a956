"""A run as spans on a host lane and a device lane."""

from __future__ import annotations

import numpy as np

from stepwatch._analyse.run import Run
from stepwatch._analyse.timeline import NO_LAG_S
from stepwatch._model import Span

ROLE_NAMES = ("input", "forward", "backward", "optimizer", "evaluation", "other")
MAX_STEP_SPANS = 400
MAX_SPANS = 300_000


def typical_step(run: Run) -> tuple[list[Span], list[tuple[int, int]]]:
    """The marked step whose time is nearest the median, and which of its spans wait for which."""
    timeline, steps = run.timeline, run.steps
    marked = np.flatnonzero(
        np.diff(np.searchsorted(timeline.known, [steps.begins, steps.ends]), axis=0)[0] == steps.ends - steps.begins
    )
    if not len(marked):
        return [], []
    step = marked[np.abs(run.step_times[marked] - np.median(run.step_times)).argmin()]
    begin, end = int(steps.begins[step]), int(steps.ends[step])
    origin = timeline.at[begin]
    host = _spans(run, np.arange(begin, end), "host", timeline.at - origin)[:MAX_STEP_SPANS]
    if not timeline.has_device:
        return [span for span, _ in host], []
    # The device is still at earlier work when the step begins. If it is many steps behind, show this step's work alone.
    first = max(int(np.searchsorted(timeline.true_at, origin, "right")) - 1, 0)
    queued = np.arange(first if begin - first <= 2 * (end - begin) else begin, end)
    device = _spans(run, _with_work(run, queued), "device", timeline.true_at - origin)[:MAX_STEP_SPANS]
    waiting = {int(interval) for wait in run.waits for interval in wait.intervals}
    arrows = []
    for index, (span, intervals) in enumerate(host):
        if waiting.intersection(intervals):
            span.role = "wait"
            causes = [
                (other.length_s, n)
                for n, (other, _) in enumerate(device)
                if other.start_s + other.length_s > span.start_s and other.start_s < span.start_s + span.length_s
            ]
            arrows += [(index, len(host) + n) for _, n in sorted(causes, reverse=True)[:2]]
    return [span for span, _ in host + device], arrows


def all_spans(run: Run) -> list[Span]:
    timeline, known = run.timeline, run.timeline.known[:MAX_SPANS]
    spans = [span for span, _ in _spans(run, known, "host", timeline.at)]
    if timeline.has_device:
        spans += [span for span, _ in _spans(run, _with_work(run, known), "device", timeline.true_at)]
    edges = zip(timeline.true_at[run.steps.begins[:MAX_SPANS]], timeline.true_at[run.steps.ends], strict=False)
    return spans + [Span("steps", f"step {n}", float(a), float(b - a)) for n, (a, b) in enumerate(edges, 1)]


def _with_work(run: Run, intervals: np.ndarray) -> np.ndarray:
    """A line that left nothing queued only let the device's clock run on."""
    return intervals[(run.timeline.lag[intervals + 1] > NO_LAG_S) & (run.timeline.true[intervals] > NO_LAG_S / 5)]


def _spans(run: Run, intervals: np.ndarray, lane: str, clock: np.ndarray) -> list[tuple[Span, list[int]]]:
    """Neighbouring intervals of one line make one span."""
    found: list[tuple[Span, list[int]]] = []
    for interval in intervals.tolist():
        node = run.timeline.node[interval]
        place = run.stacks.place(node)
        name = f"{place}  {place.code or ''}" if place else "library code"
        if found and found[-1][0].name == name and found[-1][1][-1] == interval - 1:
            found[-1][0].length_s = float(clock[interval + 1] - found[-1][0].start_s)
            found[-1][1].append(interval)
        else:
            length = float(clock[interval + 1] - clock[interval])
            found.append(
                (Span(lane, name, float(clock[interval]), length, ROLE_NAMES[run.roles.role[node]]), [interval])
            )
    return found
