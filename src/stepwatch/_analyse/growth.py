"""Variables that grow from step to step, and the lines that add to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stepwatch._analyse.run import Run
from stepwatch._analyse.source import Statement
from stepwatch._model import Place

ADDING_METHODS = {"append", "extend", "add", "update", "insert", "appendleft", "setdefault"}


def split_path(path: str) -> tuple[str, str, str]:
    """A surveyed variable's file, function and name."""
    file, function, name = path.rsplit(":", 2)
    return file, function, name


@dataclass
class Growing:
    name: str
    measure: str  # "hooks", "graph", "len" or "rows"
    first: int
    last: int
    holds_graph: bool
    item_bytes: int
    of_numbers: bool
    place: Place | None


def growing_variables(run: Run) -> list[Growing]:
    history: dict[tuple[str, str], list[tuple[int, dict[str, Any]]]] = {}
    for survey in run.notes["survey"]:
        for path, entry in survey["entries"].items():
            sizes = {**entry, "rows": entry["shape"][0]} if entry.get("shape") else entry
            for measure in ("hooks", "graph", "len", "rows"):
                if measure in sizes:
                    history.setdefault((path, measure), []).append((sizes[measure], entry))
    found = []
    for (path, measure), seen in history.items():
        sizes = [size for size, _ in seen]
        top = sizes.index(max(sizes))
        rises = sum(later > before for before, later in zip(sizes, sizes[1 : top + 1], strict=False))
        if rises >= 2 and sizes[top] >= max(2 * min(sizes[: top + 1]), 8):
            entry = seen[top][1]
            holds_graph = measure == "graph" or entry.get("holds_graph", False)
            place = _adding_line(run, path, measure)
            items = entry.get("item_bytes", 0), entry.get("numbers", False)
            found.append(Growing(split_path(path)[2], measure, sizes[0], sizes[top], holds_graph, *items, place))
    return found


def _adding_line(run: Run, path: str, measure: str) -> Place | None:
    last_name = split_path(path)[2].partition("[")[0].rpartition(".")[2]

    def mentions(names: set[str]) -> bool:
        return any(name.rpartition(".")[2] == last_name for name in names)

    def adds(statement: Statement) -> bool:
        if measure == "hooks":
            return any(method.startswith("register_") and method.endswith("hook") for method in statement.methods)
        receivers = {call.rpartition(".")[0] for call in statement.calls if call.rpartition(".")[2] in ADDING_METHODS}
        return mentions(receivers) or (mentions(statement.writes) and mentions(statement.reads))

    lines = run.stacks.by_line(run.hits)
    return next((run.place(line) for line in lines if (statement := run.statement(line)) and adds(statement)), None)
