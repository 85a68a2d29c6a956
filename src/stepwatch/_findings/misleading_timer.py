from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.run import Run
from stepwatch._analyse.timers import Timer, find_timers
from stepwatch._analyse.waits import work_pending_at
from stepwatch._findings import common
from stepwatch._model import NOTE, PROBLEM, Finding, Place
from stepwatch._words import duration

KIND = "misleading-timer"
EXPLANATION = """\
A timer in your script shows a time that is out by a quarter or more.

`time.time()` reads the host's clock, and the GPU runs behind it. A timer *misses* work that is still queued when it
stops, and *inherits* work that was queued before it started. Around a first call, it also counts one-off costs such
as loading kernels. stepwatch finds your clock reads in the source, and compares them with the GPU's clock.

    with stepwatch.timer("forward") as t:
        y = model(x)
    print(t.true_s)

Or call `torch.cuda.synchronize()` before both clock reads, and leave out the first call. To compare two pieces of
code, use `stepwatch.bench`. Around a long loop the error is small, and stepwatch stays silent.
"""

WRONG = 0.25
MIN_ERROR_S = 300e-6
SYNC_FIX = "Use `with stepwatch.timer(...)`, or call `torch.cuda.synchronize()` before both clock reads."


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    found = [finding for timer in find_timers(run) if (finding := _judge(run, timer))]
    found.sort(key=lambda finding: -(finding.cost_s or 0))
    if others := sorted({finding.place.line for finding in found if finding.place and finding.place != found[0].place}):
        found[0].evidence += f" Other timers are out too: see line {', '.join(map(str, others))}."
    yield from found[:1]


def _judge(run: Run, timer: Timer) -> Finding | None:
    timeline = run.timeline
    shown = timeline.at[timer.ends] - timeline.at[timer.begins]
    true = timeline.true_at[timer.ends] - timeline.true_at[timer.begins]
    first_use = _first_use_s(run, timer)
    place = run.stacks.place_of(timer.file, timer.stop.line)
    later = slice(1, None) if len(shown) > 1 else slice(None)
    error = np.abs(shown - true)[later]
    if error.sum() >= WRONG * max(shown[later].sum(), true[later].sum()) and error.mean() > MIN_ERROR_S:
        inherits = shown[later].sum() > true[later].sum()
        cause = _queued_by(run, (timer.begins if inherits else timer.ends)[later])
        evidence = "It starts while the GPU is still busy with" if inherits else "It stops before the GPU has finished"
        evidence += f" {common.quote(cause)}" + (", and counts the wait." if inherits else ".")
        if len(shown) > 1 and first_use > WRONG * shown[0]:
            evidence += f" Its first reading, {duration(shown[0])}, is mostly one-off cost."
        title = f"Your timer shows {duration(shown[later].mean())}, and the code costs {duration(true[later].mean())}"
        return Finding(KIND, PROBLEM, title, evidence, SYNC_FIX, place, cause, float(error.sum()))
    holds_steps = np.diff(np.searchsorted(run.steps.ends, [timer.begins[0], timer.ends[0]]))[0] > 1
    stands_out = len(shown) == 1 or shown[0] > 2.5 * np.median(shown[1:])
    readings = run.costs.hits.sum(0)[timeline.site[timer.begins[0]]]  # with those that were not marked
    total = shown.sum() + max(readings - len(shown), 0) * np.median(shown[later])
    if first_use < max(WRONG * total, 15e-3) or holds_steps or not stands_out:
        return None
    # A timer that runs once may be there to time the set-up.
    level = PROBLEM if len(shown) > 1 or _repeated_elsewhere(run, timer) else NOTE
    return Finding(
        KIND,
        level,
        f"Your timer's first reading, {duration(shown[0])}, includes a one-off cost",
        f"About {duration(first_use)} of it is paid only on first use: starting libraries, loading kernels, "
        "allocating.",
        "Run the code once before you time it, or use `stepwatch.bench`, which reports the first call apart.",
        place,
        cost_s=first_use,
    )


def _first_use_s(run: Run, timer: Timer) -> float:
    """In the first reading: lines that were slower than later, and set-up that later readings skip."""
    timeline, first = run.timeline, np.arange(timer.begins[0], timer.ends[0])
    slower = {mark: s for mark, s in run.one_offs.by_mark.items() if first[0] <= mark <= first[-1]}
    if len(timer.begins) < 3 or not timeline.traced[timer.begins[1] : timer.ends[1]].all():
        return sum(slower.values())
    lines = run.stacks.line_node[timeline.node]
    depth = len(run.stacks.nodes[timeline.site[timer.begins[0]]].lines)
    # A function that is called only the first time, from a line that runs every time.
    later = set(lines[timer.begins[1] : timer.ends[1]].tolist())
    skipped = [
        mark
        for mark in first.tolist()[:5000]
        if lines[mark] not in later
        and mark not in slower
        and set(run.stacks.nodes[lines[mark]].lines[depth - 1 : -1]) & later
        and not run.roles.compute[timeline.node[mark]]
    ]
    return sum(slower.values()) + float(timeline.true[skipped].sum())


def _repeated_elsewhere(run: Run, timer: Timer) -> bool:
    """Whether the slow first use was of a line that runs again later, and faster."""
    inside = [mark for mark in run.one_offs.by_mark if timer.begins[0] <= mark < timer.ends[0]]
    return any(mark != run.one_offs.device_start for mark in inside) and timer.ends[0] - timer.begins[0] < 20


def _queued_by(run: Run, marks: np.ndarray) -> Place | None:
    return run.place(next(iter(work_pending_at(run.timeline, run.stacks, marks)), None))
