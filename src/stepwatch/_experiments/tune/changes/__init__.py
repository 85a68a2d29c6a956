"""One module for each thing that `tune` can try.

`propose(baseline)` gives the values worth trying, `apply(torch, value)` sets one from outside the script, and
`edit(editor, baseline, value)` makes the same change in the source where it is plain there.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

KEEP_ARITHMETIC = (
    "persistent_workers",
    "prefetch_factor",
    "pin_memory",
    "num_workers",
    "threads",
    "debug_off",
    "no_cleanup",
)
CHANGE_NUMBERS = ("autocast", "tf32", "cudnn_benchmark", "fused_optimizer", "flush_denormals", "compile")
# A later override of the loaders runs first, so the number of workers is set before the settings that need workers.
NAMES = KEEP_ARITHMETIC + CHANGE_NUMBERS


@dataclass
class Proposal:
    value: Any
    words: str  # the change, as the user would make it
    finding: str | None = None  # the kind of finding that predicts its saving
    needs: str | None = None  # another change, without which this one does nothing


def module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def override_loaders(torch: Any, adjust: Callable[[dict[str, Any]], None]) -> None:
    """`adjust` gets each new DataLoader's arguments by name, and may change them."""
    original = torch.utils.data.DataLoader.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        settings = signature.bind(*args, **kwargs).arguments
        adjust(settings)
        original(**settings)

    torch.utils.data.DataLoader.__init__ = __init__


def is_iterable(settings: dict[str, Any]) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(settings["dataset"]).__mro__)


def around_outermost_modules(torch: Any, call: Callable[[Any, Callable[..., Any]], Callable[..., Any]]) -> None:
    """Calls `call(module, its own call)(*args)` for each model that is not inside another and has parameters."""
    original, depth = torch.nn.Module._call_impl, [0]

    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or depth[0] or next(self.parameters(), None) is None:
            return original(self, *args, **kwargs)
        depth[0] += 1
        try:
            return call(self, original)(self, *args, **kwargs)
        finally:
            depth[0] -= 1

    torch.nn.Module._call_impl = _call_impl
