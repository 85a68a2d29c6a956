"""What a search found, as JSON and as text."""

from __future__ import annotations

from typing import IO, Any

import numpy as np
from rich.console import Console

from stepwatch._experiments.tune import changes
from stepwatch._experiments.tune.editor import Editor
from stepwatch._experiments.tune.search import NO_TIME, Experiment, Search
from stepwatch._model import PROBLEM, SCHEMA, plain
from stepwatch._render import summary, terminal
from stepwatch._words import count, duration, size


def summarise(search: Search) -> dict[str, Any]:
    found = {
        "schema": SCHEMA,
        "steps": search.first.run.step_count,
        "guard": search.guard.name,
        "baseline_s": search.first.seconds,
        "compile_s": search.compile_s,
        **_combination(search, search.best),
        "may_change_numbers": _combination(search, search.best_with_numerics) if search.best_with_numerics else None,
        "unconfirmed_speedup": _unconfirmed(search.best),
        "experiments": [_experiment(experiment) for experiment in search.experiments],
        "interrupted": search.interrupted,
    }
    predicted = {proposal.finding for experiment in search.experiments for proposal in experiment.changes.values()}
    problems = [f for f in search.baseline.report.findings if f.severity == PROBLEM and f.kind not in predicted]
    found["not_tried"] = [f"{f.title}{f' ({f.place})' if f.place else ''}. {f.fix}" for f in problems]
    return plain(found)


def _unconfirmed(best: Experiment | None) -> float | None:
    """A change that won every pair, but by amounts too uneven for so few to establish, is not "nothing"."""
    return best.speedup if best and best.promising and not best.established else None


def _experiment(experiment: Experiment) -> dict[str, Any]:
    baseline_s = float(np.mean([before.seconds for before, _ in experiment.pairs])) if experiment.speedup else 0.0
    interval = experiment.interval
    return {
        "settings": {name: proposal.value for name, proposal in experiment.changes.items()},
        "words": experiment.words,
        "keeps_arithmetic": experiment.keeps_arithmetic,
        "runs": len(experiment.pairs),
        "predicted_s": experiment.predicted_s,
        "saves_s": experiment.speedup and baseline_s * (1 - 1 / experiment.speedup),
        "interval_s": interval and [baseline_s * (1 - 1 / max(bound, 1e-3)) for bound in interval],
        "compile_s": experiment.pairs[0][1].compile_s if experiment.pairs else None,
        "failure": experiment.failure,
        "remarks": _remarks(experiment) if experiment.speedup else [],
    }


def _combination(search: Search, best: Experiment | None) -> dict[str, Any]:
    if best is None or not best.established:
        remarks = (
            [f"The best combination was not confirmed on fresh runs{f': it {best.failure}' if best.failure else ''}."]
            if best
            else []
        )
        return {"speedup": 1.0, "speedup_interval": None, "changes": [], "diff": None, "remarks": remarks}
    editor, rows = Editor(search.baseline.report.name), []
    for name in reversed(changes.NAMES):
        if proposal := best.changes.get(name):
            finding = proposal.finding and search.baseline.finding(proposal.finding)
            loaders = search.baseline.loader_places() if "DataLoader" in proposal.words else []
            place = loaders[0] if loaders else finding.place if finding else None
            edited = changes.module(name).edit(editor, search.baseline, proposal.value)
            rows.append(
                {"setting": name, "value": proposal.value, "words": proposal.words, "place": place, "in_diff": edited}
            )
    return {
        "speedup": best.speedup,
        "speedup_interval": best.interval,
        "changes": rows,
        "diff": editor.diff() or None,
        "remarks": _remarks(best),
    }


def _remarks(experiment: Experiment) -> list[str]:
    before, after = experiment.pairs[-1]
    found = [_about_losses(before.losses, after.losses, experiment.pairs[0][0].losses)]
    if before.peak_bytes and abs(after.peak_bytes / before.peak_bytes - 1) > 0.1:
        found.append(f"Peak memory changed from {size(before.peak_bytes)} to {size(after.peak_bytes)}.")
    if "num_workers" in experiment.changes:
        found.append("Each worker is a process with memory of its own, which is not counted here.")
    steps = after.run.step_count or 1
    extra_s = float(np.mean([new.one_off_s - old.one_off_s for old, new in experiment.pairs]))
    if "compile" in experiment.changes:
        extra_s += max(new.compile_s for _, new in experiment.pairs)
    gain_s = float(
        np.mean([old.seconds - old.one_off_s - new.seconds + new.one_off_s for old, new in experiment.pairs])
    )
    if extra_s > 0.05 * before.seconds and gain_s > 0.03 * before.seconds:
        found.append(
            f"It costs {duration(extra_s)} once, "
            f"and pays back after {count(np.ceil(extra_s / gain_s * steps), 'step')}."
        )
    return found


def _about_losses(before: np.ndarray, after: np.ndarray, again: np.ndarray) -> str:
    def same(one: np.ndarray, other: np.ndarray) -> bool:
        return len(one) == len(other) and np.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True)

    if not len(before) or not len(after):
        return "The loss curves were not compared: no loss was seen."
    if same(before, after):
        return "The loss curve is unchanged."
    old, new = (losses[-(len(losses) // 4 + 1) :].mean() for losses in (before, after))
    text = f"The loss curve changed: its last quarter has a mean of {new:.5g}, and the baseline's has {old:.5g}."
    return text + ("" if same(before, again) else " It also differs between two runs of the baseline.")


def show(found: dict[str, Any], file: IO[str]) -> None:
    def paint(out: Console) -> None:
        out.print(terminal.text(_headline(found), "bold"))
        if found["compile_s"]:
            out.print(terminal.text(f"Compiling is left out. It took {duration(found['compile_s'])} in the first run."))
        sections = [
            _table(title, [e for e in found["experiments"] if e["keeps_arithmetic"] == keeps])
            for keeps, title in ((True, "Changes that keep the arithmetic"), (False, "Changes that may change numbers"))
        ]
        terminal.print_sections(out, [section for section in sections if section.rows], [])
        _print_edit(out, "The edit to make", found)
        if (other := found["may_change_numbers"]) and other["changes"]:
            _print_edit(out, f"With changes to the numbers, {other['speedup']:.2f} times as fast", other)
        terminal.print_sections(
            out, [], [f"Not tried, since it needs your own edit: {text}" for text in found["not_tried"]]
        )

    terminal.draw(file, paint)


def _headline(found: dict[str, Any]) -> str:
    over = f"over {count(found['steps'], 'step')}" if found["steps"] else "over the whole script"
    if found["changes"]:
        low, high = found["speedup_interval"]
        return f"{found['speedup']:.2f} times as fast past start-up (95% interval {low:.2f} to {high:.2f}), {over}."
    if found["interrupted"]:
        return "Interrupted before any change was confirmed."
    if found["unconfirmed_speedup"]:
        return (
            f"Not confirmed: it looked {found['unconfirmed_speedup']:.2f} times as fast, but runs vary. Raise --budget."
        )
    if (found["may_change_numbers"] or {}).get("changes"):
        return "Nothing that keeps the arithmetic helped."
    if any(experiment["failure"] == NO_TIME for experiment in found["experiments"]):
        return f"Nothing that was tried helped, {over}. For the rest, raise --budget."
    return (
        f"Nothing helped, {over}."
        if found["experiments"]
        else "Nothing helped: the baseline shows nothing that a setting could fix."
    )


def _table(title: str, experiments: list[dict[str, Any]]) -> summary.Section:
    rows, remarks = [], []
    for e in experiments:
        interval = " to ".join(map(duration, e["interval_s"])) if e["interval_s"] else "-"
        rows.append(
            [
                duration(e["predicted_s"]),
                "failed" if e["failure"] not in (None, NO_TIME) else duration(e["saves_s"]),
                interval,
                str(e["runs"]),
                e["words"],
            ]
        )
        remarks += [
            f"{e['words']}: {text}" for text in [e["failure"], *(r for r in e["remarks"] if "pays back" in r)] if text
        ]
    return summary.Section(
        title, ["predicted", "saved", "95% interval", "runs", "change"], rows, (4,), "\n".join(remarks)
    )


def _print_edit(out: Console, title: str, found: dict[str, Any]) -> None:
    if found["changes"]:
        out.print()
        out.print(terminal.text(title, "bold"))
    for change in found["changes"]:
        place = f"{change['place']['file']}:{change['place']['line']}: " if change["place"] else ""
        out.print(terminal.text(f"   {place}{change['words']}{'' if change['in_diff'] else ' (by hand)'}"))
    for remark in found["remarks"]:
        out.print(terminal.text(f"   {remark}"))
    if found["diff"]:
        out.print()
        out.print(terminal.text(found["diff"].replace("\r\n", "\n")), soft_wrap=True, end="")
