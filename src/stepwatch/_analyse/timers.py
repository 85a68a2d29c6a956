"""Finds the script's own timers in its source, and works out what each showed and what it should have."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.run import Run
from stepwatch._analyse.source import READS_BACK, Source, Statement, dotted

CLOCKS = {
    *(f"time.{name}{suffix}" for name in ("time", "perf_counter", "monotonic") for suffix in ("", "_ns")),
    "timeit.default_timer",
    "datetime.datetime.now",
    "datetime.datetime.utcnow",
}


@dataclass
class Timer:
    file: str
    start: Statement
    stop: Statement
    begins: np.ndarray  # the marks of the clock reads
    ends: np.ndarray


def find_timers(run: Run) -> Iterator[Timer]:
    lines = run.timeline.of_kind(fmt.LINE)
    for file in run.stacks.files:
        for start, stop in _pairs(run.stacks.source(file)):
            begins, ends = _reads(run, lines, file, start), _reads(run, lines, file, stop)
            previous = np.searchsorted(begins, ends) - 1
            ends, begins = ends[previous >= 0], begins[previous[previous >= 0]]
            # Across a stretch without marks, the timer may have been started again unseen.
            gaps = np.searchsorted(run.timeline.known, [begins, ends])
            whole = gaps[1] - gaps[0] == ends - begins
            if not start.loops and start.function is None:
                whole[:] = True
            if start.function is stop.function and set(stop.loops) - set(start.loops):
                whole &= _final_readings(run, begins, ends)
            # A function that times whatever it is given is a different timer for each caller.
            sites = run.timeline.site[ends]
            for site in np.unique(sites[whole]):
                yield Timer(file, start, stop, begins[whole & (sites == site)], ends[whole & (sites == site)])


def _final_readings(run: Run, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A timer that shows the time so far is judged by its late readings, since its early ones are soon outdated."""
    at, starts = run.timeline.at, np.unique(begins)
    stops = np.append(at[starts[1:]], run.loop_span[1])[np.searchsorted(starts, begins)]
    return (np.diff(begins, append=-1) != 0) & (at[ends] - at[begins] > (stops - at[begins]) / 2)


def _clock_calls(statement: Statement) -> list[ast.Call]:
    return [call for call in statement.call_nodes if statement.source.resolve(call.func) in CLOCKS]


def _pairs(source: Source) -> set[tuple[Statement, Statement]]:
    """The statements behind each `later - earlier`, unless it is only compared with a limit."""
    stored: dict[str, list[Statement]] = {}
    for statement in source.statements:
        if isinstance(statement.node, (ast.Assign, ast.AnnAssign)) and statement.node.value in _clock_calls(statement):
            for name in statement.writes:
                stored.setdefault(name, []).append(statement)

    def readers(operand: ast.AST, user: Statement) -> list[Statement]:
        if operand in _clock_calls(user):
            return [user]
        name = dotted(operand) or ""
        found = [s for s in stored.get(name, []) if s.function is user.function or "." in name] or stored.get(name, [])
        before = [s for s in found if s.line < user.line][-1:]
        around = [s for s in found if s.line > user.line and ("." in name or set(s.loops) & set(user.loops))][-1:]
        return before + around if not before or not set(before[0].loops) & set(user.loops[:1]) else before

    pairs = set()
    for statement in source.statements if stored else []:
        nodes = [node for part in statement.parts for node in ast.walk(part)]
        limits = {inner for node in nodes if isinstance(node, ast.Compare) for inner in ast.walk(node)}
        for node in nodes:
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and node not in limits:
                stops = readers(node.left, statement)[:1]
                pairs |= {(a, b) for a in readers(node.right, statement)[-1:] for b in stops if a is not b}
    return pairs


def _reads(run: Run, lines: np.ndarray, file: str, statement: Statement) -> np.ndarray:
    call = _clock_calls(statement)[0]
    marks = lines[run.stacks.on_line((file, call.lineno))[run.timeline.site[lines]]]
    # In `print(loss.item(), time.time() - start)` the clock is read after the wait.
    after_wait = any(
        isinstance(other.func, ast.Attribute)
        and other.func.attr in READS_BACK
        and other.lineno == call.lineno
        and other.col_offset < call.col_offset
        for other in statement.call_nodes
    )
    return marks + after_wait
