from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.growth import growing_variables
from stepwatch._analyse.run import Run
from stepwatch._analyse.steady import BLOCKS, block_medians, trend
from stepwatch._analyse.trials import Trial
from stepwatch._findings import common
from stepwatch._model import NOTE, Finding
from stepwatch._words import duration, listing

KIND = "slowdown"
EXPLANATION = """\
Steps get slower as the run goes on.

Something grows with every step and is gone through again each time: hooks that are registered and never removed, a
graph kept by `retain_graph=True`, a list or a tensor that is concatenated again and again. stepwatch compares early
and late steps line by line, and looks for a variable that grows.

    handle = layer.register_forward_hook(track)     # once, before the loop

If all lines slow down alike, the machine is the likelier cause: heat, or another job. If your inputs grow on purpose,
there is nothing to fix.
"""

SLOWER = 1.4


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    if common.has_problem(earlier, "denormals", "recompile"):
        return
    slowed = [(trial, found) for trial in run.trials if (found := _rise(run, trial))]
    if not slowed:
        return
    trial, (first_s, last_s, _) = max(slowed, key=lambda item: item[1][2])
    saves = sum(found[2] for _, found in slowed)
    if not common.worth_saying(run, saves):
        return
    early, late = _early_and_late(run, trial)
    growth = np.maximum(late - early, 0)
    line = run.top_line(growth > 0, growth)
    nodes = run.stacks.on_line(line) if line else growth > np.inf
    # A busy or hot machine slows every line alike.
    rest = late[~nodes].sum() / max(early[~nodes].sum(), 1e-12)
    stands_out = bool(line) and late[nodes].sum() > 1.5 * max(rest, 1) * early[nodes].sum()
    place, cause = run.place(line), None
    evidence = f"A step took {duration(first_s)} at the start and {duration(last_s)} at the end."
    fix = (
        "Find what this line goes through that grows with each step, and bound it. If inputs grow on purpose, leave it."
    )
    variables = growing_variables(run)
    statement = line and run.statement(line)
    used = {name.rpartition(".")[2] for name in statement.reads} if statement else set()
    hooks = next((v for v in variables if v.measure == "hooks"), None)
    graph = next((v for v in variables if v.measure == "graph"), None)
    items = next((v for v in variables if v.name.rpartition(".")[2] in used and v.place), None)
    if hooks:
        evidence += (
            f" The hooks on `{hooks.name}` grew from {hooks.first:,} to {hooks.last:,}, and each runs in every step."
        )
        fix = "Register the hook once, before the loop, or call `.remove()` on the handle that it returns."
        place, cause = hooks.place or place, place
    elif graph and run.roles.compute[nodes].any():
        evidence += f" The autograd graph behind `{graph.name}` keeps growing, and backward() goes through all of it."
        fix = f"Cut the graph in each step: `{graph.name} = {graph.name}.detach()`, and drop `retain_graph=True`."
        cause = graph.place
    elif items:
        evidence += f" This line uses `{items.name}`, which grew from {items.first:,} to {items.last:,} items."
        fix = f"Do not go through all of `{items.name}` in each step: keep a running value, or do it once at the end."
        cause = items.place
    elif not stands_out:
        reasons = run.throttling
        evidence += " No single line stands out" + (
            f", and the GPU was slowed by {listing(reasons)}." if reasons else "."
        )
        fix = "Check whether the inputs grow, and whether the machine is hot or shared with other jobs."
        yield Finding(KIND, NOTE, "Steps get slower over time", evidence, fix, cost_s=saves)
        return
    explained = growth > 0.1 * growth.sum()
    level = common.severity(run, saves)
    yield Finding(KIND, level, "Steps get slower over time", evidence, fix, place, cause, saves, saves, explained)


def _rise(run: Run, trial: Trial) -> tuple[float, float, float] | None:
    """The first and the last step time, and what the rise between them cost."""
    times = run.step_times[trial.first : trial.stop][max(run.steady_in(trial).warmup, 1) :]
    if len(times) < 3 * BLOCKS:
        return None
    levels = block_medians(times)
    if trend(levels) < 0.75 or levels[-1] < SLOWER * levels[0] or levels[-2] < 1.25 * levels[1]:
        return None
    first = float(np.median(times[: max(len(times) // 30, 3)]))
    steps = (run.step_count or 0) if run.steps.signal == "loop" else len(times)
    return first, float(levels[-1]), float(levels.mean() - first) * steps


def _early_and_late(run: Run, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """Each node's true time for one step, in the first and in the last part of the trial."""
    timeline, steps = run.timeline, run.steps
    numbers = np.arange(trial.first + max(run.steady_in(trial).warmup, 1), trial.stop)
    begins, ends = (np.searchsorted(timeline.known, marks[numbers]) for marks in (steps.begins, steps.ends))
    marked = numbers[ends - begins == (steps.ends - steps.begins)[numbers]]

    def profile(part: np.ndarray) -> np.ndarray:
        seen = part[np.isin(part, marked)][:200]
        if len(seen) >= 2:
            intervals = np.concatenate([np.arange(steps.begins[k], steps.ends[k]) for k in seen])
            mix = np.bincount(timeline.node[intervals], timeline.true[intervals], len(run.stacks))
        else:
            window = (timeline.sample_at > timeline.at[steps.begins[part[0]]]) & (
                timeline.sample_at < timeline.at[steps.ends[part[-1]]]
            )
            mix = np.bincount(timeline.sample_node[window], minlength=len(run.stacks)).astype(float)
        by_line = np.bincount(run.stacks.line_node, mix, len(run.stacks))
        return by_line * np.median(run.step_times[part]) / max(mix.sum(), 1e-12)

    return profile(numbers[: len(numbers) // 4]), profile(numbers[len(numbers) // 2 :])
