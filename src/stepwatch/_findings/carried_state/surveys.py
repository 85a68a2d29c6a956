"""Looks up what the recorder's surveys saw."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwatch._analyse.growth import split_path
from stepwatch._analyse.run import Run
from stepwatch._analyse.source import Statement
from stepwatch._analyse.trials import Trial
from stepwatch._model import PROBLEM, Finding, Place
from stepwatch._read.recording import Note
from stepwatch._words import listing

Entry = dict[str, Any]


def finding(
    title: str, evidence: str, fix: str, place: Place | None, cause: Place | None = None, level: str = PROBLEM
) -> Finding:
    return Finding("carried-state", level, title, evidence, fix, place, cause, _spoils_result=True)


def during(run: Run, kind: str, trial: Trial) -> list[Note]:
    if not trial.steps:
        return [note for note in run.notes[kind] if note.get("optimizer") in trial.optimizers]
    return run.notes_during(kind, trial)


def at_start(run: Run, trial: Trial) -> Note | None:
    return next(
        (s for s in during(run, "survey", trial) if s["why"] == ("start" if trial.steps else "optimizer")), None
    )


def path_of(run: Run, test: Callable[[Entry], bool]) -> str | None:
    """The plainest name under which something was seen."""
    paths = (path for survey in run.notes["survey"] for path, entry in survey["entries"].items() if test(entry))
    return min(paths, key=lambda path: split_path(path)[2].count("."), default=None)


def name_of(path: str | None, default: str) -> str:
    return f"`{split_path(path)[2]}`" if path else default


def assignments(run: Run, path: str) -> list[Statement]:
    """The statements that bind the variable at the root of a path."""
    file, function, name = split_path(path)
    root = name.partition(".")[0].partition("[")[0]
    return [s for s in run.stacks.source(file).statements if s.scope == function and root in s.writes]


def made_at(run: Run, path: str | None) -> Place | None:
    found = assignments(run, path) if path else []
    return run.stacks.place_of_statement(found[0]) if found else None


def shown(values: list[Any]) -> str:
    texts = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
    return ", then ".join(texts[:4]) + (" and so on" if len(texts) > 4 else "")


def step_counts(run: Run) -> str:
    return listing([f"{trial.steps:,}" for trial in run.trials[:6]] + ["so on"] * (len(run.trials) > 6))
