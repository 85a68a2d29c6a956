"""Gives each distinct call stack a number, keeping only the user's lines and a few library activities."""

from __future__ import annotations

import itertools
import os
import sys
from types import FrameType
from typing import Any

from stepwatch import _format as fmt
from stepwatch._record.writer import Writer

Path = tuple[tuple[str, int], ...]  # innermost first: a file and a line, or an activity and -1
MAX_NODES = 50_000
MAX_DEPTH = 200
MAX_SOURCE_BYTES = 1_000_000
PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
LIBRARY_PARTS = ("/site-packages/", "/dist-packages/", "/torchinductor_", "/torch_extensions/", "/huggingface/modules/")
TRAINING_CALLS = ("stepwatch.step(", ".backward(", ".fit(")
COLLECTIVES = ("barrier", "all_reduce", "all_gather", "all_gather_object", "broadcast", "reduce", "gather")
ACTIVITIES: dict[str, dict[str, str]] = {
    "torch/nn/modules/module.py": {"_wrapped_call_impl": fmt.FORWARD_TAG},
    "torch/utils/data/dataloader.py": {"__next__": fmt.FETCH_TAG, "__iter__": fmt.FETCH_TAG},
    "torch/autograd/__init__.py": {"backward": fmt.BACKWARD_TAG, "grad": fmt.BACKWARD_TAG},
    "torch/optim/optimizer.py": {"wrapper": fmt.OPTIMIZER_TAG},
    "torch/_dynamo/convert_frame.py": {"_compile": fmt.COMPILE_TAG},
    "torch/serialization.py": {"save": fmt.SAVE_TAG},
    "torch/distributed/distributed_c10d.py": dict.fromkeys(COLLECTIVES, fmt.COLLECTIVE_TAG),
    "<frozen importlib._bootstrap>": {"_find_and_load": fmt.IMPORT_TAG},
}


def _library_roots() -> tuple[str, ...]:
    roots = [os.path.dirname(os.__file__), PACKAGE]
    if sys.executable:
        roots.append(os.path.dirname(sys.executable))  # console scripts, such as torchrun
    return tuple(os.path.join(root, "") for root in roots)


class Roles(dict[str, Any]):
    """File name → True for the user's code, a table of activities, or False."""

    def __init__(self, script: str | None) -> None:
        self.roots = _library_roots()
        self.script = script

    def __missing__(self, filename: str) -> Any:
        plain = filename.replace("\\", "/")
        role: Any = next((tags for ending, tags in ACTIVITIES.items() if plain.endswith(ending)), None)
        if role is None and filename.startswith("<"):
            role = filename.startswith("<ipython-input-")
        elif role is None:
            installed = filename.startswith(self.roots) or any(part in plain for part in LIBRARY_PARTS)
            role = filename == self.script or not installed
        if len(self) < MAX_NODES:
            self[filename] = role
        return role


class Stacks:
    def __init__(self, writer: Writer, script: str | None = None) -> None:
        self.roles = Roles(script)
        self.flags: dict[int, int] = {}
        self.calls_in_source: set[str] = set()
        self._lines: set[int] = set()
        self._writer = writer
        self._nodes: dict[tuple[int, str, int], int] = {}
        self._paths: dict[Path, int] = {}
        self._numbers = itertools.count(1)
        self._files: set[str] = set()
        self._functions: dict[tuple[str, str], int] = {}

    def node(self, frame: FrameType | None) -> int:
        """The number of the stack that ends in `frame`. 0 is the empty stack."""
        return self.node_at(self.path(frame))

    def path(self, frame: FrameType | None) -> Path:
        roles, parts = self.roles, []
        while frame is not None:
            code = frame.f_code
            role = roles[code.co_filename]
            if role is True:
                parts.append((code.co_filename, frame.f_lineno or 0))
            elif role and code.co_name in role:
                parts.append((role[code.co_name], -1))
            frame = frame.f_back
        return tuple(parts)

    def node_at(self, path: Path) -> int:
        node = self._paths.get(path)
        return self._add_path(path) if node is None else node

    def child(self, parent: int, name: str, line: int = -1) -> int:
        """The stack `parent` with one more line, or with an activity."""
        node = self._nodes.get((parent, name, line))
        if node is None:
            if len(self._nodes) >= MAX_NODES:
                return parent
            if line >= 0 and name not in self._files:
                self._add_file(name)
            node = next(self._numbers)
            if line >= 0:
                self._lines.add(node)
            self._writer.note("node", id=node, parent=parent, name=name, line=line)
            node = self._nodes.setdefault((parent, name, line), node)
        return node

    def is_line(self, node: int) -> bool:
        return node in self._lines

    def is_busy(self, frame: FrameType | None) -> bool:
        """Whether an import or the compiler is at work below the innermost line of the user's code."""
        while frame is not None and (role := self.roles[frame.f_code.co_filename]) is not True:
            if role and role.get(frame.f_code.co_name) in (fmt.IMPORT_TAG, fmt.COMPILE_TAG):
                return True
            frame = frame.f_back
        return False

    def flag(self, node: int, flag: int) -> None:
        known = self.flags.get(node, 0)
        if not known & flag:
            self.flags[node] = known | flag
            self._writer.note("flag", id=node, flag=flag)

    def library_function(self, frame: FrameType) -> int:
        """The number of the library function that the innermost line of the user's code has called, or 0."""
        called = None
        current: FrameType | None = frame
        while current is not None and self.roles[current.f_code.co_filename] is not True:
            if not current.f_code.co_filename.startswith(PACKAGE):
                called = current
            current = current.f_back
        if called is None:
            return 0
        key = (str(called.f_globals.get("__name__")), called.f_code.co_name)
        if key not in self._functions and len(self._functions) < MAX_NODES:
            self._functions[key] = len(self._functions) + 1
            self._writer.note("function", id=self._functions[key], module=key[0], name=key[1])
        return self._functions.get(key, 0)

    def _add_path(self, path: Path) -> int:
        node, previous = 0, None
        for part in path[: -MAX_DEPTH - 1 : -1]:
            if part != previous or part[1] >= 0:  # modules inside modules are one activity
                node = self.child(node, *part)
            previous = part
        if len(self._paths) < MAX_NODES:
            self._paths[path] = node
        return node

    def _add_file(self, filename: str) -> None:
        self._files.add(filename)
        self._writer.wanted = True
        source = _source(filename)
        self.calls_in_source.update(call for call in TRAINING_CALLS if call in (source or ""))
        self._writer.note("file", name=filename, source=source)


def _source(filename: str) -> str | None:
    # A notebook keeps its cells in linecache alone. Files are read directly, which leaves that cache as it was.
    cached = getattr(sys.modules.get("linecache"), "cache", {}).get(filename)
    if cached is not None and len(cached) == 4:
        return "".join(cached[2])
    try:
        if not os.path.isfile(filename):  # reading a pipe would take the script's own input
            return None
        with open(filename, "rb") as file:
            raw = file.read(MAX_SOURCE_BYTES + 1)
        return _decode(raw) if len(raw) <= MAX_SOURCE_BYTES else None
    except (OSError, SyntaxError, ValueError):
        return None


def _decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        from importlib.util import decode_source

        return decode_source(raw)
