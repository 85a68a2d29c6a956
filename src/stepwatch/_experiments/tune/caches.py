"""Keeps compilers' caches warm from one trial run to the next, without changing the user's own."""

from __future__ import annotations

import getpass
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

# Each cache's variable, and where it is without one.
USUAL_FOLDERS = {
    "TORCHINDUCTOR_CACHE_DIR": None,
    "TRITON_CACHE_DIR": "~/.triton",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
    "CUDA_CACHE_PATH": "~/.nv",
    "PYTORCH_KERNEL_CACHE_PATH": "~/.cache/torch/kernels",
}


def inductors_name() -> str:
    """Of its folder among the temporary files. Precompiled headers go there, whatever its variable says."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)


def users_own() -> list[str]:
    folders = [os.path.join(tempfile.gettempdir(), inductors_name())]
    folders += filter(None, (os.environ.get(name) or usual for name, usual in USUAL_FOLDERS.items()))
    # Parents first, so that none is mounted over another.
    return sorted({os.path.realpath(os.path.expanduser(folder)) for folder in folders})


def variables(caches: str) -> dict[str, str]:
    """Sends every cache to a folder below this one."""
    return {name: os.path.join(caches, name.lower()) for name in USUAL_FOLDERS}


def hold_in(caches: str, warm: Sequence[str]) -> None:
    """Inside a trial run. A script may name a folder of its own for a cache, which would be cold in every run."""
    ours = variables(caches)
    stay = tuple(os.path.join(folder, "") for folder in (caches, *warm))
    environ = type(os.environ)
    original = environ.__setitem__

    def __setitem__(self: Any, name: Any, value: Any) -> None:
        if name in ours and not os.path.join(os.path.realpath(value), "").startswith(stay):
            value = ours[name]
        original(self, name, value)

    environ.__setitem__ = __setitem__  # type: ignore[method-assign]
