"""Makes edits to copies of the user's files, and gives them as a diff."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepwatch._analyse.source import Source, Statement, dotted
from stepwatch._model import Place


class Editor:
    """Each method returns whether the change was plain enough to make. No edit adds or removes a line but the last."""

    def __init__(self, script: str) -> None:
        self._script = script
        self._before: dict[str, list[bytes]] = {}
        self._lines: dict[str, list[bytes]] = {}
        self._added: list[tuple[int, bytes]] = []

    def set_keyword(
        self,
        places: Sequence[Place],
        function: str,
        name: str,
        value: Any,
        position: int | None = None,
        needs: str | None = None,
    ) -> bool:
        done = []
        for place in places:
            call = self._call(place, function)
            keywords = {keyword.arg: keyword.value for keyword in call.keywords} if call else {}
            if (
                call
                and needs
                and None not in keywords
                and getattr(keywords.get(needs), "value", needs in keywords) in (0, False)
            ):
                continue  # a loader without workers refuses this setting
            old = keywords.get(name) or (
                call.args[position] if call and position and len(call.args) > position else None
            )
            if (
                call is None
                or (old is None and None in keywords)
                or not isinstance(old or ast.Constant(0), ast.Constant)
            ):
                done.append(False)
            elif old is not None:
                done.append(self._replace(place.file, old, repr(value)))
            else:
                parts: list[Any] = [*call.args, *call.keywords]
                last = max(parts, key=lambda node: (node.end_lineno, node.end_col_offset))
                done.append(self._replace(place.file, last, f", {name}={value!r}", after=True))
        return bool(done) and all(done)

    def set_argument(self, place: Place, function: str, value: Any) -> bool:
        call = self._call(place, function)
        return bool(
            call
            and call.args
            and isinstance(call.args[0], ast.Constant)
            and self._replace(place.file, call.args[0], repr(value))
        )

    def remove(self, place: Place, word: str) -> bool:
        statement = self._statement(place)
        if (
            statement is None
            or not isinstance(statement.node, (ast.Expr, ast.Assign))
            or word not in ast.unparse(statement.node)
        ):
            return False
        if isinstance(statement.node, ast.Assign) and not isinstance(statement.node.targets[0], ast.Subscript):
            return False
        return len(statement.call_nodes) <= 1 and self._replace(place.file, statement.node, _REMOVED)

    def add_after_torch(self, code: str) -> bool:
        statements = Source(self._text(self._script)).statements
        imports = [s.node for s in statements if s.parent is None and isinstance(s.node, (ast.Import, ast.ImportFrom))]
        if not any(
            isinstance(node, ast.Import)
            and any(a.name.partition(".")[0] == "torch" and not a.asname for a in node.names)
            for node in imports
        ):
            return False
        self._added.append((imports[-1].end_lineno or 0, code.encode()))
        return True

    def diff(self) -> str:
        text = ""
        for file, before in self._before.items():
            after = list(self._lines[file])
            ending = b"\r\n" if before and before[0].endswith(b"\r\n") else b"\n"
            for number, code in self._added if file == self._script else []:
                after[number - 1] += code + ending
            old, new = (b"".join(lines).decode() for lines in (before, after))
            for line in difflib.unified_diff(_split(old), _split(_tidied(new)), f"a/{file}", f"b/{file}"):
                text += line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"
        return text

    def _text(self, file: str) -> str:
        if file not in self._lines:
            try:
                data = Path(file).read_bytes()
                data.decode()
            except (OSError, UnicodeDecodeError):
                return ""
            if Path(file).is_absolute() or ".." in Path(file).parts or data.startswith(b"\xef\xbb\xbf"):
                return ""  # git apply takes only paths below the folder that it runs in
            self._before[file], self._lines[file] = data.splitlines(True), data.splitlines(True)
        return b"".join(self._lines[file]).decode()

    def _statement(self, place: Place) -> Statement | None:
        return Source(self._text(place.file)).at(place.line)

    def _call(self, place: Place, function: str) -> ast.Call | None:
        statement = self._statement(place)
        calls = (
            [call for call in statement.call_nodes if (dotted(call.func) or "").endswith(function)] if statement else []
        )
        return calls[0] if len(calls) == 1 and (calls[0].args or calls[0].keywords) else None

    def _replace(self, file: str, node: Any, text: str, after: bool = False) -> bool:
        lines = self._lines[file]
        if not after and node.lineno != node.end_lineno:
            return False
        old = lines[node.end_lineno - 1]
        lines[node.end_lineno - 1] = (
            old[: node.end_col_offset if after else node.col_offset] + text.encode() + old[node.end_col_offset :]
        )
        return True


_REMOVED = "pass; pass"  # holds a removed statement's place while later edits still go by line numbers


def _split(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _tidied(text: str) -> str:
    """Drops each place-holder's line, unless its block would then be empty."""
    lines = _split(text)
    for index in reversed(range(len(lines))):
        if _REMOVED in lines[index]:
            without = lines[:index] + lines[index + 1 :]
            alone = lines[index].partition("#")[0].strip() == _REMOVED and Source("".join(without)).statements
            lines = without if alone else [*lines[:index], lines[index].replace(_REMOVED, "pass"), *lines[index + 1 :]]
    return "".join(lines)
