"""What lines cost the first time, beyond what they cost later."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.stacks import Stacks
from stepwatch._analyse.steps import EVALUATION, LOOP, Steps
from stepwatch._analyse.timeline import Timeline
from stepwatch._read.recording import Recording

MIN_EXCESS_S = 1e-3


@dataclass
class OneOffs:
    """All three are true seconds for each node."""

    first_use: np.ndarray
    in_loop: np.ndarray  # the part of it that fell inside the loop
    by_mark: dict[int, float]  # the same costs, by the interval that paid
    device_start: int | None  # the interval in which the device was started


def find_one_offs(recording: Recording, timeline: Timeline, stacks: Stacks, steps: Steps) -> OneOffs:
    known = timeline.known[:200_000]
    # A visit to a line is its own interval and those of the hooks and library calls that follow it.
    lines = [stacks.line(node) for node in range(len(stacks))]
    numbers = {line: number for number, line in enumerate(dict.fromkeys(lines))}
    line_number = np.array([numbers[line] for line in lines])[timeline.node[known]]
    by_mark: dict[int, float] = {}
    order = np.argsort(line_number, kind="stable")
    for group in np.split(known[order], np.flatnonzero(np.diff(line_number[order])) + 1):
        if not len(group) or timeline.true[group].max() < MIN_EXCESS_S:
            continue
        visit = np.cumsum(timeline.kind[group] == fmt.LINE)
        times = np.bincount(visit - visit[0], timeline.true[group])
        if len(times) < 2 or fmt.IMPORT_TAG in stacks.nodes[timeline.node[group[0]]].tags:
            continue
        later = float(np.percentile(times[1:], 75))
        # The last visit to a loop's header only finds that the loop is over.
        if times[0] > 1.5 * later + MIN_EXCESS_S and (len(times) > 2 or not _is_loop(stacks, timeline.node[group[0]])):
            first = group[visit == visit[0]]
            longest = int(first[timeline.true[first].argmax()])
            by_mark[longest] = min(float(times[0] - later), float(timeline.true[longest]))
    device_start = None
    if recording.notes["device"]:
        device_start = _device_start(recording, timeline)
        if device_start is not None:
            by_mark[device_start] = float(timeline.true[device_start])
    marks, seconds = np.array(list(by_mark), int), np.array(list(by_mark.values()))
    looping = np.isin(steps.zone[marks], (LOOP, EVALUATION))
    return OneOffs(
        np.bincount(timeline.node[marks], seconds, len(stacks)),
        np.bincount(timeline.node[marks], seconds * looping, len(stacks)),
        by_mark,
        device_start,
    )


def _is_loop(stacks: Stacks, node: int) -> bool:
    statement = stacks.statement(node)
    return statement is not None and statement.is_loop


def _device_start(recording: Recording, timeline: Timeline) -> int | None:
    interval = timeline.mark_before(recording.notes["device"][0]["t"]) - 1
    seen = interval >= 0 and (timeline.traced[interval] or timeline.kind[interval] == fmt.PAUSE)
    return interval if seen and timeline.true[interval] > 0.02 else None
