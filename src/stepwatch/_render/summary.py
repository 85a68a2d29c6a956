"""The report's figures in words and rows, the same for the terminal and the page."""

from __future__ import annotations

from dataclasses import dataclass

from stepwatch._model import Report
from stepwatch._words import count, duration, percent, size

SLOW_STARTUP_S = 8


@dataclass
class Section:
    title: str
    header: list[str]
    rows: list[list[str]]
    left: tuple[int, ...] = ()
    remark: str | None = None


def label(key: str) -> str:
    return key.removesuffix("_s").replace("startup", "start-up").replace("_", " ")


def headline(report: Report) -> str:
    parts = [duration(report.wall_s)] if report.wall_s else []
    if report.steps:
        parts.append(("about " if report.steps_estimated else "") + count(report.steps, "step"))
    if report.ranks:
        parts.append(count(len(report.ranks), "rank"))
    if report.source == "gpu-log":
        parts.append(count(sum(gpu.samples for gpu in report.gpus), "reading"))
    on_cpu = report.source == "run" and report.settings.get("device") == "cpu"
    where = " on the CPU" if on_cpu else f" on {report.device.name}" if report.device.name else ""
    return f"{report.name}: {', '.join(parts)}{where}."


def _shares(parts: dict[str, float], whole: float) -> str:
    shown = [(key, seconds) for key, seconds in parts.items() if seconds >= 0.005 * whole]
    return ", ".join(f"{label(key)} {duration(seconds)} ({percent(seconds / whole)})" for key, seconds in shown)


def facts(report: Report) -> list[tuple[str, str]]:
    found, step, device = [], report.step_time, report.device
    if report.phases and report.wall_s:
        found.append(("Time", _shares(report.phases, report.wall_s)))
    if step.first_s is not None:
        steady = f"{duration(step.steady_s)} each" if step.steady_s else "no steady state"
        if step.steady_s and step.warmup_steps:
            steady += f" after {count(step.warmup_steps, 'step')} of warm-up"
        elif not step.steady_s and (report.steps or 0) < 5:
            steady = "too few to find a steady state"
        epochs = f"; {count(report.epochs, 'epoch')}" if report.epochs else ""
        found.append(("Steps", f"{steady}; the first took {duration(step.first_s)}{epochs}"))
    if (
        report.input.fetch_s
        and report.input.exposed_s is not None
        and report.input.fetch_s > 0.002 * (report.wall_s or 0)
    ):
        hidden = report.input.fetch_s - report.input.exposed_s
        split = f"{duration(hidden)} hidden behind the GPU's work, {duration(report.input.exposed_s)} exposed"
        found.append(
            (
                "Loading",
                f"{duration(report.input.fetch_s)}: "
                + (split if hidden > 0.01 * report.input.fetch_s else "all exposed"),
            )
        )
    gpu = []
    if device.busy_s is not None and device.span_s:
        gpu.append(
            f"busy for {duration(device.busy_s)} of {duration(device.span_s)} "
            f"({percent(device.busy_s / device.span_s)})"
        )
        gpu.append(count(device.kernels or 0, "kernel"))
    if device.exposed_comm_s:
        gpu.append(f"{duration(device.exposed_comm_s)} of exposed communication")
    if device.utilisation_pct is not None:
        gpu.append(f"{device.utilisation_pct:.0f}% utilisation" + (" in the loop" if report.source == "run" else ""))
    elif device.name and report.source == "run":
        gpu.append("utilisation not measured")
    if device.peak_bytes:
        gpu.append(f"up to {size(device.peak_bytes)} in {'tensors' if report.source == 'run' else 'use'}")
    if gpu:
        found.append(("GPU", ", ".join(gpu)))
    if report.idle and (idle := sum(report.idle.values())):
        found.append(("Idle", _shares(report.idle, idle)))
    if report.overhead_s is not None and report.wall_s:
        found.append(
            ("stepwatch", f"added {duration(report.overhead_s)} ({percent(report.overhead_s / report.wall_s)})")
        )
    return found


def _number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def tables(report: Report, limit: int) -> list[Section]:
    sections = [
        _trials(report, 2 * limit),
        _ranks(report, 2 * limit),
        _timers(report),
        _lines(report, limit),
        _operators(report, limit),
        _gpus(report),
    ]
    return [section for section in sections if section.rows]


def _trials(report: Report, limit: int) -> Section:
    rows = [
        [
            str(n),
            duration(t.wall_s),
            _number(t.epochs),
            _number(t.steps),
            _number(t.samples),
            duration(t.step_s),
            _number(t.parameters),
            duration(t.warmup_s),
        ]
        for n, t in enumerate(report.trials[:limit], 1)
    ]
    header = ["trial", "time", "epochs", "steps", "samples", "each step", "parameters", "warm-up"]
    title = "Trials" if len(report.trials) <= limit else f"The first {limit} of {len(report.trials)} trials"
    return Section(title, header, rows if len(rows) > 1 else [], remark=report.trial_summary)


def _ranks(report: Report, limit: int) -> Section:
    # The rank that waits least is the one that the others wait for.
    ranks = sorted(sorted(report.ranks, key=lambda r: r.waiting_s or 0)[:limit], key=lambda r: r.rank)
    rows = [
        [str(r.rank), duration(r.wall_s), _number(r.steps), duration(r.step_s), duration(r.waiting_s), r.ended or "-"]
        for r in ranks
    ]
    title = "Ranks" if len(report.ranks) <= limit else f"The {limit} of {len(report.ranks)} ranks that wait least"
    waiting = "backward and collectives" if report.source == "run" else "communication"
    return Section(title, ["rank", "time", "steps", "each step", waiting, "ended"], rows, (5,))


def _timers(report: Report) -> Section:
    rows = [
        [duration(t.true_s), duration(t.host_s), _number(t.calls), duration(t.first_s), t.name] for t in report.timers
    ]
    return Section("Your timers", ["true", "host", "calls", "first", "name"], rows, (4,))


def _lines(report: Report, limit: int) -> Section:
    # Set-up is listed only where it is long: every script spends a few seconds on importing torch.
    lines = [line for line in report.lines if not 0.8 * (line.true_s or 0) < (line.startup_s or 0) < SLOW_STARTUP_S]
    lines = [line for line in lines[:limit] if max(line.true_s or 0, line.host_s or 0) > 0.002 * (report.wall_s or 0)]
    if report.device.name is None and report.source == "run":
        rows = [[duration(line.true_s), f"{line.file}:{line.line}", line.code or ""] for line in lines]
        return Section("Costliest lines", ["time", "line", ""], rows, (1, 2))
    rows = [
        [duration(line.true_s), duration(line.host_s), f"{line.file}:{line.line}", line.code or ""] for line in lines
    ]
    if report.source == "trace":
        return Section("Functions that launch the most work", ["device", "host", "where", ""], rows, (2, 3))
    remark = "True time is what a line costs the run. Host time is what time.time() would show."
    return Section("Costliest lines", ["true", "host", "line", ""], rows, (2, 3), remark)


def _operators(report: Report, limit: int) -> Section:
    rows = [
        [
            duration(op.device_s),
            duration(op.host_s),
            _number(op.calls),
            duration(op.first_s),
            duration(op.later_s),
            " ".join(
                filter(
                    None, [op.name, op.shapes, op.module and f"in {op.module}", f"at {op.place}" if op.place else None]
                )
            ),
        ]
        for op in report.operators[:limit]
    ]
    header, skip = (
        ["device", "host", "calls", "first", "later", "operator"],
        all(op.device_s is None for op in report.operators),
    )
    return Section("Costliest operators", header[skip:], [row[skip:] for row in rows], (5 - skip,))


def _gpus(report: Report) -> Section:
    rows = [
        [
            gpu.name,
            _number(gpu.samples),
            "-" if gpu.mean_pct is None else f"{gpu.mean_pct:.0f}%",
            _number(gpu.zero_samples),
        ]
        for gpu in report.gpus
    ]
    return Section("GPUs", ["GPU", "readings", "mean utilisation", "at zero"], rows, (0,))
