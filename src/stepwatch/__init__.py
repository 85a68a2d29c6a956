"""stepwatch tells PyTorch users where their time really goes.

Only the names in `__all__` are public. They are imported on first use, because this file is loaded inside every
recorded job.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from stepwatch._api import load, record, step
    from stepwatch._experiments.bench import bench
    from stepwatch._experiments.sweep import sweep
    from stepwatch._experiments.timer import timer

__version__ = "0.1.0"
__all__ = ["bench", "load", "record", "step", "sweep", "timer"]


def __getattr__(name: str) -> "Any":
    if name not in __all__:
        raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
    module = "_api" if name in ("load", "record", "step") else f"_experiments.{name}"
    globals()[name] = getattr(import_module(f"stepwatch.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: "Any") -> None:
    """Called by `%load_ext stepwatch`."""
    import_module("stepwatch._notebook").register(shell)
