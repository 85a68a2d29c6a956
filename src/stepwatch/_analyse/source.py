"""What the user's source says about a line: its statement, the calls in it, and the loops around it."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

LOOPS = (ast.For, ast.AsyncFor, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
READS_BACK = {"item", "tolist", "cpu", "numpy", "nonzero", "unique", "masked_select", "synchronize"}


def dotted(node: ast.AST) -> str | None:
    """`a.b[0].c` as "a.b.c"."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Subscript):
        return dotted(node.value)
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return None


def names_in(nodes: list[ast.AST], context: type = ast.Load) -> set[str]:
    found = (n for node in nodes for n in ast.walk(node) if isinstance(n, (ast.Name, ast.Attribute, ast.Subscript)))
    return {name for n in found if isinstance(n.ctx, context) and (name := dotted(n))}


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a compound one."""

    node: ast.stmt
    parts: list[ast.AST]
    parent: Statement | None
    source: Source
    body: list[Statement] = field(default_factory=list)

    @property
    def line(self) -> int:
        return self.node.lineno

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, LOOPS)

    @cached_property
    def call_nodes(self) -> list[ast.Call]:
        return [node for part in self.parts for node in ast.walk(part) if isinstance(node, ast.Call)]

    @cached_property
    def calls(self) -> set[str]:
        """The functions called, by their full names where they were imported."""
        return {name for call in self.call_nodes if (name := self.source.resolve(call.func))}

    @cached_property
    def methods(self) -> set[str]:
        return {call.func.attr for call in self.call_nodes if isinstance(call.func, ast.Attribute)}

    @cached_property
    def packages(self) -> set[str]:
        """The imported packages that it calls into."""
        roots = ((dotted(call.func) or "").partition(".")[0] for call in self.call_nodes)
        return {self.source.imports[root].partition(".")[0] for root in roots if root in self.source.imports}

    @cached_property
    def reads(self) -> set[str]:
        target = [self.node.target] if isinstance(self.node, ast.AugAssign) else []
        return names_in(self.parts) | names_in(list(target), ast.Store)

    @cached_property
    def writes(self) -> set[str]:
        return names_in(self.parts, ast.Store)

    @cached_property
    def copies(self) -> list[ast.Call]:
        """Calls that may move a tensor between host and device."""
        return [call for call in self.call_nodes if _is_copy(call, self.source)]

    @property
    def blocks(self) -> bool:
        """Whether it looks as if it has to wait for the device."""
        blocking_copy = any(not any(k.arg == "non_blocking" for k in call.keywords) for call in self.copies)
        return bool(self.methods & READS_BACK) or blocking_copy

    def enclosing(self) -> Iterator[Statement]:
        """The compound statements around this one, innermost first, within its function."""
        parent = self.parent
        while parent is not None and not isinstance(parent.node, FUNCTIONS):
            yield parent
            parent = parent.parent

    @cached_property
    def loops(self) -> list[Statement]:
        return [statement for statement in self.enclosing() if statement.is_loop]

    @cached_property
    def function(self) -> Statement | None:
        outermost = [self, *self.enclosing()][-1]
        return outermost.parent

    @property
    def scope(self) -> str:
        return getattr(self.function.node, "name", "") if self.function else "<module>"

    def inside(self) -> Iterator[Statement]:
        """The statements below this one, without those of the functions that it defines."""
        for statement in self.body:
            yield statement
            if not isinstance(statement.node, FUNCTIONS):
                yield from statement.inside()


def _is_copy(call: ast.Call, source: Source) -> bool:
    if source.resolve(call.func) in ("torch.tensor", "torch.as_tensor"):
        return any(keyword.arg == "device" for keyword in call.keywords)
    if not isinstance(call.func, ast.Attribute):
        return False
    if call.func.attr == "to":
        targets = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "device")]
        names = [source.resolve(target) or "" for target in targets]
        return any(not name.endswith("dtype") and not name.startswith("torch.") for name in names)
    return call.func.attr in ("cuda", "cpu")


class Source:
    def __init__(self, text: str | None) -> None:
        self.lines = (text or "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self.imports: dict[str, str] = {}
        self.statements: list[Statement] = []
        self._by_line: dict[int, Statement] = {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._add(ast.parse(text or "").body, None)
        except (SyntaxError, ValueError, RecursionError):
            pass  # written for a newer Python: the rules that need only times still work

    def text(self, line: int) -> str | None:
        return self.lines[line - 1].strip() or None if 0 < line <= len(self.lines) else None

    def at(self, line: int) -> Statement | None:
        return self._by_line.get(line)

    def resolve(self, node: ast.AST) -> str | None:
        root, dot, rest = (dotted(node) or "").partition(".")
        return self.imports.get(root, root) + dot + rest or None

    def _add(self, nodes: list[ast.stmt], parent: Statement | None) -> None:
        for node in nodes:
            children = list(ast.iter_child_nodes(node))
            clauses = [child for child in children if isinstance(child, (ast.ExceptHandler, ast.match_case))]
            inner = [child for child in children if isinstance(child, ast.stmt)]
            inner = sorted(inner + [s for clause in clauses for s in clause.body], key=lambda s: s.lineno)
            statement = Statement(node, [c for c in children if c not in inner and c not in clauses], parent, self)
            self.statements.append(statement)
            if parent is not None:
                parent.body.append(statement)
            last = max(node.lineno, inner[0].lineno - 1) if inner else node.end_lineno or node.lineno
            for line in range(node.lineno, last + 1):
                self._by_line.setdefault(line, statement)
            self._note_import(node)
            self._add(inner, statement)

    def _note_import(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                self.imports[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self.imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
