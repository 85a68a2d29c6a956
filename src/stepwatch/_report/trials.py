"""Trials side by side, and why the first differs from the rest."""

from __future__ import annotations

import ast

import numpy as np

from stepwatch import _format as fmt
from stepwatch import _model as model
from stepwatch._analyse.growth import split_path
from stepwatch._analyse.run import Run
from stepwatch._analyse.source import Statement
from stepwatch._analyse.trials import Trial
from stepwatch._words import duration, listing


def table(run: Run) -> list[model.Trial]:
    rows = []
    for trial in run.trials:
        steady = run.steady_in(trial) if trial.steps else None
        sizes = [note["leaf_parameters"] for note in run.notes_during("check", trial)]
        rows.append(
            model.Trial(
                steps=run.step_count or 0 if run.steps.signal == "loop" else trial.steps,
                wall_s=_wall_s(run, trial),
                epochs=trial.epochs,
                samples=trial.samples,
                step_s=steady.typical_s or float(np.median(run.step_times[trial.first : trial.stop]))
                if steady
                else None,
                parameters=max(sizes, default=0) or None,
                warmup_s=steady.excess_s if steady else None,
            )
        )
    return rows


def _wall_s(run: Run, trial: Trial) -> float:
    return float(run.timeline.true_at[trial.end] - run.timeline.true_at[trial.begin])


def summary(run: Run) -> str | None:
    """Splits the gap between the first trial and the mean of the others into three parts that add up to it."""
    if len(run.trials) < 2:
        return None
    rows = table(run)
    first, later = rows[0], rows[1:]
    later_s, later_steps = float(np.mean([row.wall_s for row in later])), np.mean([row.steps for row in later])
    gap = first.wall_s - later_s
    if abs(gap) < 0.15 * max(first.wall_s, later_s):
        return "The first trial took about as long as the others."
    warmup = (first.warmup_s or 0) - np.mean([row.warmup_s or 0 for row in later])
    steps = (first.steps - later_steps) * (first.wall_s - (first.warmup_s or 0)) / first.steps
    speed = gap - warmup - steps
    parts = [
        (steps, f"they ran {'fewer' if steps > 0 else 'more'} steps"),
        (speed, f"their steps were {'faster' if speed > 0 else 'slower'}"),
        (warmup, "of warm-up"),
    ]
    large = [(s, why) for s, why in sorted(parts, key=lambda part: -abs(part[0])) if abs(s) > 0.05 * abs(gap)]
    reasons = [f"{duration(abs(s))} because {why}" for s, why in large if s * gap > 0]
    against = [f"{duration(abs(s))} because {why}" for s, why in large if s * gap < 0]
    text = f"The later trials took {duration(abs(gap))} {'less' if gap > 0 else 'more'} than the first: "
    text += listing(reasons) + (f", offset by {listing(against)}." if against else ".")
    return text + (" Warm-up cannot explain the difference." if gap > 0 and warmup < gap / 2 else "")


def _set_after(loop: Statement, name: str) -> bool:
    return any(s.line > loop.line and s.scope == loop.scope and name in s.writes for s in loop.source.statements)


def epochs(run: Run) -> int | None:
    """Passes over the loader. Without one, rounds of the loop around the steps' loop, if they can be counted."""
    counted = [trial.epochs for trial in run.trials if trial.epochs]
    if counted or len(run.trials) != 1:
        return sum(counted) or None
    loops = [loop for statement in run.step_stack for loop in reversed(statement.loops)]
    if len(loops) < 2 or not isinstance(outer := loops[-2].node, ast.For):
        return None
    if not (isinstance(outer.iter, ast.Call) and "range" in loops[-2].calls and isinstance(outer.target, ast.Name)):
        return None
    wanted = (loops[-2].scope, outer.target.id)
    seen = [
        (s["why"], e.get("value"))
        for s in run.notes["survey"]
        if run.timeline.seconds(s["t"]) > run.loop_span[0]
        for p, e in s["entries"].items()
        if split_path(p)[1:] == wanted
    ]
    if seen and seen[-1][0] == "end" and len(outer.iter.args) < 3 and all(isinstance(v, int) for _, v in seen):
        values = [value for _, value in seen]
        if values == sorted(values) and len(values) > 1 and not _set_after(loops[-2], outer.target.id):
            return values[-1] - values[0] + 1
    lines = run.timeline.known
    if run.timeline.traced[run.steps.begins[0] : run.steps.ends[-1]].all():
        first = run.stacks.where(
            lambda node: run.stacks.nodes[node].line >= 0 and run.stacks.statement(node) is loops[-2]
        )
        return int((first[run.timeline.site[lines]] & (run.timeline.kind[lines] == fmt.LINE)).sum()) - 1
    return None
