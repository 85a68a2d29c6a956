"""A digest of what a function or a config is, which is the same in every process.

A pickle will not do: it holds line numbers, addresses and the order of sets. The user's own functions and classes are
followed into their code and the values that they use. A library's are not followed.
"""

from __future__ import annotations

import copyreg
import dis
import hashlib
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from stepwatch._experiments.trials import user_code

SIMPLE = frozenset({type(None), bool, int, float, complex, str})
# These are derived from the rest of a class. Some hold addresses, and some appear only once it has been used.
BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
    | {"__annotations__", "__annotations_cache__", "__annotate_func__", "__dataclass_fields__"}
    | {f"__pydantic_{name}__" for name in ("core_schema", "validator", "serializer", "parent_namespace", "decorators")}
)
READS_ARGUMENTS = frozenset({"argv", "parse_args", "parse_known_args"})


def digest(thing: Any) -> str:
    try:
        return _Digester().of(thing).hex()
    except Exception:
        return os.urandom(32).hex()  # too deep or too odd to tell what it is, so it matches nothing


class _Digester:
    def __init__(self) -> None:
        # Each object is kept beside its digest, so that its id cannot be given to another.
        self._known: dict[int, tuple[Any, bytes]] = {}

    def of(self, thing: Any) -> bytes:
        if type(thing) in SIMPLE:
            return _hash([ascii(thing).encode()])
        if id(thing) not in self._known:
            self._known[id(thing)] = (thing, b"one that contains itself")
            self._known[id(thing)] = (thing, _hash([type(thing).__qualname__.encode(), *self._parts(thing)]))
        return self._known[id(thing)][1]

    def _parts(self, thing: Any) -> Iterable[Any]:
        kind = type(thing)
        if kind in (bytes, bytearray):
            return [thing]
        if kind in (list, tuple):
            # A long list of numbers is common, and far quicker in one piece.
            return [ascii(thing).encode()] if SIMPLE.issuperset(map(type, thing)) else map(self.of, thing)
        if kind in (set, frozenset):
            return sorted(map(self.of, thing))
        if kind in (dict, types.MappingProxyType):
            # Not sorted, since a dict of transforms is applied in its order.
            return [self.of(key) + self.of(value) for key, value in list(thing.items())]
        return map(self.of, _contents(thing))


def _hash(parts: Iterable[Any]) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(b"%d:" % len(part))
        total.update(part)
    return total.digest()


def _contents(thing: Any) -> list[Any]:
    kind = type(thing)
    if kind is types.FunctionType:
        return _of_function(thing)
    if kind is types.CodeType:
        return [thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames]
    if kind is types.MethodType:
        return [thing.__func__, thing.__self__]
    if kind in (staticmethod, classmethod):
        return [thing.__func__]
    if kind is property:
        return [thing.fget, thing.fset]
    if issubclass(kind, types.ModuleType):
        return _of_module(thing)
    if issubclass(kind, type):
        return _of_class(thing)
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return _of_tensor(thing, torch)
    try:
        return _of_instance(thing)
    except RecursionError:
        raise
    except Exception:  # a lock or an open file, in a module that the trial imports for itself
        return [kind]


def _of_function(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    captured = [_cell_contents(cell) for cell in function.__closure__ or ()]
    if user_code.is_library_file(code.co_filename):
        # The code tells its lambdas apart. A decorator's wrapper has captured the user's function, and its options.
        return [function.__module__, function.__qualname__, code, captured]
    instructions = list(user_code.instructions_in(code))
    read = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    read.discard("__file__")  # a project may be moved
    used = {name: function.__globals__[name] for name in sorted(read) if name in function.__globals__}
    names = sorted({each.argval for each in instructions if each.opcode in dis.hasname})
    # `settings.RATE` may have been set since that module was imported.
    modules = [value for value in used.values() if type(value) is types.ModuleType and user_code.is_users(value)]
    reached = [{name: vars(module)[name] for name in names if name in vars(module)} for module in modules]
    imported = user_code.sources_of(user_code.imports_in(code, function.__globals__.get("__package__")))
    arguments = sys.argv[1:] if READS_ARGUMENTS.intersection(names) else None
    return [code, function.__defaults__, function.__kwdefaults__, captured, used, reached, imported, arguments]


def _of_module(module: types.ModuleType) -> list[Any]:
    """Any part of it may be reached through getattr(), and so may the submodules that have been imported."""
    name = module.__name__
    below = [other for other in list(sys.modules) if other.startswith(f"{name}.")] if user_code.is_users(module) else []
    return [name, user_code.sources_of([name, *below])]


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _of_class(kind: type) -> list[Any]:
    if kind.__module__ != "__main__" and not user_code.is_users(sys.modules.get(kind.__module__)):
        return [kind.__module__, kind.__qualname__]
    members = {name: value for name, value in vars(kind).items() if name not in BOOKKEEPING}
    return [kind.__qualname__, kind.__bases__, members]


def _of_tensor(tensor: Any, torch: Any) -> list[Any]:
    """Its pickle holds the address of its memory."""
    dense = tensor.detach().cpu().to_dense().contiguous()
    raw = dense.reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad, _hash([raw])]


def _of_instance(thing: Any) -> list[Any]:
    reduce = copyreg.dispatch_table.get(type(thing))
    recipe: Any = reduce(thing) if reduce else thing.__reduce_ex__(4)
    if isinstance(recipe, str):  # known by name, as a cached function is
        return [recipe, getattr(thing, "__wrapped__", None)]
    # The fourth and fifth parts are iterators over its items.
    return [list(part) if index in (3, 4) and part is not None else part for index, part in enumerate(recipe)]
