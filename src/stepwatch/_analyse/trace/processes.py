"""Separates the ranks of a file that holds several, and joins the windows of one run."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from stepwatch._analyse.trace.profile import launches
from stepwatch._read.trace import CALL, FRAME, OPERATOR, WORK, Numbering, Trace, joined

MAX_PROCESSES = 1024


def split(trace: Trace) -> list[Trace]:
    """Each device goes to the process that launched most of its work."""
    host = trace.calls if len(trace.work) and len(trace.calls) else trace.operators
    counts = np.bincount(trace.processes[host["thread"]], minlength=1)
    processes = np.flatnonzero(counts > counts.max() / 10)
    if not 1 < len(processes) <= MAX_PROCESSES:
        return [trace]
    launch = launches(trace)
    launcher = np.append(trace.processes[trace.calls["thread"]], -1)[launch]
    owner = launcher.copy()
    for device in np.unique(trace.work["device"])[:MAX_PROCESSES]:
        here = trace.work["device"] == device
        votes = np.bincount(launcher[here & (launch >= 0)], minlength=1)
        # Where ranks share a device's number, each piece of work stays with its own launch.
        owner[here & ((launch < 0) | (votes.max() > 0.6 * votes.sum()))] = votes.argmax()
    parts = []
    for rank, process in enumerate(processes):
        calls, operators, frames = (
            rows[trace.processes[rows["thread"]] == process] for rows in (trace.calls, trace.operators, trace.frames)
        )
        work = trace.work[owner == process]
        if len(work) or len(operators):
            parts.append(
                replace(
                    trace, work=work, calls=calls, operators=operators, frames=frames, rank=rank, ranks=len(processes)
                )
            )
    return parts or [trace]


def join(windows: list[tuple[Trace, int]]) -> Trace:
    """One trace from several, each moved in time by its number of nanoseconds."""
    texts = Numbering({"": 0, b"": 1})
    tables: list[list[np.ndarray]] = [[], [], [], []]
    for number, (trace, shift) in enumerate(windows):
        renumbered = np.array([0, 1, *(texts[text] for text in trace.texts[2:])])
        for parts, rows in zip(tables, (trace.work, trace.calls, trace.operators, trace.frames), strict=True):
            rows = rows.copy()
            rows["start"] += shift
            rows["end"] += shift
            for column in {"name", "shapes", "types", "stack"}.intersection(rows.dtype.names or ()):
                rows[column] = renumbered[rows[column]]
            if "link" in (rows.dtype.names or ()):
                rows["link"] += number << 40
            parts.append(rows)
    work, calls, operators, frames = (
        joined(dtype, parts) for dtype, parts in zip((WORK, CALL, OPERATOR, FRAME), tables, strict=True)
    )
    threads = max(len(trace.processes) for trace, _ in windows)
    names = ["", "", *map(str, list(texts)[2:])]
    return Trace(
        "", names, np.zeros(threads, int), work, calls, operators, frames, device_name=windows[-1][0].device_name
    )
