"""Tells the user's code from a library's, and finds the modules of the user's that some code imports."""

from __future__ import annotations

import contextlib
import dis
import importlib.util
import os
import site
import sys
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

import stepwatch

LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (
        os.path.dirname(os.__file__),
        site.getusersitepackages(),
        *site.getsitepackages(),
        *stepwatch.__path__,
    )
)


def is_library_file(file: str) -> bool:
    return file.startswith((*LIBRARY_FOLDERS, "<frozen "))


def is_users(module: types.ModuleType | None) -> bool:
    # A package without an __init__.py has only its folders.
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return isinstance(file, str) and not is_library_file(file)


def instructions_in(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions_in(constant)


def imports_in(code: types.CodeType, package: str | None) -> Iterator[str]:
    """The names that may be modules. `from a import b` gives both a and a.b."""
    instructions = [each for each in instructions_in(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level + instruction.argval, package)
                yield name
                yield from (f"{name}.{member}" for member in members or ())


def sources_of(names: Iterable[str]) -> list[tuple[str, types.CodeType]]:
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
                waiting += imports_in(found[name], spec.parent)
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
