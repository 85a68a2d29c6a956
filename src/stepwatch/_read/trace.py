"""A profiler trace as columns, whichever tool wrote it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

KERNEL, COPY, FILL = range(3)
_SPAN = [("start", "i8"), ("end", "i8"), ("name", "i4")]
# Times are nanoseconds. `name`, `shapes`, `types` and `stack` are positions in `Trace.texts`.
WORK = np.dtype([*_SPAN, ("kind", "i1"), ("device", "i4"), ("link", "i8"), ("bytes", "i8")])
CALL = np.dtype([*_SPAN, ("thread", "i4"), ("link", "i8")])
OPERATOR = np.dtype([*_SPAN, ("thread", "i4"), ("shapes", "i4"), ("types", "i4"), ("stack", "i4"), ("sequence", "i8")])
FRAME = np.dtype([*_SPAN, ("thread", "i4")])


class Numbering(dict[Any, int]):
    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]


@dataclass
class Trace:
    name: str
    texts: list[str]
    processes: np.ndarray  # of each thread
    work: np.ndarray  # on the device
    calls: np.ndarray  # to the runtime or the driver
    operators: np.ndarray  # with annotations, such as steps and fetches
    frames: np.ndarray  # of Python
    rank: int | None = None
    ranks: int | None = None
    device_name: str | None = None
    notices: list[str] = field(default_factory=list)
    origin_ns: int = 0


def table(dtype: np.dtype, count: int, **columns: Iterable[Any] | int) -> np.ndarray:
    rows = np.zeros(count, dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows


def joined(dtype: np.dtype, parts: list[np.ndarray]) -> np.ndarray:
    """One table in order of time, with parents before their children."""
    rows = np.concatenate([np.zeros(0, dtype), *parts])
    parts.clear()
    rows["end"] = np.maximum(rows["end"], rows["start"])
    return rows[np.lexsort((-rows["end"], rows["start"]))]
