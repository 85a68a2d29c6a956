"""Reads a PyTorch Profiler trace, in any of the layouts written since 2020."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepwatch._errors import InputError
from stepwatch._read import files
from stepwatch._read.kineto_json import Arguments, Event, EventStream
from stepwatch._read.trace import CALL, COPY, FILL, FRAME, KERNEL, OPERATOR, WORK, Numbering, Trace, joined, table
from stepwatch._words import count

WORK_KINDS = {
    "kernel": KERNEL,
    "Kernel": KERNEL,
    "gpu_memcpy": COPY,
    "Memcpy": COPY,
    "gpu_memset": FILL,
    "Memset": FILL,
}
TABLES = {
    **dict.fromkeys(WORK_KINDS, WORK),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime"), CALL),
    # The profiler from before Kineto wrote no categories.
    **dict.fromkeys(("cpu_op", "user_annotation", "Operator", ""), OPERATOR),
    "python_function": FRAME,
}
MAX_SPAN_US = 1e12
NO_ARGUMENTS = Arguments()


def read_kineto(path: Path, progress: files.Progress | None = None) -> Trace:
    notices: list[str] = []
    stream, columns = EventStream(path, _as_utf8(files.blocks(path, notices, progress))), _Columns()
    for events in stream:
        columns.add(events)
    work, calls, operators, frames = (joined(dtype, columns.parts[dtype]) for dtype in (WORK, CALL, OPERATOR, FRAME))
    if not len(work) and not len(operators):
        raise InputError(f"cannot read {path}: it holds no operators and no device work.")
    skipped = stream.skipped + columns.impossible - stream.cut_off
    if stream.cut_off:
        notices.append(f"{path.name} is cut off. Events are not stored in order of time, so any kind may be missing.")
    if stream.mended or skipped > 0:
        notices.append(
            f"{path.name} has broken JSON: {count(stream.mended, 'event')} mended, {max(skipped, 0):,} skipped."
        )
    outside = stream.outside.decode(errors="replace")
    rank, ranks = (
        re.search(rf'"distributedInfo"[^}}]{{0,2000}}?"{key}"\s*:\s*(\d{{1,9}})', outside)
        for key in ("rank", "world_size")
    )
    device = re.search(r'"deviceProperties"[^\]]{0,2000}?"name"\s*:\s*"([^"]{1,200})"', outside)
    processes = Numbering()
    return Trace(
        path.name,
        [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in columns.texts],
        np.array([processes[process] for process, _ in columns.named_threads], int),
        work,
        calls,
        operators,
        frames,
        rank=int(rank[1]) if rank else None,
        ranks=int(ranks[1]) if ranks else None,
        device_name=(device[1] if device else "a GPU") if len(work) else None,
        notices=notices,
    )


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """PowerShell saves redirected text as UTF-16."""
    decoder = None
    for index, block in enumerate(blocks):
        if not index and block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            decoder = codecs.getincrementaldecoder("utf-16")("replace")
        yield decoder.decode(block).encode() if decoder else block


def _whole(values: list[int | float | str | None]) -> np.ndarray:
    """Numbers, which some writers give as strings. What is missing is -1."""
    try:
        return np.array([-1 if value is None else value for value in values], np.int64)
    except (ValueError, OverflowError):
        return np.array([int(text) if re.fullmatch(r"\d{1,18}", text := str(value), re.A) else -1 for value in values])


class _Threads(dict[tuple[object, object], int]):
    """25738 and "25738" are the same thread."""

    def __init__(self, named: Numbering) -> None:
        self._named = named

    def __missing__(self, key: tuple[object, object]) -> int:
        self[key] = self._named[str(key[0]), str(key[1])]
        return self[key]


class _Columns:
    def __init__(self) -> None:
        self.texts = Numbering({"": 0, b"": 1})
        self.named_threads = Numbering()
        self.parts: dict[np.dtype, list[np.ndarray]] = {dtype: [] for dtype in TABLES.values()}
        self.impossible = 0
        self._threads, self._devices = _Threads(self.named_threads), _Threads(Numbering())
        self._origin_us: float | None = None

    def add(self, events: list[Event]) -> None:
        groups: dict[str, list[Event]] = {category: [] for category in TABLES}
        for event in events:
            if event.ph == "X" and event.cat in groups:
                groups[event.cat].append(event)
        groups[""] = [event for event in groups[""] if event.pid == "CPU functions"]
        for category, group in groups.items():
            if group:
                self._add_group(category, group)

    def _add_group(self, category: str, events: list[Event]) -> None:
        dtype, texts = TABLES[category], self.texts
        start, length = np.array([e.ts for e in events]), np.array([e.dur for e in events])
        if self._origin_us is None:
            middle = float(np.median(start))
            self._origin_us = math.floor(middle) if math.isfinite(middle) else 0
        with np.errstate(all="ignore"):
            start -= self._origin_us
            possible = (np.abs(start) < MAX_SPAN_US) & (length >= 0) & (length < MAX_SPAN_US)
            # Whole nanoseconds first, or a child can end after its parent.
            start_ns, length_ns = (np.rint(np.where(possible, x, 0) * 1000).astype(np.int64) for x in (start, length))
        rows = table(dtype, len(events), start=start_ns, end=start_ns + length_ns, name=[texts[e.name] for e in events])
        arguments = [e.args or NO_ARGUMENTS for e in events]
        if dtype is WORK:
            rows["kind"] = WORK_KINDS[category]
            rows["device"] = [self._devices[e.pid, a.device] for e, a in zip(events, arguments, strict=True)]
            if category in ("gpu_memcpy", "Memcpy"):
                rows["bytes"] = _whole([a.bytes for a in arguments])
        else:
            rows["thread"] = [self._threads[e.pid, e.tid] for e in events]
        if dtype in (WORK, CALL):
            rows["link"] = _whole([a.correlation for a in arguments])
        if dtype is OPERATOR:
            rows["shapes"] = [texts[bytes(a.shapes or a.old_shapes)] for a in arguments]
            rows["types"] = [texts[bytes(a.types)] for a in arguments]
            rows["stack"] = [texts[a.stack] if a.stack else 0 for a in arguments]
            rows["sequence"] = _whole([a.sequence for a in arguments])
        self.impossible += int((~possible).sum())
        self.parts[dtype].append(rows[possible])
