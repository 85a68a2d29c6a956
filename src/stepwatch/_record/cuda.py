"""What may be asked of a device without starting it, and without spoiling a graph capture."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

GENERIC_BACKENDS = ("xpu", "mtia", "npu", "mlu", "musa")
RELAXED = 2  # cudaStreamCaptureModeRelaxed, and HIP's likewise


def started_backend(torch: Any) -> str | None:
    """The accelerator that the script has started. ROCm answers as "cuda"."""
    if torch.cuda._initialized:
        return "cuda" if torch.cuda.is_initialized() else None  # a forked child inherits the flag, but not CUDA
    for name in GENERIC_BACKENDS:
        if getattr(vars(torch).get(name), "_initialized", False):
            return name
    return None


def devices_in_use(torch: Any, backend: str) -> list[int]:
    """The current one first. An event or a wait on any other would create a context there."""
    module = getattr(torch, backend)
    if backend != "cuda":
        return [module.current_device()]
    indexes = dict.fromkeys([module.current_device(), *range(module.device_count())])
    return [index for index in indexes if torch._C._cuda_hasPrimaryContext(index)]


def capturing(torch: Any) -> bool:
    """Whether an event on the current stream would enter a graph or break one, whichever library captures it."""
    try:
        return torch._C._cuda_isCurrentStreamCapturing()
    except RuntimeError as error:
        # The default stream is unusable while a blocking stream captures. Asking gives an error, but does no harm.
        if "captur" in str(error).partition("\n")[0]:
            return True
        raise


@contextlib.contextmanager
def queries_allowed() -> Iterator[None]:
    """A capture on any stream, in any thread, forbids queries of older events, unless the asking thread is relaxed."""
    exchange, mode = _exchange_capture_mode(), ctypes.c_int(RELAXED)
    changed = exchange is not None and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if changed:
            exchange(ctypes.byref(mode))


@functools.cache
def _exchange_capture_mode() -> Any:
    """From the runtime that torch has loaded. torch has no function of its own for this."""
    loaded = ctypes.PyDLL(None) if sys.platform == "linux" else None
    found = (getattr(loaded, f"{prefix}ThreadExchangeStreamCaptureMode", None) for prefix in ("cuda", "hip"))
    return next(filter(None, found), None)


def keep_forever(thing: object) -> None:
    """Freeing a recorded event in a forked child aborts it, and so can freeing one while CUDA shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
