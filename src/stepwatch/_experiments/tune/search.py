"""Tries each change in turn with the baseline, combines the winners, and confirms them on fresh runs."""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepwatch._errors import InputError
from stepwatch._experiments import statistics
from stepwatch._experiments.tune import changes
from stepwatch._experiments.tune.trial import Baseline, Failed, Measured, measure
from stepwatch._launch.command import Command
from stepwatch._words import count, duration

BASELINE_S = 6
WORTHWHILE = 1.03
MAX_ROUNDS = 5
CONFIRMING_ROUNDS = range(3, 7)


@dataclass(eq=False)
class Experiment:
    changes: dict[str, changes.Proposal]
    predicted_s: float | None = None
    pairs: list[tuple[Measured, Measured]] = field(default_factory=list)  # the baseline's run, and its own
    failure: str | None = None

    @property
    def words(self) -> str:
        return "; ".join(proposal.words for proposal in self.changes.values())

    @property
    def keeps_arithmetic(self) -> bool:
        return all(name in changes.KEEP_ARITHMETIC for name in self.changes)

    @property
    def speedup(self) -> float | None:
        return math.exp(self._logs().mean()) if self.pairs and not self.failure else None

    @property
    def interval(self) -> tuple[float, float] | None:
        bounds = statistics.mean_interval(self._logs()) if self.speedup else None
        return bounds and (math.exp(bounds[0]), math.exp(min(bounds[1], 50)))

    @property
    def established(self) -> bool:
        return bool(
            self.interval and self.interval[0] > 1 and len(self.pairs) >= 3 and (self.speedup or 0) > WORTHWHILE
        )

    @property
    def promising(self) -> bool:
        """Enough to be worth confirming. Only the confirmation makes a claim."""
        return self.established or bool(
            self.speedup and self._logs().min() > math.log(1.25 if len(self.pairs) == 1 else 1.1)
        )

    @property
    def decided(self) -> bool:
        hopeless = self.speedup and (self.speedup < 0.8 or (len(self.pairs) > 1 and self.speedup < WORTHWHILE))
        return bool(self.failure or hopeless or (len(self.pairs) > 1 and self.promising))

    def _logs(self) -> np.ndarray:
        return np.log([before.seconds / after.seconds for before, after in self.pairs])


class Search:
    def __init__(
        self, job: Command, budget_s: float, steps: int | None, numerics: bool, say: Callable[[str], None]
    ) -> None:
        self.experiments: list[Experiment] = []
        self.best: Experiment | None = None  # of the changes that keep the arithmetic
        self.best_with_numerics: Experiment | None = None
        self.interrupted = False
        self.steps = steps
        self._job, self._numerics, self._say = job, numerics, say
        self._budget_s, self._deadline = budget_s, time.monotonic() + budget_s

    def run(self) -> None:
        self._say("Recording a baseline")
        try:
            self.first = measure(
                self._job, {}, max(4 * self._budget_s, 600), self.steps, None if self.steps else BASELINE_S
            )
        except Failed as failure:
            raise InputError(f"the script, with nothing changed, {failure}") from None
        self.baseline = Baseline(self.first)
        stopped = self.first.run.recording.last("end").get("reason") == "steps"
        self.steps = self.first.run.step_count if stopped else None
        self._say(
            f"Baseline: {count(self.first.run.step_count or 0, 'step')} in {duration(self.first.seconds)} past start-up"
        )
        self.interrupted = True
        with contextlib.suppress(KeyboardInterrupt):
            self._search()
            self.interrupted = False

    def _search(self) -> None:
        names = changes.KEEP_ARITHMETIC + changes.CHANGE_NUMBERS * self._numerics
        proposals = [(name, proposal) for name in names for proposal in changes.module(name).propose(self.baseline)]
        for name, proposal in proposals:
            needed = dict([pair for pair in proposals if pair[0] == proposal.needs][-1:])
            found = proposal.finding and self.baseline.finding(proposal.finding)
            if needed or not proposal.needs:
                self.experiments.append(Experiment({**needed, name: proposal}, found.saves_s if found else None))
        confirming_s = 2 * CONFIRMING_ROUNDS.start * self.first.took_s * (1 + self._numerics)
        for number in range(MAX_ROUNDS):
            undecided = [experiment for experiment in self.experiments if not experiment.decided]
            if not undecided or (number and self._left_s() < confirming_s + (len(undecided) + 1) * self.first.took_s):
                break
            self._round(undecided, None if number else self.first)
        self.best = self._confirm([e for e in self.experiments if e.keeps_arithmetic])
        if any(e.promising and not e.keeps_arithmetic for e in self.experiments):
            self.best_with_numerics = self._confirm(self.experiments)

    def _confirm(self, experiments: list[Experiment]) -> Experiment | None:
        winners = sorted((e for e in experiments if e.promising), key=lambda e: e.speedup or 0)
        if not winners:
            return None
        # Where two values of one setting won, the better one counts.
        combination = Experiment({name: proposal for winner in winners for name, proposal in winner.changes.items()})
        self._say(f"Confirming on fresh runs: {combination.words}")
        for number in range(1, CONFIRMING_ROUNDS.stop):
            self._round([combination], None)
            enough = number >= CONFIRMING_ROUNDS.start and (
                combination.established or self._left_s() < 2 * self.first.took_s
            )
            if combination.failure or enough:
                break
        return combination

    def _round(self, experiments: list[Experiment], baseline: Measured | None) -> None:
        order: list[Experiment | None] = [*experiments, *[None] * (baseline is None)]
        random.shuffle(order)
        results: dict[Experiment, Measured] = {}
        for experiment in order:
            values: dict[str, Any] = {name: p.value for name, p in experiment.changes.items()} if experiment else {}
            slack_s = 180 if "compile" in values else 15
            try:
                measured = measure(self._job, values, 3 * self.first.took_s + slack_s, self.steps)
                if measured.run.step_count != self.first.run.step_count and self.first.run.steps.signal != "loop":
                    raise Failed(f"ran {measured.run.step_count} steps, and not {self.first.run.step_count}")
            except Failed as failure:
                if experiment is None:
                    raise InputError(f"the script, run again with nothing changed, {failure}") from None
                experiment.failure = str(failure)
                self._say(f"  {experiment.words}: {failure}")
                continue
            self._say(f"  {duration(measured.seconds):>8}  {experiment.words if experiment else 'baseline'}")
            if experiment is None:
                baseline = measured
            else:
                results[experiment] = measured
            while baseline is not None and results:
                done, result = results.popitem()
                done.pairs.append((baseline, result))

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()
