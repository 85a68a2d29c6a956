"""The report of a profiler trace."""

from __future__ import annotations

import numpy as np

from stepwatch import _findings
from stepwatch import _model as model
from stepwatch._analyse.steady import find_steady
from stepwatch._analyse.trace import operators
from stepwatch._analyse.trace.profile import Profile
from stepwatch._read.trace import KERNEL
from stepwatch._report import trace_lanes, verdict
from stepwatch._words import count, duration, percent

MAX_LINES = 100


def figures(profile: Profile) -> tuple[model.Device, model.Input]:
    busy, fetched = profile.busy, len(profile.fetches) > 0
    loading = model.Input(profile.fetch_s, profile.exposed_fetch_s) if fetched else model.Input()
    if not len(profile.work):
        return model.Device(), loading
    kernels = int((profile.work["kind"] == KERNEL).sum())
    span_s = float(busy.end[-1] - busy.start[0]) * 1e-9
    return model.Device(
        profile.trace.device_name, span_s, busy.seconds, kernels, profile.exposed_s(profile.collectives)
    ), loading


def build(profile: Profile, earlier: list[model.Finding] | None = None) -> model.Report:
    device, loading = figures(profile)
    times = (profile.steps["end"] - profile.steps["start"]) * 1e-9
    report = model.Report(
        source="trace",
        name=profile.trace.name,
        wall_s=profile.wall_s,
        steps=len(times) or None,
        idle={name: profile.idle_s(name) for name in profile.idle} if len(profile.work) else None,
        input=loading,
        device=device,
        findings=_findings.find("in_trace", profile, profile.wall_s - profile.busy.seconds / 4, earlier),
        lines=_lines(profile),
        operators=operators.costliest(profile),
        settings={"gpu": device.name, "ranks": profile.trace.ranks},
        notices=profile.trace.notices + _lacks(profile),
        _detail=model.Detail(step_times=times, unfinished=list(profile.trace.notices)),
    )
    if len(times):
        steady = find_steady(times)
        report.step_time = model.StepTime(float(times[0]), steady.typical_s, steady.warmup)
    detail = report._detail
    detail.step_lines = {(line.file, line.line): (line.true_s or 0) / (report.steps or 1) for line in report.lines}
    detail.typical_step, detail.arrows = trace_lanes.typical_step(profile)
    detail.all_spans = lambda: trace_lanes.all_spans(profile)
    if len(profile.work):
        edges = np.linspace(*profile.window, 301).astype(np.int64)
        share = np.diff(profile.busy.before(edges)) / np.maximum(np.diff(edges), 1)
        detail.series["GPU busy (%)"] = ((edges[1:] - edges[0]) * 1e-9, 100 * share)
    report.verdict = verdict.of_problems(report) or f"No problem found. {_limit(profile)}".strip()
    return report


def _limit(profile: Profile) -> str:
    if not len(profile.work):
        return ""
    if profile.first_use.seconds > profile.wall_s / 2:
        return "Most of this trace is start-up."
    # Before its first recorded operation, the device may have been busy with work that the trace does not hold.
    unknown_s = float(profile.idle["already_launched_s"][0]) * 1e-9
    busy = profile.busy.seconds / (profile.wall_s - unknown_s) if profile.wall_s > unknown_s else 0.0
    if busy > 0.7:
        return f"The GPU's own work is the limit: it is busy for {percent(busy)} of the time."
    return f"The GPU is busy for {percent(busy)} of the time."


def _lines(profile: Profile) -> list[model.Line]:
    rows, places = profile.operators, profile.origins.place_numbers
    host = np.bincount(places, (rows["end"] - rows["start"]) * (profile.top == np.arange(len(rows))), 1) * 1e-9
    true = np.bincount(places, operators.device_ns(profile), 1) * 1e-9 if len(profile.work) else host
    lines: dict[model.Place, model.Line] = {}
    for text in np.flatnonzero(host + true).tolist():
        if place := profile.origins.place_named(text):
            line = lines.setdefault(place, model.Line(place.file, place.line, 0.0, 0.0, place.code))
            line.host_s, line.true_s = line.host_s + host[text], line.true_s + true[text]
    return sorted(lines.values(), key=lambda line: -(line.true_s or 0))[:MAX_LINES]


def _lacks(profile: Profile) -> list[str]:
    trace, rows, wanted, found = profile.trace, profile.operators, [], []
    if not len(profile.work):
        found.append("The trace has no device work. If the job uses a GPU, add ProfilerActivity.CUDA to `activities`.")
    if not len(rows):
        wanted.append("operators (ProfilerActivity.CPU)")
    elif not trace.name.removesuffix(".gz").endswith((".sqlite", ".db")):
        wanted += ["steps (a `schedule`, and `prof.step()`)"] * (not len(profile.steps))
        wanted += ["source locations (`with_stack=True`)"] * (not len(trace.frames) and not rows["stack"].any())
        wanted += ["shapes (`record_shapes=True`)"] * (not (rows["shapes"] > 1).any())
    if wanted:
        found.append(f"The trace lacks {'; '.join(wanted)}.")
    if len(trace.frames) and len(profile.work):
        found.append("Recording stacks slows the host, so gaps between kernels are longer than without the profiler.")
    if len(profile.work) and (queued := profile.idle["already_launched_s"][1:].sum() * 1e-9) > 0.25 * profile.wall_s:
        found.append(
            f"For {duration(queued)} of the idle time the host is not shown to be the cause: "
            "the next operation had been "
            "launched, or its launch is not in the trace. Work inside CUDA graphs may have gone unrecorded."
        )
    if (unlinked := int((profile.launch < 0).sum())) > len(profile.work) / 50:
        found.append(
            f"{count(unlinked, 'device operation')} have no launch in the trace, "
            "so their gaps are not blamed on the host."
        )
    return found
