"""A trace as spans on a host lane and a device lane."""

from __future__ import annotations

import numpy as np

from stepwatch._analyse.trace.profile import FETCH, Profile
from stepwatch._model import Span
from stepwatch._report.lanes import MAX_SPANS

MAX_STEP_SPANS = 1500
MAX_ARROWS = 8


def typical_step(profile: Profile) -> tuple[list[Span], list[tuple[int, int]]]:
    steps, (begin, end) = profile.steps, profile.window
    if len(steps):
        step = steps[np.argsort(steps["end"] - steps["start"])[len(steps) // 2]]
        begin, end = int(step["start"]), int(step["end"])
    host, work = _chosen(profile, begin, end, MAX_STEP_SPANS)
    spans = _spans(profile, host, work, begin)
    arrows = []
    for index in np.argsort(-profile.waited_ns * (np.isin(profile.call_operator[profile.blocking], host)))[:MAX_ARROWS]:
        call, operator = profile.calls[profile.blocking[index]], profile.call_operator[profile.blocking[index]]
        overlap = np.minimum(profile.work["end"][work], call["end"]) - np.maximum(
            profile.work["start"][work], call["start"]
        )
        if operator in host and profile.waited_ns[index] > (end - begin) / 200 and overlap.max(initial=0) > 0:
            position = int(np.searchsorted(host, operator))
            spans[position].role = "wait"
            arrows.append((position, len(host) + int(overlap.argmax())))
    return spans, arrows


def all_spans(profile: Profile) -> list[Span]:
    return _spans(profile, *_chosen(profile, *profile.window, MAX_SPANS), profile.window[0])


def _chosen(profile: Profile, begin: int, end: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The longest outermost operators, and the longest device work, of a stretch of time."""

    def longest(rows: np.ndarray, wanted: np.ndarray | bool) -> np.ndarray:
        inside = np.flatnonzero((rows["end"] > begin) & (rows["start"] < end) & wanted)
        return np.sort(inside[np.argsort((rows["start"] - rows["end"])[inside], kind="stable")[:limit]])

    rows = profile.operators
    return longest(rows, (profile.top == np.arange(len(rows))) | profile.named(rows, FETCH)), longest(
        profile.work, True
    )


def _spans(profile: Profile, host: np.ndarray, work: np.ndarray, origin: int) -> list[Span]:
    def span(lane: str, row: np.ndarray, role: str) -> Span:
        return Span(
            lane,
            profile.name(row)[:120],
            float(row["start"] - origin) * 1e-9,
            float(row["end"] - row["start"]) * 1e-9,
            role,
        )

    fetch = profile.named(profile.operators, FETCH)
    roles = np.where(profile.collectives[work], "communication", np.where(profile.transfers[work], "input", "compute"))
    spans = [span("host", profile.operators[index], "input" if fetch[index] else "compute") for index in host]
    return spans + [span("device", profile.work[index], str(role)) for index, role in zip(work, roles, strict=True)]
