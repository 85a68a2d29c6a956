from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._analyse.stacks import Line
from stepwatch._analyse.timeline import NO_LAG_S
from stepwatch._analyse.trace.profile import Profile
from stepwatch._findings import common
from stepwatch._model import NOTE, Finding
from stepwatch._words import count, duration, percent

KIND = "launch-bound"
EXPLANATION = """\
The operations are so small that the GPU finishes each before Python has launched the next.

Every operation costs the host some microseconds, whatever its size. stepwatch sees that the model's lines end with
nothing left in the GPU's queue. In a profiler trace, it sees kernels start as soon as they are launched.

Do more in each operation: replace a Python loop by one call on the whole tensor, or use a larger batch.

    y = layer(x)        # in place of torch.stack([layer(x[:, i]) for i in range(n)], 1)

Otherwise try `torch.compile(model, mode="reduce-overhead")`, which replays the launches as a CUDA graph. A very small
model can be faster on the CPU. The saving is an upper bound: it assumes that the GPU is then kept busy.
"""

MANY_ROUNDS = 12
TINY_S = 60e-6
LONG_WAIT_S = 1e-3  # a line that queues large work and waits for it also leaves the queue empty
LARGER = (
    'Use a larger batch, or `torch.compile(model, mode="reduce-overhead")`. '
    "A very small model may be faster on the CPU."
)


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    if common.has_problem(earlier, "debug-mode", "recompile") or not run.step_count:
        return
    free = ~common.explained(run, earlier)
    compute = (run.roles.compute | (run.roles.role == roles.EVALUATION) | _tensor_loops(run)) & free
    looped = _inner_loop(run, compute)
    if not run.on_device:
        yield from _on_the_cpu(run, compute, looped)
        return
    timeline, intervals = run.timeline, run.steady_intervals
    intervals = intervals[compute[timeline.node[intervals]]]
    starved = intervals[(timeline.lag[intervals] < NO_LAG_S) & (timeline.lag[intervals + 1] < NO_LAG_S)]
    starved = starved[~run.stacks.blocking[timeline.node[starved]] | (timeline.host[starved] < LONG_WAIT_S)]
    share = timeline.true[starved].sum() / max(timeline.true[intervals].sum(), 1e-12)
    cost = float(share * run.true[compute].sum())
    # Lines also end with an empty queue if they wait inside a library, or if their work is on another stream.
    if share < 0.6 or cost < 0.25 * run.past_startup_s or (run.utilisation or 0) > 70:
        return
    if run.utilisation is None and (run.notes["side_stream"] or run.settings.get("device") is None and not looped):
        return
    saves = None if run.utilisation is None else cost * (1 - run.utilisation / 100)
    evidence = f"In {percent(share)} of the model's time, the GPU's queue was empty as each line began and ended."
    if run.utilisation is not None:
        evidence += f" Its utilisation was {run.utilisation:.0f}%."
    if looped:
        evidence += f" This line runs {count(looped[1], 'time')} in each step."
    yield Finding(
        KIND,
        common.severity(run, saves or cost),
        "The operations are too small to keep the GPU busy",
        evidence,
        "Replace the Python loop by one operation on the whole tensor." if looped else LARGER,
        run.place(
            looped[0] if looped else run.top_line(compute & (run.roles.role == roles.FORWARD)) or run.top_line(compute)
        ),
        cost_s=cost,
        saves_s=saves,
        _nodes=compute,
    )


def _tensor_loops(run: Run) -> np.ndarray:
    """In a script with no model, any line that calls nothing but torch may be the computation."""
    if run.roles.compute.any():
        return np.zeros(len(run.stacks), bool)
    plain = run.stacks.running(lambda statement: statement.packages <= {"torch"} and not statement.blocks)
    return plain & ~run.fetching & ~run.stacks.tagged(fmt.IMPORT_TAG)


def _inner_loop(run: Run, compute: np.ndarray) -> tuple[Line, float] | None:
    """The costliest line that runs many times in each step, and how many."""
    rounds = run.stacks.by_line(run.hits)
    for line, seconds in run.stacks.by_line(run.true * compute).items():
        each_step = rounds.get(line, 0) / (run.step_count or 1)
        if each_step >= MANY_ROUNDS and seconds > 0.05 * run.true[compute].sum():
            return line, each_step
    return None


def _on_the_cpu(run: Run, compute: np.ndarray, looped: tuple[Line, float] | None) -> Iterator[Finding]:
    if looped is None:
        return
    line, each_step = looped
    seconds = float(run.true[run.stacks.on_line(line)].sum())
    each = seconds / (each_step * (run.step_count or 1))
    if each < TINY_S and seconds > 0.2 * run.past_startup_s:
        yield Finding(
            KIND,
            NOTE,
            "A Python loop runs many tiny operations",
            f"This line runs {count(each_step, 'time')} in each step, for {duration(each)} each: "
            "mostly the cost of a call.",
            "If the rounds do not depend on each other, replace the loop by one operation on the whole tensor.",
            run.place(line),
            cost_s=seconds,
        )


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    stalls = sum(finding.saves_s or 0 for finding in earlier if finding.kind == "sync-stall")
    seconds = profile.idle_s("launching_s") - stalls
    if len(profile.work) < 10 or seconds < 0.1 * profile.past_startup_s:
        return
    ending = np.searchsorted(profile.work["start"], profile.gaps[0].end[:-1])
    operator = profile.costliest(profile.work_operator[ending], profile.idle["launching_s"][:-1])
    typical = float(np.median(profile.work["end"] - profile.work["start"])) * 1e-9
    evidence = (
        f"The GPU idled for {duration(seconds)} in short gaps, waiting for the next launch. A typical kernel ran "
    )
    evidence += f"for {duration(typical)}." + (
        f" The most gaps come before {profile.describe(operator)}." if operator >= 0 else ""
    )
    # The profiler itself slows the host, so the bar is higher than for a run.
    level = common.severity(profile, seconds, 0.25)
    title = "The operations are too small to keep the GPU busy"
    yield Finding(KIND, level, title, evidence, LARGER, profile.origins.place(operator), None, seconds, seconds)
