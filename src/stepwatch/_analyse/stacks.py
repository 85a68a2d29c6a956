"""The recording's call stacks, as a tree of the user's lines and library activities."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np

from stepwatch._analyse.source import Source, Statement
from stepwatch._model import Place
from stepwatch._read.recording import Recording

Line = tuple[str, int]


@dataclass
class Node:
    parent: int = 0
    name: str = ""  # a file, or an activity
    line: int = -1
    flags: int = 0
    tags: frozenset[str] = frozenset()  # the activities on the way to it
    lines: tuple[int, ...] = ()  # the nodes on the way that are lines, outermost first
    children: list[int] = field(default_factory=list)


class Stacks:
    def __init__(self, recording: Recording) -> None:
        notes = sorted(recording.notes["node"], key=lambda note: note["id"])
        self.nodes = [Node() for _ in range(max((note["id"] for note in notes), default=0) + 1)]
        self._known: dict[tuple[int, str, int], int] = {}
        for note in notes:
            self._set(note["id"], note["parent"], note["name"], note["line"])
        for note in recording.notes["flag"]:
            if note["id"] < len(self.nodes):
                self.nodes[note["id"]].flags |= note["flag"]
        self._texts = {note["name"]: note["source"] for note in recording.notes["file"]}
        self._sources: dict[str, Source] = {}
        self._process = recording.last("process")

    def __len__(self) -> int:
        return len(self.nodes)

    def with_tag(self, parent: int, tag: str) -> int:
        if (parent, tag, -1) not in self._known:
            self.nodes.append(Node())
            self._set(len(self.nodes) - 1, parent, tag, -1)
        return self._known[parent, tag, -1]

    @cached_property
    def line_node(self) -> np.ndarray:
        """For each node, the innermost line of the user's code on its stack, or 0."""
        return np.array([node.lines[-1] if node.lines else 0 for node in self.nodes])

    def line(self, node: int) -> Line | None:
        lines = self.nodes[node].lines
        return (self.nodes[lines[-1]].name, self.nodes[lines[-1]].line) if lines else None

    def place(self, node: int) -> Place | None:
        line = self.line(node)
        return line and self.place_of(*line)

    def place_of(self, file: str, line: int) -> Place:
        return Place(self.short_name(file), line, self.source(file).text(line))

    def short_name(self, file: str) -> str:
        path = (PureWindowsPath if self._process.get("platform") == "win32" else PurePosixPath)(file)
        folder = self._process.get("cwd", "")
        if file.startswith("<ipython-input-") or path.parent.name.startswith("ipykernel_"):
            return f"cell {path.stem[-6:].strip('<>')}"
        return str(path.relative_to(folder)) if path.is_relative_to(folder) else file

    @property
    def files(self) -> list[str]:
        return list(self._texts)

    def source(self, file: str) -> Source:
        if file not in self._sources:
            self._sources[file] = Source(self._texts.get(file))
        return self._sources[file]

    def statement(self, node: int) -> Statement | None:
        line = self.line(node)
        return line and self.source(line[0]).at(line[1])

    def place_of_statement(self, statement: Statement) -> Place:
        file = next(file for file, source in self._sources.items() if source is statement.source)
        return self.place_of(file, statement.line)

    def statements(self) -> Iterator[Statement]:
        """Of all the user's files."""
        return (statement for file in self.files for statement in self.source(file).statements)

    def first_place(self, test: Callable[[Statement], object]) -> Place | None:
        return next((self.place_of_statement(statement) for statement in self.statements() if test(statement)), None)

    def where(self, test: Callable[[int], object]) -> np.ndarray:
        return np.array([bool(test(node)) for node in range(len(self.nodes))])

    def running(self, test: Callable[[Statement], object]) -> np.ndarray:
        """The stacks whose innermost statement passes the test."""
        return self.where(lambda node: (statement := self.statement(node)) and test(statement))

    @cached_property
    def blocking(self) -> np.ndarray:
        """The stacks whose statement looks as if it has to wait for the device."""
        return self.running(lambda statement: statement.blocks)

    def tagged(self, tag: str) -> np.ndarray:
        return np.array([tag in node.tags for node in self.nodes])

    def below(self, roots: Iterable[int]) -> np.ndarray:
        """The given nodes and all that they call."""
        chosen, queue = np.zeros(len(self.nodes), bool), list(roots)
        for node in queue:
            if not chosen[node]:
                chosen[node] = True
                queue += self.nodes[node].children
        return chosen

    def by_line(self, values: np.ndarray) -> dict[Line, float]:
        """Adds up a value for each line, whichever way it was reached. The largest comes first."""
        totals: dict[Line, float] = {}
        for node in np.flatnonzero(values).tolist():
            if line := self.line(node):
                totals[line] = totals.get(line, 0.0) + float(values[node])
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def on_line(self, line: Line) -> np.ndarray:
        return self.where(lambda node: self.line(node) == line)

    def _set(self, number: int, parent: int, name: str, line: int) -> None:
        above = self.nodes[parent]
        tags = above.tags if line >= 0 else above.tags | {name}
        self.nodes[number] = Node(parent, name, line, 0, tags, (*above.lines, number) if line >= 0 else above.lines)
        above.children.append(number)
        self._known.setdefault((parent, name, line), number)
