"""A bounded look at what the script's variables hold. Runs none of the user's code, and reads no device memory."""

from __future__ import annotations

import ctypes
import math
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, GeneratorType, GetSetDescriptorType, MethodType, ModuleType
from typing import Any

from stepwatch._record import tensors
from stepwatch._record.stacks import Roles

MAX_ENTRIES = 500
MAX_DEPTH = 4
MAX_ITEMS = 12  # containers up to this size are opened
MAX_SUBMODULES = 2000
NUMBER_BYTES = 32  # a float, and the pointer to it
CONTAINERS = (list, tuple, dict, set, deque, OrderedDict, defaultdict)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
OPTIMIZED = 1  # the code flag of a function, whose locals live outside any dict


def attributes(thing: object) -> dict[str, Any]:
    """The instance's own attributes, got without a property or __getattr__."""
    for kind in type(thing).__mro__:
        slot = kind.__dict__.get("__dict__")
        if slot is not None:
            found = slot.__get__(thing) if type(slot) in (GetSetDescriptorType, type(FunctionType.__globals__)) else {}
            return found if type(found) is dict else {}
    return {}


def submodules(root: Any) -> Iterator[dict[str, Any]]:
    """The attributes of a module and of those inside it, each with its class under "__class__"."""
    queue, seen = [root], {id(root)}
    for module in queue:
        state = attributes(module)
        children = state.get("_modules")
        children = children if isinstance(children, dict) else {}  # TorchScript keeps its own kind of table
        yield {**state, "_modules": children, "__class__": type(module)}
        for child in children.values():
            if child is not None and id(child) not in seen and len(seen) < MAX_SUBMODULES:
                seen.add(id(child))
                queue.append(child)


def frame_variables(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & OPTIMIZED or sys.version_info >= (3, 13):
        return dict(frame.f_locals) if type(frame.f_locals) is dict or frame.f_code.co_flags & OPTIMIZED else {}
    if {"locals", "vars", "exec", "eval"} & set(frame.f_code.co_names):
        return {}  # the script may hold the dict that f_locals would rewrite
    # The frame keeps this dict, and with it one step's tensors, unless it is emptied again.
    snapshot = frame.f_locals
    found = dict(snapshot)
    if sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return found


class Survey:
    """`entries` maps "file:function:path" to what is there. `modules` and `objects` are the things themselves."""

    def __init__(self, torch: Any, roles: Roles, optimizer_number: Callable[[Any], int | None]) -> None:
        self.entries: dict[str, dict[str, Any]] = {}
        self.modules: dict[int, tuple[str, Any]] = {}
        self.objects: dict[str, Any] = {}
        self._torch, self._roles, self._optimizer_number = torch, roles, optimizer_number
        self._queue: deque[tuple[str, Any, int, int]] = deque()

    def add_frames(self, frame: FrameType | None) -> None:
        files = set()
        while frame is not None:
            code = frame.f_code
            if self._roles[code.co_filename] is True:
                if code.co_flags & OPTIMIZED:
                    self.add(code.co_filename, code.co_name, frame_variables(frame))
                if code.co_filename not in files:
                    files.add(code.co_filename)
                    self.add(code.co_filename, "<module>", frame.f_globals)
            frame = frame.f_back

    def add(self, file: str, function: str, variables: dict[str, Any]) -> None:
        for name, value in list(variables.items())[: 4 * MAX_ENTRIES]:
            if type(name) is str and not name.startswith(("__", ".")):
                self._queue.append((f"{file}:{function}:{name}", value, 0, 0))

    def run(self) -> Survey:
        with tensors.undisturbed(self._torch):
            while self._queue and len(self.entries) < MAX_ENTRIES:
                path, value, owner, depth = self._queue.popleft()
                try:
                    entry = self._describe(path, value, depth)
                except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):
                    continue  # torch refuses some questions, as for the graph of a view whose base has changed
                if entry is not None:
                    self.entries[path] = {**entry, "owner": owner} if owner else entry
        self._queue.clear()
        return self

    def _describe(self, path: str, value: Any, depth: int) -> dict[str, Any] | None:
        kind, torch = type(value), self._torch
        if any(_has_own_metaclass(each, self._roles) for each in type.__dict__["__mro__"].__get__(kind)):
            return None
        if value is None or kind in (bool, int):
            return {"value": value if value is None or abs(value) < 2**53 else None}
        numpy = sys.modules.get("numpy")
        if kind is float or (numpy and kind in (numpy.float32, numpy.float64, numpy.int64)):
            return _number(float(value))
        if tensors.is_plain(torch, value):
            return self._tensor(value)
        if numpy and kind is numpy.ndarray:
            return {"id": id(value), "shape": value.shape, "print": tensors.array_print(value)}
        if kind in CONTAINERS:
            return self._container(path, value, depth)
        if kind in (str, bytes, FunctionType, MethodType, ModuleType) or type in kind.__mro__:
            return None
        return self._object(path, value, depth)

    def _tensor(self, tensor: Any) -> dict[str, Any] | None:
        if tensor.grad_fn is not None:
            return {"graph": tensors.walk_graph([tensor], 1500)[0]}
        if tensor.requires_grad:
            return None
        if tensor.dim() == 0 and tensors.readable(tensor) and not tensor.is_complex():
            return _number(float(tensor))
        return {
            "id": id(tensor),
            "shape": tuple(tensor.shape),
            "device": tensor.device.type,
            "print": tensors.fingerprint(tensor),
        }

    def _container(self, path: str, items: Any, depth: int) -> dict[str, Any]:
        entry: dict[str, Any] = {"id": id(items), "len": len(items)}
        if items and type(items) is not set:
            last = next(reversed(items.values() if isinstance(items, dict) else items))
            parts = (
                last[:4] if type(last) in (list, tuple) else list(last.values())[:8] if type(last) is dict else [last]
            )
            held = [part for part in parts if tensors.is_plain(self._torch, part)]
            entry["holds_graph"] = any(part.grad_fn is not None for part in held)
            entry["item_bytes"] = sum(part.numel() * part.element_size() for part in held)
            if parts and all(type(part) is float or type(part) is int for part in parts):
                entry.update(item_bytes=NUMBER_BYTES * len(parts), numbers=True)
            if len(items) > MAX_ITEMS and type(items) is list:
                first = items[0][0] if type(items[0]) in (list, tuple) and items[0] else items[0]
                if tensors.is_plain(self._torch, first) and not first.requires_grad:
                    entry["print"] = tensors.fingerprint(first)
            if len(items) <= MAX_ITEMS and depth < 2:
                for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
                    if type(key) is int or (type(key) is str and key.isidentifier()):
                        self._queue.append((f"{path}[{key!r}]", item, id(items), depth + 1))
        return entry

    def _object(self, path: str, thing: Any, depth: int) -> dict[str, Any] | None:
        torch, kinds, state = self._torch, type(thing).__mro__, attributes(thing)
        entry: dict[str, Any] = {"id": id(thing), "type": kinds[0].__name__}
        package = str(kinds[0].__module__).partition(".")[0]
        names = [name for name in state if type(name) is str]
        if torch.nn.Module in kinds:
            self.modules.setdefault(id(thing), (path, thing))
            tables = (part.get(name) for part in submodules(thing) for name in HOOK_TABLES)
            entry["hooks"] = sum(len(table) for table in tables if type(table) is OrderedDict)
            names = [name for name in names if not name.startswith("_") and name != "training"]
        elif torch.optim.Optimizer in kinds:
            return {**entry, "optimizer": self._optimizer_number(thing)}
        elif torch.optim.Optimizer in type(state.get("optimizer")).__mro__ and "last_epoch" in state:
            entry["schedules"] = self._optimizer_number(state["optimizer"])
            names = ["last_epoch"]
        elif torch.utils.data.DataLoader in kinds:
            names = ["dataset"]
        elif any("__next__" in kind.__dict__ for kind in kinds):
            if any("read" in kind.__dict__ for kind in kinds):
                return None
            return {
                **entry,
                "iterator": True,
                "finished": thing.gi_frame is None if kinds[0] is GeneratorType else None,
            }
        elif any("__getitem__" in kind.__dict__ for kind in kinds) and state:
            entry["dataset"] = True
        elif not state or package in ("logging", "tqdm", "rich", "typing", "threading", "pathlib", "stepwatch"):
            return None
        if depth == 0:
            self.objects[path] = thing
        if depth < MAX_DEPTH:
            self._queue.extend((f"{path}.{name}", state[name], id(thing), depth + 1) for name in names[:60])
        return entry


def _has_own_metaclass(kind: type, roles: Roles) -> bool:
    """Even comparing such a class with another could run the user's code."""
    if type(kind) is type:
        return False
    module = sys.modules.get(type(kind).__module__)
    return module is None or roles[vars(module).get("__file__") or "<none>"] is True or module.__name__ == "__main__"


def _number(value: float) -> dict[str, Any]:
    return {"value": value if math.isfinite(value) else str(value)}  # JSON has no infinity
