"""A digest of what a function or a config is, which is the same in every process.

A pickle will not do: it holds line numbers, addresses and the order of sets. The user's own functions and classes are
followed into their code and the values that they use. A library's are known by name.
"""

from __future__ import annotations

import copyreg
import hashlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

SIMPLE = frozenset({type(None), bool, int, float, complex, str})
LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)
# Python keeps these in a class for its own use, and some appear only once an instance has been pickled.
BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
    | {"__annotations__", "__annotations_cache__", "__annotate_func__", "__dataclass_fields__"}
)


def is_library_file(file: str) -> bool:
    return file.startswith((*LIBRARY_FOLDERS, "<frozen "))


def digest(thing: Any) -> str:
    try:
        return _Digester().of(thing).hex()
    except RecursionError:
        return os.urandom(32).hex()  # too deep to tell what it is, so it matches nothing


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
            return sorted(self.of(key) + self.of(value) for key, value in list(thing.items()))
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
        return [thing.__name__]
    if issubclass(kind, type):
        return _of_class(thing)
    try:
        return _of_instance(thing)
    except RecursionError:
        raise
    except Exception:  # a lock or an open file, in a module that the trial imports for itself
        return [kind]


def _of_function(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    captured = [_cell_contents(cell) for cell in function.__closure__ or ()]
    if is_library_file(code.co_filename):
        # A decorator's wrapper holds the user's function, and its options.
        return [function.__module__, function.__qualname__, captured]
    names = sorted(set(_names_in(code)))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    used.pop("__file__", None)  # a project may be moved
    # `utils.train()` names both the module and its attribute.
    modules = [value for value in used.values() if type(value) is types.ModuleType and _is_users(value)]
    reached = [{name: vars(module)[name] for name in names if name in vars(module)} for module in modules]
    return [code, function.__defaults__, function.__kwdefaults__, captured, used, reached]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _of_class(kind: type) -> list[Any]:
    if kind.__module__ != "__main__" and not _is_users(sys.modules.get(kind.__module__)):
        return [kind.__module__, kind.__qualname__]
    members = {name: value for name, value in vars(kind).items() if name not in BOOKKEEPING}
    return [kind.__qualname__, kind.__bases__, members]


def _is_users(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return isinstance(file, str) and not is_library_file(file)


def _of_instance(thing: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(thing, torch.Tensor):
        # Its pickle holds the address of its memory.
        dense = thing.detach().cpu().to_dense().contiguous()
        raw = dense.reshape(-1).view(torch.uint8).numpy()
        return [str(thing.dtype), tuple(thing.shape), thing.requires_grad, _hash([raw])]
    reduce = copyreg.dispatch_table.get(type(thing))
    recipe: Any = reduce(thing) if reduce else thing.__reduce_ex__(4)
    if isinstance(recipe, str):  # known by name, as a cached function is
        return [recipe, getattr(thing, "__wrapped__", None)]
    # The fourth and fifth parts are iterators over its items.
    return [list(part) if index in (3, 4) and part is not None else part for index, part in enumerate(recipe)]
