"""The report's first sentence after its headline: what can be won, or else what limits the run."""

from __future__ import annotations

from stepwatch._analyse.run import Run
from stepwatch._model import PROBLEM, Gpu, Report
from stepwatch._words import count, duration, listing, percent

IDLE_PCT, SATURATED_PCT = 50, 85
TENSOR_CORES = 8  # the compute capability from which a GPU has TF32 and bfloat16


def of_problems(report: Report) -> str | None:
    problems = [finding for finding in report.findings if finding.severity == PROBLEM]
    if not problems:
        return None
    saves = sum(finding.saves_s or 0 for finding in problems)
    won = (
        f"About {duration(saves)} ({percent(saves / report.wall_s)}) can be won back."
        if saves and report.wall_s
        else ""
    )
    if any(finding.kind == "carried-state" for finding in problems):
        return f"State carried over from earlier in the run spoils the results. {won}".strip()
    return won or f"{count(len(problems), 'problem')} found."


def of_run(report: Report, run: Run) -> str:
    return of_problems(report) or f"No problem found. {_limit(run)}"


def _limit(run: Run) -> str:
    phases = run.phases
    model_s = phases["forward_s"] + phases["backward_s"] + phases["optimizer_s"] + phases["evaluation_s"]
    share = percent(min(model_s / run.past_startup_s, 1))
    if run.past_startup_s < 0.1 * run.wall_s:
        return "Nearly all of this run is start-up."
    if model_s < run.past_startup_s / 2:
        line = run.place(run.top_line(run.true > 0))
        return f"The costliest line past start-up is {line}." if line else ""
    if not run.on_device:
        return f"The model's own arithmetic on the CPU is the limit: {share} of the run past start-up."
    if run.utilisation is not None and run.utilisation < 60:
        return f"The model takes {share} of the run past start-up, with the GPU at {run.utilisation:.0f}% utilisation."
    options = _unused_options(run)
    return f"The GPU's work on the model is the limit: {share} of the run past start-up." + (
        f" You could try {listing(options)}." if options else ""
    )


def _unused_options(run: Run) -> list[str]:
    settings, phases, options = run.settings, run.phases, []
    statements = run.stacks.statements()
    mixed = settings.get("frameworks") or any("autocast" in call for s in statements for call in s.calls)
    modern = (run.recording.last("device").get("capability") or 0) >= TENSOR_CORES
    if settings.get("dtype") == "torch.float32" and not mixed:
        options.append("mixed precision (`torch.autocast`, if your loss tolerates 16 bits)")
        if modern and settings.get("tf32") is False:
            options.append('TF32 (`torch.set_float32_matmul_precision("high")`, with slightly less precise products)')
    if settings.get("fused") is False and phases["optimizer_s"] > 0.1 * run.past_startup_s:
        options.append("`fused=True` in the optimizer (Adam, AdamW or SGD)")
    if not run.notes["compilation"] and run.past_startup_s > 120:
        options.append("`torch.compile` (if shapes are fixed, for about a minute's compilation)")
    return options


def of_utilisation(gpus: list[Gpu]) -> str:
    means = {gpu.name: gpu.mean_pct for gpu in gpus if gpu.mean_pct is not None}
    if not means:
        return "Utilisation is unavailable, as it is under MIG and on some drivers."
    used = [mean for mean in means.values() if mean >= 1] or list(means.values())
    mean, subject = sum(used) / len(used), "The GPU was" if len(used) == 1 else "The GPUs were"
    unused = f" {count(len(means) - len(used), 'other GPU')} did nothing." if len(used) < len(means) else ""
    if mean >= SATURATED_PCT:
        return (
            f"{subject} saturated: some kernel ran {mean:.0f}% of the time, "
            f"which says nothing of how well it used the GPU.{unused}"
        )
    state = "mostly idle" if mean < IDLE_PCT else "partly idle"
    return (
        f"{subject} {state}: {mean:.0f}% utilisation on average.{unused} To see what it waits for: "
        "stepwatch run train.py"
    )
