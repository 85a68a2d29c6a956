"""The report of one recorded process."""

from __future__ import annotations

import numpy as np

from stepwatch import _findings
from stepwatch import _format as fmt
from stepwatch import _model as model
from stepwatch._analyse.run import Run
from stepwatch._analyse.steps import LOOP, STARTUP
from stepwatch._analyse.trace import operators
from stepwatch._read.recording import exit_code_in
from stepwatch._report import lanes, trials, verdict
from stepwatch._words import count, listing

MAX_LINES = 200
SETTINGS = (
    "torch",
    "threads",
    "cores",
    "device",
    "dtype",
    "tf32",
    "cudnn_benchmark",
    "deterministic",
    "fused",
    "ranks",
)


def build(run: Run, earlier: list[model.Finding] | None = None) -> model.Report:
    steady = run.steady
    fetched = run.fetching.any()
    allocated = run.usage("peak_bytes", in_loop=False)[1]
    report = model.Report(
        source="run",
        name=_name(run),
        wall_s=run.wall_s,
        steps=run.step_count,
        steps_estimated=run.steps.signal == "loop" and run.step_count != len(run.steps),
        epochs=trials.epochs(run),
        overhead_s=run.overhead_between(0, run.wall_s),
        phases=run.phases,
        input=model.Input(
            float(run.host[run.fetching].sum()) if fetched else None,
            float((run.true + run.one_offs.in_loop)[run.fetching].sum()) if fetched else None,
        ),
        device=model.Device(
            name=run.recording.last("device").get("name"),
            utilisation_pct=run.utilisation,
            peak_bytes=int(allocated.max()) if len(allocated) else None,
        ),
        findings=_findings.find("in_run", run, 0.98 * run.past_startup_s, earlier),
        lines=_lines(run),
        trials=trials.table(run),
        trial_summary=trials.summary(run),
        timers=_timers(run),
        settings=_settings(run),
        notices=_notices(run),
        _detail=_detail(run),
    )
    if run.profile is not None:
        report.operators = operators.costliest(run.profile)
    if steady is not None and len(run.step_times):
        report.step_time = model.StepTime(float(run.step_times[0]), steady.typical_s, steady.warmup)
    report.verdict = verdict.of_run(report, run)
    report.notices += _about_operators(run, report)
    return report


def _name(run: Run) -> str:
    script = run.process.get("script") or next(iter(run.stacks.files), None)
    return run.stacks.short_name(script) if script else f"process {run.process['pid']}"


def _lines(run: Run) -> list[model.Line]:
    host, true = (run.stacks.by_line(values.sum(0)) for values in (run.costs.host, run.costs.true))
    ranked = sorted({*host, *true}, key=lambda line: (-max(host.get(line, 0), true.get(line, 0)), line))
    places = [(run.stacks.place_of(*line), line) for line in ranked[:MAX_LINES]]
    early = run.stacks.by_line(run.costs.true[STARTUP])
    return [
        model.Line(p.file, p.line, host.get(line, 0.0), true.get(line, 0.0), p.code, early.get(line, 0.0))
        for p, line in places
    ]


def _timers(run: Run) -> list[model.Timer]:
    latest = {note["name"]: note for note in run.notes["timer"]}
    return [model.Timer(name, n["calls"], n["host_s"], n["true_s"], n["first_s"]) for name, n in latest.items()]


def _settings(run: Run) -> dict[str, object]:
    found = {name: run.settings[name] for name in SETTINGS if name in run.settings}
    found.update(
        python=run.process["python"], platform=run.process["platform"], gpu=run.recording.last("device").get("name")
    )
    loader = run.loader_at(run.fetching) or {}
    found.update(
        {name: loader[name] for name in ("batch_size", "num_workers", "pin_memory", "persistent_workers") if loader}
    )
    return found


def _unfinished(run: Run) -> list[str]:
    found = list(run.recording.notices)
    fault = run.recording.last("fault")
    reason = run.recording.last("end").get("reason")
    code = exit_code_in(run.recording.path.parent)
    if fault:
        found.append(f"Recording stopped early, after a fault in stepwatch ({fault['error']}).")
    elif reason is None:
        found.append("The job was killed, or is still running. This is the run up to its last second or so.")
    elif reason == fmt.ENDED_AT_LIMIT:
        found.append(f"--steps ended the job after {count(run.step_count or 0, 'step')}, without running its clean-up.")
    elif reason == fmt.ENDED_WITH_OTHERS:
        found.append("--steps ended the job when another of its processes reached the limit.")
    elif reason != fmt.ENDED_BY_ITSELF:
        found.append(f"The job ended with {reason}. This is the run up to then.")
    elif code:
        found.append(f"The job failed, with {f'exit code {code}' if code > 0 else f'signal {-code}'}.")
    return found


def _notices(run: Run) -> list[str]:
    found = _unfinished(run)
    last = run.recording.last
    was_cut = last("end").get("reason") in (fmt.ENDED_AT_LIMIT, fmt.ENDED_WITH_OTHERS)
    limit = run.process.get("step_limit")
    if limit and not was_cut and (run.step_count or limit + 1) > limit:
        found.append("--steps had no effect, since the steps could not be counted as they ran. Call stepwatch.step().")
    if run.settings.get("device", "cpu") != "cpu" and not run.timeline.has_device:
        found.append(
            f"Only the host's clock was read on {run.settings['device']}, so a wait may be charged to the wrong line."
        )
    if last("device_error"):
        found.append(f"The device's clock was lost after an error: {last('device_error')['error']}")
    if last("side_stream"):
        found.append(
            "The script uses several streams. Work on the others shows only where the main stream waits for it."
        )
    others = [f"cuda:{i}" for i in last("devices_used").get("indexes", []) if i != last("device").get("index")]
    if others and last("device"):
        found.append(
            f"True times are those of cuda:{last('device')['index']}. Work on {listing(others)} was not timed."
        )
    if last("rival"):
        found.append("A debugger or coverage tool was tracing, so lines were only sampled.")
    if last("other_thread"):
        found.append("Another thread trained too. Its steps are not in this report.")
    if reasons := run.throttling:
        found.append(f"The GPU's clock was held down by {listing(reasons)}.")
    return found


def _about_operators(run: Run, report: model.Report) -> list[str]:
    if run.profile is not None:
        found = [*run.profile.trace.notices]
        if len(run.steps) and run.profiled.all():
            return [*found, "--ops profiled every step and slowed each, so there are no step statistics."]
        return found + [
            f"--ops slowed {count(run.profiled.sum(), 'step')}, which the step statistics leave out."
        ] * bool(run.profiled.any())
    if run.notes["ops_yielded"]:
        return ["--ops gave way to the script's own profiler. Give that one's trace to `stepwatch report`."]
    line = run.top_line(run.true > 0)
    statement = line and run.statement(line)
    casts = statement and any("autocast" in call for block in statement.enclosing() for call in block.calls)
    if casts or any(finding.kind in ("launch-bound", "slow-transfer") for finding in report.findings):
        return [f"To see the operators{' and casts' if casts else ''} inside these lines, run again with --ops."]
    return []


def _detail(run: Run) -> model.Detail:
    detail = model.Detail(step_times=run.step_times, profiled=run.profiled, unfinished=_unfinished(run))
    passes = run.timeline.of_kind(fmt.PASS)
    epochs = np.searchsorted(run.steps.ends, passes[run.steps.zone[passes] == LOOP])
    detail.step_marks = [(int(step), "epoch") for step in np.unique(epochs)[:200] if 0 < step < len(run.steps)]
    detail.step_marks += [(trial.first, f"trial {n}") for n, trial in enumerate(run.trials, 1) if len(run.trials) > 1]
    readings = (
        ("GPU utilisation (%)", "utilisation", 1),
        ("GPU memory in tensors (MB)", "allocated_bytes", 1e-6),
        ("Host memory (MB)", "resident_bytes", 1e-6),
    )
    for title, name, scale in readings:
        at, values = run.usage(name, in_loop=False)
        if len(at) > 1:
            detail.series[title] = (at, values * scale)
    at, cpu = run.usage("cpu_ns", in_loop=False)
    if len(at) > 2:
        detail.series["CPU in use (cores)"] = (at[1:-1], (np.diff(cpu) * 1e-9 / np.diff(at))[:-1])
    detail.sources = {run.stacks.short_name(file): run.stacks.source(file).lines for file in run.stacks.files}
    for (file, line), seconds in run.stacks.by_line(run.true / (run.step_count or 1)).items():
        detail.step_lines[run.stacks.short_name(file), line] = seconds
    detail.typical_step, detail.arrows = lanes.typical_step(run)
    detail.all_spans = lambda: lanes.all_spans(run)
    return detail
