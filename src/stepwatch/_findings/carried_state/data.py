"""State in the data: an iterator that is used up, or samples that are changed in place."""

from __future__ import annotations

import ast

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.growth import split_path
from stepwatch._analyse.run import Run
from stepwatch._analyse.source import Statement
from stepwatch._findings.carried_state import surveys
from stepwatch._model import Finding
from stepwatch._words import count

RESTART = "Make the iterator anew for each pass, or loop over the DataLoader or the list itself."


def exhausted_iterator(run: Run) -> Finding | None:
    return _reused_iterator(run) or _empty_passes(run)


def _empty_passes(run: Run) -> Finding | None:
    timeline = run.timeline
    marks = timeline.of_kind(fmt.PASS, fmt.FETCHED, fmt.EXHAUSTED)  # a pass's first batches are always marked
    for owner in np.flatnonzero(np.bincount(timeline.owner[marks])):
        own = marks[timeline.owner[marks] == owner]
        no_batch = timeline.kind[own] != fmt.FETCHED
        empty = own[1:][(timeline.kind[own[1:]] == fmt.EXHAUSTED) & no_batch[:-1]]
        # Code that takes batches in groups asks once more after the end, in every epoch.
        if len(empty) and not no_batch.all() and no_batch[np.searchsorted(own, empty[0]) :].all():
            statement = run.stacks.statement(timeline.site[empty[0]])
            if statement and statement.is_loop and not any(c.endswith("islice") for c in statement.calls):
                evidence = f"After its first batches, it gave none in {count(len(empty), 'pass', 'passes')}."
                return surveys.finding(
                    "The data runs out after one pass", evidence, RESTART, run.stacks.place(timeline.site[empty[0]])
                )
    return None


def _reused_iterator(run: Run) -> Finding | None:
    """An iterator, made outside a loop, that an inner loop runs through to its end in every round."""
    iterators = {
        path: entry for s in run.notes["survey"] for path, entry in s["entries"].items() if entry.get("iterator")
    }
    for path, entry in iterators.items():
        file, function, name = split_path(path)
        for loop in run.stacks.source(file).statements:
            if function not in (loop.scope, "<module>") or not _drains(loop, name):
                continue
            outer = _repeating_loop(run, loop, name, entry, iterators)
            if outer is not None and _went_round(run, outer):
                return surveys.finding(
                    f"`{name}` is used up after the first pass",
                    f"It is an iterator ({entry['type']}), made once. This loop runs it to its end, so in every later "
                    f"round of the loop on line {outer.line} it gets nothing, and its body is skipped.",
                    RESTART,
                    run.stacks.place_of_statement(loop),
                    surveys.made_at(run, path),
                )
    return None


def _drains(loop: Statement, name: str) -> bool:
    if not isinstance(loop.node, ast.For) or any(isinstance(s.node, (ast.Break, ast.Return)) for s in loop.inside()):
        return False
    source = loop.node.iter
    while (
        isinstance(source, ast.Call)
        and source.args
        and (loop.source.resolve(source.func) or "").endswith(("enumerate", "tqdm"))
    ):
        source = source.args[0]
    return ast.unparse(source) == name


def _repeating_loop(
    run: Run, loop: Statement, name: str, entry: surveys.Entry, iterators: dict[str, surveys.Entry]
) -> Statement | None:
    candidates = [(outer, name) for outer in loop.loops[:1]]
    if not candidates:  # the loop is in a function, which is called with the same iterator again and again
        names = {split_path(path)[1:] for path, other in iterators.items() if other["id"] == entry["id"]}
        callers = [s for s in run.step_stack if s.loops and s.function is not loop.function]
        candidates = [
            (s.loops[0], n)
            for s in callers
            for scope, n in names
            if scope in (s.scope, "<module>") and (n in s.reads or n == name)
        ]
        if any(name in s.writes for s in (loop.function.inside() if loop.function else [])):
            return None
    return next((outer for outer, n in candidates if not any(n in s.writes for s in [outer, *outer.inside()])), None)


def _went_round(run: Run, outer: Statement) -> bool:
    first_line = run.stacks.where(
        lambda node: run.stacks.nodes[node].line == outer.line and run.stacks.statement(node) is outer
    )
    values = {
        str(e)
        for s in run.notes["survey"]
        for p, e in s["entries"].items()
        if split_path(p)[1] == outer.scope and split_path(p)[2] in outer.writes
    }
    if len(values) > len(outer.writes) or run.costs.hits[:, first_line].sum() > 2:
        return True
    bounds = (
        outer.node.iter.args
        if isinstance(outer.node, ast.For) and "range" in outer.calls and isinstance(outer.node.iter, ast.Call)
        else []
    )
    known = {split_path(p)[2]: e.get("value") for s in run.notes["survey"] for p, e in s["entries"].items()}
    stop = [b.value if isinstance(b, ast.Constant) else known.get(ast.unparse(b)) for b in bounds]
    finished = run.recording.last("end").get("reason") == "exit"
    return finished and len(stop) == 1 and isinstance(stop[0], int) and stop[0] > 1


def changed_in_place(run: Run) -> Finding | None:
    seen: dict[tuple[str, int], list[list[float]]] = {}
    held: set[str] = set()
    for survey in run.notes["survey"]:
        if survey["why"] not in ("pass", "start", "end"):
            continue
        entries = survey["entries"]
        datasets = [path for path, entry in entries.items() if entry.get("dataset")]
        for path, entry in entries.items():
            if entry.get("print") and any(path.startswith(dataset + ".") for dataset in datasets):
                held.add(path)
            if entry.get("print") and run.timeline.seconds(survey["t"]) >= run.loop_span[0] - 0.01:
                seen.setdefault((path, entry["id"]), []).append(entry["print"])
    for (path, _), prints in sorted(seen.items(), key=lambda item: len(item[0][0])):
        values = np.array([p for p in prints if len(p) == len(prints[0])])
        # Buffers start empty or change a little at a time. Samples start full, and all change in every pass.
        changes = (np.mean(values[1:] != values[:-1], axis=1) > 0.5).sum()
        if changes < 2 or np.mean(values[0] != 0) < 0.5 or _assigned_anew(run, path):
            continue
        statement = _in_place_line(run, path, path in held)
        if statement is None and path not in held:
            continue
        first = int(np.argmax(values[0] != values[-1]))
        history = list(dict.fromkeys(values[:, first].tolist()))
        return surveys.finding(
            "The dataset is changed in place, so each pass sees different data",
            f"One value in {surveys.name_of(path, '')} was {surveys.shown(history)}. "
            "The changes add up from pass to pass.",
            "Work on a copy: `x = x + noise` in place of `x += noise`, or `.clone()` the sample first.",
            run.stacks.place_of_statement(statement) if statement else surveys.made_at(run, path),
        )
    return None


def _assigned_anew(run: Run, path: str) -> bool:
    """New data that is put there on purpose. A new tensor can even get the address of the one that it replaces."""
    name = split_path(path)[2].partition("[")[0].rpartition(".")[2]
    statements = run.stacks.statements()
    return any(
        (s.loops or s.is_loop or (s.function and "." in written and s.scope not in ("__init__", "__getitem__")))
        and not isinstance(s.node, ast.AugAssign)
        for s in statements
        for written in s.writes
        if written.rpartition(".")[2] == name
    )


def _changes_a_tensor(statement: Statement) -> bool:
    node = statement.node
    into_itself = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
    return into_itself or isinstance(node, ast.AugAssign) or any(method.endswith("_") for method in statement.methods)


def _in_place_line(run: Run, path: str, in_dataset: bool) -> Statement | None:
    """A line that changes a tensor in place: inside the fetch, or to this variable where it feeds the model."""
    name = split_path(path)[2]
    feeds = any(
        name in s.reads
        for line in run.stacks.by_line(run.hits * (run.fetching | run.roles.compute))
        if (s := run.statement(line))
    )
    for nodes, needs_name in ((run.fetching, False), (~run.roles.compute, True)):
        for line in run.stacks.by_line(run.hits * nodes):
            statement = run.statement(line)
            if statement is None or not _changes_a_tensor(statement):
                continue
            random_fill = statement.methods & {"normal_", "uniform_", "copy_", "fill_", "zero_"}
            if (in_dataset and not needs_name) or (
                name in statement.reads and feeds and not random_fill and "grad" not in ast.unparse(statement.node)
            ):
                return statement
    return None
