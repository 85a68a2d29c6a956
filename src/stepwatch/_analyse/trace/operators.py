"""Operators by name and shape: their time, and their first call against the later ones."""

from __future__ import annotations

import re

import numpy as np

from stepwatch._analyse.trace.profile import Profile
from stepwatch._model import Operator

MAX_OPERATORS = 50


def device_ns(profile: Profile) -> np.ndarray:
    """The device time that each operator launched."""
    lengths = profile.work["end"] - profile.work["start"]
    return np.bincount(profile.work_operator + 1, lengths, len(profile.operators) + 1)[1:]


def shapes_of(profile: Profile, operator: int) -> str | None:
    tensors = re.findall(
        r"\[([\d,]+)\]", "".join(profile.trace.texts[profile.operators["shapes"][operator]][:600].split())
    )
    return " ".join(f"[{dims}]" for dims in tensors[:4]) or None


def costliest(profile: Profile) -> list[Operator]:
    rows, launched = profile.operators, device_ns(profile)
    chosen = np.flatnonzero((profile.top == np.arange(len(rows))) | (launched > 0))
    host, on_device = (rows["end"] - rows["start"])[chosen], len(profile.work) > 0
    _, kind = np.unique(profile.kinds[chosen], return_inverse=True)
    totals = np.bincount(kind, launched[chosen] if on_device else host)
    found = []
    for number in np.argsort(-totals, kind="stable")[:MAX_OPERATORS]:
        own, times = chosen[kind == number], np.maximum(host, launched[chosen])[kind == number] * 1e-9
        places = {profile.origins.place(int(operator)) for operator in own[:: len(own) // 8 + 1]}
        found.append(
            Operator(
                name=profile.name(rows[own[0]])[:200],
                shapes=shapes_of(profile, own[0]),
                calls=len(own),
                host_s=float(host[kind == number].sum()) * 1e-9,
                device_s=float(launched[own].sum()) * 1e-9 if on_device else None,
                first_s=float(times[0]),
                later_s=float(np.median(times[1:])) if len(own) > 1 else None,
                module=profile.origins.module(int(own[0])),
                place=places.pop() if len(places) == 1 else None,
            )
        )
    found += _kernels_without_operator(profile)
    return sorted(found, key=lambda op: -((op.host_s if op.device_s is None else op.device_s) or 0))[:MAX_OPERATORS]


def _kernels_without_operator(profile: Profile) -> list[Operator]:
    work = profile.work[profile.work_operator < 0]
    lengths = (work["end"] - work["start"]) * 1e-9
    totals, found = np.bincount(work["name"], lengths), []
    for name in np.argsort(-totals, kind="stable")[: min(MAX_OPERATORS, np.count_nonzero(totals))]:
        times = lengths[work["name"] == name]
        later = float(np.median(times[1:])) if len(times) > 1 else None
        label = profile.trace.texts[name].removeprefix("void ")[:200]
        found.append(Operator(label, None, len(times), None, float(totals[name]), float(times[0]), later))
    return found


def first_call_excess(profile: Profile) -> dict[int, float]:
    """The operators whose first call held the host far longer than later ones did, with the seconds."""
    rows = profile.operators
    own = rows["end"] - rows["start"] - profile.busy.within(rows["start"], rows["end"])
    tops = np.flatnonzero(profile.top == np.arange(len(rows)))
    firsts = tops[np.unique(profile.kinds[tops], return_index=True)[1]]
    found = {}
    for first in firsts[np.argsort(-own[firsts])[:100]]:
        later = own[tops[(profile.kinds[tops] == profile.kinds[first]) & (tops != first)]]
        if len(later) and own[first] > 3 * np.percentile(later, 90) + 1_000_000:
            found[int(first)] = float(own[first] - np.median(later)) * 1e-9
    return found
