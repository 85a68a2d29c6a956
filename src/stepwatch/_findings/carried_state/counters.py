"""A stopper's or a trainer's counter that decides when a trial ends, and is not reset for the next."""

from __future__ import annotations

import ast
from typing import Any

from stepwatch._analyse.growth import split_path
from stepwatch._analyse.run import Run
from stepwatch._analyse.source import Statement
from stepwatch._findings import common
from stepwatch._findings.carried_state import surveys
from stepwatch._model import Finding

FEWER = 0.85


def inherited_counter(run: Run) -> Finding | None:
    trials = run.trials
    starts = [surveys.at_start(run, trial) for trial in trials]
    if len(trials) < 2 or not starts[0] or not any(starts[1:]) or not _later_trials_are_shorter(run):
        return None
    deciding = _deciding_names(run)
    found: list[tuple[str, list[Any], Statement | None]] = []
    for path, entry in starts[0]["entries"].items():
        seen = [start["entries"].get(path, {}) for start in starts if start]
        values = [other.get("value", other.get("len")) for other in seen if other.get("owner") == entry.get("owner")]
        if not ("value" in entry or "len" in entry) or len(values) < 2 or all(v == values[0] for v in values[1:]):
            continue
        if "len" in entry and any(other.get("id") != entry["id"] for other in seen):
            continue
        aliases = _aliases(run, path, entry)
        test = next((s for name, s in deciding if any(_refers_to(name, s, alias) for alias in aliases)), None)
        if _changes_within_a_trial(run, path) and (
            _not_set_afresh(path, test) if test else _framework_state(run, path)
        ):
            found.append((path, values, test))
    if not found:
        return None
    found.sort(
        key=lambda item: (not any(isinstance(v, (float, str)) for v in item[1]), split_path(item[0])[1] != "<module>")
    )
    path, values, test = found[0]
    name = split_path(path)[2]
    root = name.partition(".")[0].partition("[")[0]
    made = next(
        filter(None, (surveys.made_at(run, alias) for alias in _aliases(run, path, starts[0]["entries"][path])[::-1])),
        None,
    )
    decides = run.stacks.place_of_statement(test) if test else None
    return surveys.finding(
        f"Later trials inherit `{root}` from the first, and stop early",
        f"At the start of each trial, `{name}` was {surveys.shown(values)}. "
        + (f"It decides when training ends, at {common.quote(decides)}. " if decides else "")
        + f"The trials ran {surveys.step_counts(run)} steps, so their results cannot be compared.",
        f"Build `{root}` inside the loop over trials, so that each starts afresh. "
        "The later trials will then take longer.",
        made or decides,
        decides,
    )


def _later_trials_are_shorter(run: Run) -> bool:
    first, *later = [trial.epochs if run.trials[0].epochs and trial.epochs else trial.steps for trial in run.trials]
    return min(later) < FEWER * first


def _changes_within_a_trial(run: Run, path: str) -> bool:
    """A setting changes between trials. State changes during them."""
    for trial in run.trials:
        seen = [s["entries"][path] for s in surveys.during(run, "survey", trial) if path in s["entries"]]
        if any(entry != seen[0] for entry in seen):
            return True
    return False


def _aliases(run: Run, path: str, entry: surveys.Entry) -> list[str]:
    """The path, and the other names of the object that holds it."""
    attribute = split_path(path)[2].rpartition(".")[2]
    start = surveys.at_start(run, run.trials[0])
    holders = [p for p, e in start["entries"].items() if e.get("id") == entry.get("owner", -1)] if start else []
    return [path, *(f"{holder}.{attribute}" for holder in holders if "." in split_path(path)[2])]


def _refers_to(name: str, test: Statement, path: str) -> bool:
    _, function, variable = split_path(path)
    variable = variable.partition("[")[0]
    return function in (test.scope, "<module>") and (variable == name or variable.startswith(name + "."))


def _deciding_names(run: Run) -> list[tuple[str, Statement]]:
    """The names on which the end of a loop around the steps depends, each with the statement that tests it."""
    found = []
    for statement in run.step_stack:
        for loop in statement.loops:
            body = list(loop.inside())
            exits = [
                s
                for s in body
                if isinstance(s.node, ast.Return) or (isinstance(s.node, ast.Break) and s.loops[0] is loop)
            ]
            tests = [loop, *(t for s in exits for t in s.enclosing() if t in body)]
            for test in tests:
                names = _specific(test)
                for _ in range(3):  # `bad += 1` under `if loss > best` makes the end depend on `best`
                    setters = [s for s in body if s.writes & names and not s.is_loop]
                    names |= {n for s in setters for t in [s, *s.enclosing()] if t in body for n in _specific(t)}
                    if test is not loop:  # `stopper(loss)`, and then `if stopper.stop`
                        names |= {n for s in body for n in _receivers(s) if any(m.startswith(n + ".") for m in names)}
                found += [(name, test) for name in names]
    return found


def _receivers(statement: Statement) -> set[str]:
    return {name for call in statement.calls for name in (call, call.rpartition(".")[0]) if name}


def _specific(statement: Statement) -> set[str]:
    """`self.epoch` does not depend on all of `self`, but `stopper.check()` depends on all of `stopper`."""
    reads = statement.reads
    return {name for name in reads if not any(other.startswith(name + ".") for other in reads)} | _receivers(statement)


def _not_set_afresh(path: str, test: Statement) -> bool:
    """Loop variables, and values that each round works out anew, carry nothing."""
    name = split_path(path)[2]
    loop = test if test.is_loop else test.loops[0]
    setters = [s for s in [*loop.loops, loop, *loop.inside()] if name in s.writes]
    unconditional = [
        s for s in setters if s.is_loop or (s.parent is loop and s.line < test.line and name not in s.reads)
    ]
    return not unconditional


def _framework_state(run: Run, path: str) -> bool:
    """A framework's loop is out of sight, so any counter of an object that it was given may decide."""
    return bool(common.framework(run)) and "." in split_path(path)[2]
