"""Splits one process's run into trials: stretches of steps that each train a model from its start."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.steps import LOOP, Steps
from stepwatch._analyse.timeline import Timeline
from stepwatch._read.recording import Note, Recording

MAX_TRIALS = 1000


@dataclass
class Trial:
    first: int  # its steps are first..stop - 1
    stop: int
    begin: int = 0  # marks
    end: int = 0
    optimizers: list[int] = field(default_factory=list)
    loaders: list[int] = field(default_factory=list)
    epochs: int | None = None
    samples: int | None = None

    @property
    def steps(self) -> int:
        return self.stop - self.first


def find_trials(recording: Recording, timeline: Timeline, steps: Steps) -> list[Trial]:
    if not len(steps):
        return []
    starts = _Starts(recording, timeline, steps)
    firsts = sorted({0, *starts.new_optimizers(), *starts.new_models(), *starts.reloads()} - {len(steps)})
    if len(firsts) > MAX_TRIALS or len(firsts) > len(steps) / 2:
        firsts = [0]  # something is rebuilt in every step
    trials = [Trial(first, stop) for first, stop in zip(firsts, [*firsts[1:], len(steps)], strict=True)]
    updates = timeline.of_kind(fmt.UPDATE_END)
    made = {note["id"]: timeline.mark_before(note["t"]) for note in recording.notes["optimizer"]}
    for trial in trials:
        trial.begin, trial.end = int(steps.begins[trial.first]), int(steps.ends[trial.stop - 1])
        own = updates[slice(*np.searchsorted(updates, [trial.begin, trial.end], "right"))]
        trial.optimizers = np.flatnonzero(np.bincount(timeline.owner[own])).tolist()
        # Building the model is not part of the first step.
        ready = [made[number] + 1 for number in trial.optimizers if number in made]
        if trial.first and ready and trial.begin < max(ready) < steps.ends[trial.first]:
            trial.begin = steps.begins[trial.first] = max(ready)
        _count_data(recording, timeline, steps, trial)
    return trials + _empty_trials(recording, timeline, steps, trials)


def alike(one: list[float], other: list[float]) -> bool:
    """Whether two samples of a tensor point the same way. Training turns them little, unlike a new draw."""
    return bool(np.dot(one, other) > 0.8 * np.linalg.norm(one) * np.linalg.norm(other))


def drawn_afresh(before: Note, after: Note) -> bool:
    pairs = [(values, before["prints"].get(serial)) for serial, values in after["prints"].items() if any(values or [])]
    return bool(pairs) and all(
        old and any(old) and np.dot(new, old) < 0.5 * np.linalg.norm(new) * np.linalg.norm(old) for new, old in pairs
    )


def _count_data(recording: Recording, timeline: Timeline, steps: Steps, trial: Trial) -> None:
    window = slice(trial.begin, trial.end)
    kind, owner, training = timeline.kind[window], timeline.owner[window], steps.zone[window] == LOOP
    batches = np.bincount(owner[(kind == fmt.FETCHED) & training])
    trial.loaders = np.flatnonzero(batches).tolist()
    if trial.loaders:
        main = int(batches.argmax())
        trial.epochs = max(int(((kind == fmt.PASS) & (owner == main) & training).sum()), 1)
        size = next((note["batch_size"] for note in recording.notes["loader"] if note["id"] == main), None)
        # A brief mark stands for a step with as many batches as the fully marked ones have.
        brief = timeline.brief[window] & training
        ends = steps.ends[trial.first : trial.stop]
        full = ~timeline.brief[ends - 1] & ~timeline.brief[steps.begins[trial.first : trial.stop]]
        fetched = np.append(0, np.cumsum((kind == fmt.FETCHED) & (owner == main)))
        each = np.diff(
            fetched[np.maximum([steps.begins[trial.first : trial.stop], ends], trial.begin) - trial.begin], axis=0
        )[0]
        if brief.any() and full.any():
            batches[main] = each[full].sum() + np.median(each[full]) * (~full).sum()
        trial.samples = size and size * int(batches[main])
        # A loader built anew for each epoch has a new number each time.
        if len(trial.loaders) > 2 and trial.epochs == 1:
            trial.epochs = int(((kind == fmt.PASS) & training).sum())
            trial.samples = size and size * int(batches.sum())


def _empty_trials(recording: Recording, timeline: Timeline, steps: Steps, trials: list[Trial]) -> list[Trial]:
    """Optimizers that were built where the last trial's was, after it, and never took a step."""
    nodes = {note["node"] for note in recording.notes["optimizer"] if note["id"] in trials[-1].optimizers}
    later = [note for note in recording.notes["optimizer"] if timeline.mark_before(note["t"]) >= trials[-1].end]
    marks = [(timeline.mark_before(note["t"]), note["id"]) for note in later if note["node"] in nodes]
    return [Trial(len(steps), len(steps), mark, mark, [number]) for mark, number in marks[:MAX_TRIALS]]


class _Starts:
    """Each method gives the steps at which, by its evidence, a trial begins."""

    def __init__(self, recording: Recording, timeline: Timeline, steps: Steps) -> None:
        self.notes, self.timeline, self.steps = recording.notes, timeline, steps

    def _step_at(self, mark: int) -> int:
        return int(np.searchsorted(self.steps.ends, mark))

    def new_optimizers(self) -> list[int]:
        updates = self.timeline.of_kind(fmt.UPDATE_END)
        owners = self.timeline.owner[updates]
        edges = np.flatnonzero(np.diff(owners, prepend=-1) | np.diff(owners, append=-1))
        lives: dict[int, list[int]] = {}
        for owner, mark in zip(owners[edges].tolist(), updates[edges].tolist(), strict=True):
            lives.setdefault(owner, [mark, mark])[1] = mark
        own = {note["optimizer"]: set(note["own"]) for note in self.notes["check"]}
        made_at = {note["id"]: note["node"] for note in self.notes["optimizer"]}
        found, busy_until, previous = [], -1, 0
        for owner, (first, last) in lives.items():
            # The same weights under an optimizer from another line are the next stage of one training.
            next_stage = own.get(owner, set()) & own.get(previous, set()) and made_at.get(owner) != made_at.get(
                previous
            )
            if first > busy_until and not next_stage:
                found.append(self._step_at(first))
            if last > busy_until:
                busy_until, previous = last, owner
        return found

    def new_models(self) -> list[int]:
        found = []
        seen: dict[int, set[int]] = {}
        for note in self.notes["check"]:
            earlier = seen.setdefault(note["optimizer"], set())
            if earlier and note["leaves"] and earlier.isdisjoint(note["leaves"]) and note["trained"] == 0:
                found.append(self._step_at(self.timeline.mark_before(note["t"]) - 1))
            earlier.update(note["leaves"])
        return found

    def reloads(self) -> list[int]:
        """One optimizer goes on, while its model is drawn afresh, put back to how it began, or is meant to be."""
        first: dict[int, Note] = {}
        latest: dict[int, Note] = {}
        found = []
        for note in self.notes["weights"]:
            before, latest[note["optimizer"]] = latest.get(note["optimizer"]), note
            if note.get("start") and before and drawn_afresh(before, note):
                found.append(self._step_at(self.timeline.mark_before(note["t"]) + 1))
            if not note.get("start") or first.setdefault(note["optimizer"], note) is note:
                continue
            loads = [load for load in self.notes["load"] if first[note["optimizer"]]["t"] < load["t"] < note["t"]]
            if not loads or not set(map(int, note["prints"])) & set(loads[-1]["parameters"]):
                continue
            same = note["prints"] == first[note["optimizer"]]["prints"] and all(note["prints"].values())
            if same or loads[-1]["aliased"]:
                found.append(self._step_at(self.timeline.mark_before(note["t"]) + 1))
        return found
