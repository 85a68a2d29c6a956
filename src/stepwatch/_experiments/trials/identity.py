"""A digest of what a function or a config is, which is the same in every process.

A pickle will not do: it holds line numbers, addresses and the order of sets. The user's own functions and classes are
followed into their code and the values that they use. A library's are not followed.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import hashlib
import importlib.util
import os
import site
import sys
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

import stepwatch

SIMPLE = frozenset({type(None), bool, int, float, complex, str})
LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (
        os.path.dirname(os.__file__),
        site.getusersitepackages(),
        *site.getsitepackages(),
        *stepwatch.__path__,
    )
)
# These are derived from the rest of a class. Some hold addresses, and some appear only once it has been used.
BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
    | {"__annotations__", "__annotations_cache__", "__annotate_func__", "__dataclass_fields__"}
    | {f"__pydantic_{name}__" for name in ("core_schema", "validator", "serializer", "parent_namespace", "decorators")}
)
READS_ARGUMENTS = frozenset({"argv", "parse_args", "parse_known_args"})


def is_library_file(file: str) -> bool:
    return file.startswith((*LIBRARY_FOLDERS, "<frozen "))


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
            return [
                self.of(key) + self.of(value) for key, value in list(thing.items())
            ]  # its order may be a pipeline's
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
    if is_library_file(code.co_filename):
        # The code tells its lambdas apart. A decorator's wrapper has captured the user's function, and its options.
        return [function.__module__, function.__qualname__, code, captured]
    read = {each.argval for each in _instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    # Not the script's own path, since a project may be moved.
    used = {name: function.__globals__[name] for name in sorted(read & function.__globals__.keys() - {"__file__"})}
    names = sorted({each.argval for each in _instructions(code) if each.opcode in dis.hasname})
    # `settings.RATE` may have been set since that module was imported.
    modules = [value for value in used.values() if type(value) is types.ModuleType and _is_users(value)]
    reached = [{name: vars(module)[name] for name in names if name in vars(module)} for module in modules]
    imported = _sources_of(_imports_in(code, function.__globals__.get("__package__")))
    arguments = sys.argv[1:] if READS_ARGUMENTS.intersection(names) else None
    return [code, function.__defaults__, function.__kwdefaults__, captured, used, reached, imported, arguments]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _imports_in(code: types.CodeType, package: str | None) -> Iterator[str]:
    """The names that may be modules. `from a import b` gives both a and a.b."""
    instructions = [each for each in _instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level + instruction.argval, package)
                yield name
                yield from (f"{name}.{member}" for member in members or ())


def _sources_of(names: Iterable[str]) -> list[tuple[str, types.CodeType]]:
    """The code of those modules that are the user's, and of all that they import in turn. None is imported here."""
    found: dict[str, types.CodeType] = {}
    waiting = list(names)
    seen = set()
    while waiting:
        name = waiting.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        spec = _find(name)
        if spec and isinstance(spec.loader, SourceFileLoader) and not is_library_file(spec.loader.path):
            with contextlib.suppress(SyntaxError, OSError):
                found[name] = spec.loader.source_to_code(spec.loader.get_data(spec.loader.path), name)
                waiting += _imports_in(found[name], spec.parent)
    return sorted(found.items())


def _find(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, child = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    package = _find(parent)
    folders = package and package.submodule_search_locations
    # By its last name alone, since a namespace package would look its parent up in sys.modules.
    spec = PathFinder.find_spec(child, list(folders)) if folders else None
    if spec is not None:
        spec.name = name
    return spec


def _of_module(module: types.ModuleType) -> list[Any]:
    """Any part of it may be reached through getattr(), and so may the submodules that have been imported."""
    name = module.__name__
    below = [other for other in list(sys.modules) if other.startswith(f"{name}.")] if _is_users(module) else []
    return [name, _sources_of([name, *below])]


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
    # A package without an __init__.py has only its folders.
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return isinstance(file, str) and not is_library_file(file)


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
