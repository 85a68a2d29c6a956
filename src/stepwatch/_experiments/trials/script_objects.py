"""Lets plain pickle handle the classes and functions of the user's script, in a process that never ran that script.

They came by cloudpickle, but call themselves part of `__main__`, and pickle looks them up there by name.
"""

from __future__ import annotations

import gc
import io
import sys
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


def name_in_main() -> None:
    """For `torch.save(model)` and the like, within the trial."""
    main = vars(sys.modules["__main__"])
    for thing in gc.get_objects():
        if _is_the_scripts(thing) and thing.__qualname__.isidentifier():
            main[thing.__qualname__] = thing


def send_by_value() -> None:
    """For workers that are started by spawn or forkserver, whose `__main__` is empty too."""
    if "reducer_override" in vars(ForkingPickler):
        return
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]
    for kind, reducer in cloudpickle.Pickler._dispatch_table.items():  # code objects, cells, modules and the like
        ForkingPickler._extra_reducers.setdefault(kind, reducer)  # type: ignore[attr-defined]


def _is_the_scripts(thing: Any) -> bool:
    # Not isinstance(), which would call into proxies.
    return issubclass(type(thing), (type, types.FunctionType)) and getattr(thing, "__module__", None) == "__main__"


def _reduce(pickler: Any, thing: Any) -> Any:
    if not issubclass(type(thing), (type, types.FunctionType)):
        return NotImplemented
    # One for the whole message, so that functions that shared their globals still do.
    if not hasattr(pickler, "by_value"):
        pickler.by_value = cloudpickle.Pickler(io.BytesIO())
    recipe = pickler.by_value.reducer_override(thing)
    if recipe is NotImplemented:
        return recipe
    build, arguments, *rest = recipe
    return (_rebuild, (build, arguments), *rest)


def _rebuild(build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    send_by_value()  # a worker may send the script's objects back, as batches
    return build(*arguments)
