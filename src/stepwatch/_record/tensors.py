"""Cheap facts about tensors, read without a copy from the device and without a random number."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

PRINT_LENGTH = 24


@contextmanager
def undisturbed(torch: Any) -> Iterator[None]:
    """Keep these reads from the script's own modes and profiler, which may count or log every operator."""
    profiled = torch.autograd._profiler_enabled()
    if profiled:
        torch._C._autograd._enable_record_function(False)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        if profiled:
            torch._C._autograd._enable_record_function(True)


def is_plain(torch: Any, value: object) -> bool:
    """A subclass could run the user's code on any call."""
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return False
    tensor: Any = value
    return tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)


def readable(tensor: Any) -> bool:
    if not tensor.is_cpu or tensor.is_quantized:
        return False
    storage = tensor.untyped_storage()
    return storage.nbytes() > 0 and (storage.resizable() or _in_memory(storage.data_ptr()))


def _in_memory(address: int) -> bool:
    """Borrowed memory may have been unmapped since, as closed shared memory is, or may be a file on a slow disk."""
    if sys.platform != "linux":
        return False
    page, resident = os.sysconf("SC_PAGE_SIZE"), ctypes.c_ubyte()
    failed = _libc().mincore(ctypes.c_void_p(address - address % page), ctypes.c_size_t(1), ctypes.byref(resident))
    return not failed and bool(resident.value & 1)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def spread(tensor: Any, count: int) -> Any:
    """About `count` elements from all over a CPU tensor, as a view."""
    if not readable(tensor) or not tensor.is_contiguous() or tensor.is_complex():
        return None
    return tensor.detach().view(-1)[:: tensor.numel() // count | 1][:count]


def fingerprint(tensor: Any) -> list[float] | None:
    values = spread(tensor, PRINT_LENGTH) if tensor.numel() >= PRINT_LENGTH else None
    return None if values is None else _finite(values.tolist())


def array_print(array: Any) -> list[float] | None:
    owner = array.base if type(array.base) is type(array) else array
    if array.size < PRINT_LENGTH or array.dtype.kind not in "fiu" or not owner.flags.owndata:
        return None
    return _finite(array.flat[:: array.size // PRINT_LENGTH | 1][:PRINT_LENGTH].tolist())


def _finite(values: list[Any]) -> list[float]:
    return [float(f"{value:.7g}") if math.isfinite(value) else 0.0 for value in values]


def subnormal_share(torch: Any, tensors: Iterable[Any]) -> float | None:
    """The share of float32 weights that are subnormal, judged by their bits since flushing hides them."""
    subnormal = total = 0.0
    for tensor in tensors:
        values = spread(tensor, 48) if tensor.dtype is torch.float32 and tensor.numel() >= 48 else None
        if values is not None:
            bits = values.view(torch.int32).tolist()
            subnormal += tensor.numel() * sum(0 < word & 0x7FFFFFFF < 0x800000 for word in bits) / len(bits)
            total += tensor.numel()
    return subnormal / total if total else None


def walk_graph(outputs: Iterable[Any], limit: int) -> tuple[int, list[Any]]:
    """The number of autograd nodes behind `outputs`, up to `limit`, and the leaves that they lead to."""
    queue = [node for output in outputs if (node := getattr(output, "grad_fn", None)) is not None]
    seen, leaves = set(queue), []
    for node in queue:
        if len(seen) >= limit:
            break
        if type(node).__name__ == "AccumulateGrad":
            leaves.append(node.variable)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                queue.append(earlier)
    return min(len(seen), limit), leaves
