"""Joins the profiler windows of `--ops` to the run that they were taken from."""

from __future__ import annotations

from pathlib import PurePath

import numpy as np

from stepwatch._analyse.stacks import Stacks
from stepwatch._analyse.timeline import Timeline
from stepwatch._analyse.trace import processes
from stepwatch._analyse.trace.profile import Profile
from stepwatch._errors import InputError
from stepwatch._format import ANCHOR
from stepwatch._model import Place
from stepwatch._read.kineto import read_kineto
from stepwatch._read.recording import Recording


def join_windows(recording: Recording, timeline: Timeline, stacks: Stacks) -> Profile | None:
    windows = []
    for note in recording.notes["ops"]:
        try:
            trace = read_kineto(recording.path.with_name(PurePath(note["file"]).name))
        except InputError as error:
            recording.notices.append(f"Some operators are missing: {error}")
            continue
        anchors = trace.operators[np.array([text == ANCHOR for text in trace.texts])[trace.operators["name"]]]
        if len(anchors) == len(note["anchors"]):
            shift = np.median(np.array(note["anchors"]) - timeline.origin_ns - (anchors["start"] + anchors["end"]) // 2)
            windows.append((trace, int(shift)))

    def locate(time_ns: int) -> Place | None:
        interval = timeline.mark_before(timeline.origin_ns + time_ns)
        return stacks.place(timeline.node[interval]) if interval in timeline.known else None

    return Profile(processes.join(windows), locate) if windows else None
