from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.run import Run
from stepwatch._analyse.trace.casts import Call, autocast_calls
from stepwatch._analyse.trace.operators import first_call_excess
from stepwatch._analyse.trace.profile import Profile
from stepwatch._model import NOTE, Finding, Place
from stepwatch._words import count, duration, listing, percent

KIND = "autocast-cast"
EXPLANATION = """\
Under autocast, an operation first converts its float32 arguments, and the conversion can cost more than the operation.

The cast of an *input* is paid in every call. The cast of a *weight* is cached until the outermost autocast region
ends, so its second use in a region is faster than its first. Only a float32 leaf tensor that requires grad, and is not
a view, is cached; and not under `torch.inference_mode()`. Two equal products can therefore differ severalfold.

    weight = weight.to(torch.bfloat16)      # once, for inference

Training has to cast each weight once in every step, because the optimizer changes it: a larger batch spreads that
cost. Never keep one region open across optimizer steps, or the model goes on using the old weights. This finding
needs `--ops`, or a trace recorded with `record_shapes=True`.
"""

FIX = (
    "For the fast time always, convert the weights once (`.to(torch.bfloat16)` or `.half()`), and keep the inputs in "
    "that type too. In training, one cast of each weight in each step is unavoidable: use a larger batch."
)


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    if run.profile is not None:
        yield from _find(run.profile, _why_not_cached(run))


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    yield from _find(profile, {})


def _why_not_cached(run: Run) -> dict[tuple[int, ...] | None, str]:
    """Reasons by the weight's shape. The one under None holds for all."""
    entries = (entry for survey in run.notes["survey"] for entry in survey["entries"].values())
    reasons: dict[tuple[int, ...] | None, str] = {
        tuple(e["shape"]): "it does not require grad" for e in entries if "device" in e
    }
    text = "\n".join(line for file in run.stacks.files for line in run.stacks.source(file).lines)
    for words, reason in (
        ("inference_mode", "inference_mode turns the cache off"),
        ("cache_enabled=False", "the cache is switched off"),
    ):
        if words in text:
            reasons[None] = reason
    return reasons


def _find(profile: Profile, reasons: dict[tuple[int, ...] | None, str]) -> Iterator[Finding]:
    calls = autocast_calls(profile)
    # An operator's first call pays one-off costs, which would hide the casts of the later ones.
    later = [call for call in calls if not profile.first_of_kind[call.operator]]
    calls = later if any(call.cast_s for call in later) else calls
    cast_s, product_s = sum(call.cast_s for call in calls), sum(call.product_s for call in calls)
    if cast_s <= 0.15 * (cast_s + product_s) or cast_s < 0.01 * profile.busy.seconds:
        return
    groups: dict[tuple[Place | None, int], list[Call]] = {}
    for call in calls:
        groups.setdefault((profile.origins.place(call.operator), int(profile.kinds[call.operator])), []).append(call)
    (place, _), own = max(groups.items(), key=lambda item: sum(call.cast_s for call in item[1]))
    paying = [call for call in own if call.cast_s] or own
    name = profile.name(profile.operators[own[0].operator])

    def usual(values: list[float]) -> float:
        return float(np.median(values))

    parts = {
        "the operation itself": usual([call.product_s for call in paying]),
        "casting the weight": usual([call.weight_cast_s for call in paying]),
        "casting the input": usual([call.input_cast_s for call in paying]),
        "allocation": usual([call.allocation_s for call in paying]),
    }
    evidence = f"A call of {name} here is {listing([f'{duration(s)} for {what}' for what, s in parts.items() if s])}. "
    cached = [
        (at, call)
        for (at, _), group in groups.items()
        for call in group
        if call.cached and call.weight_shape == own[0].weight_shape
    ]
    if cached:
        where = listing(sorted({str(at) for at, _ in cached if at})[:3])
        evidence += (
            f"{count(len(cached), 'call')}{f' at {where}' if where else ''} found the weight in autocast's "
            "cache, and took "
            f"{duration(usual([call.product_s + call.cast_s for _, call in cached]))}. "
            "The cache empties when the region ends."
        )
    elif parts["casting the weight"]:
        reason = reasons.get(None) or reasons.get(tuple(own[0].weight_shape or ()))
        evidence += (
            "The weight was never found in the cache: "
            f"{reason or 'each region uses it once, or it is frozen or a view'}."
        )
    first = {
        op: s for op, s in first_call_excess(profile).items() if profile.kinds[op] == profile.kinds[own[0].operator]
    }
    if first:
        evidence += (
            f" The very first call also paid {duration(sum(first.values()))} for loading kernels and first allocations."
        )
    title = f"Casts take {percent(cast_s / (cast_s + product_s))} of the time under autocast"
    yield Finding(KIND, NOTE, title, evidence.strip(), FIX, place, cost_s=cast_s)
