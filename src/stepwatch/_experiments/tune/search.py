"""Tries each change in turn with the baseline, combines the winners, and confirms them on fresh runs."""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepwatch._errors import InputError
from stepwatch._experiments import statistics
from stepwatch._experiments.tune import changes
from stepwatch._experiments.tune.guards.choice import Guard
from stepwatch._experiments.tune.trial import Baseline, Failed, FailedByGuard, Measured, TimedOut, measure
from stepwatch._messages import say
from stepwatch._words import count, duration

BASELINE_S = 6
BASELINES_IN_A_BUDGET = 23  # a smaller budget shortens each run, so that as many still fit
WORTHWHILE = 1.03
MAX_ROUNDS = 5
FEWEST_PAIRS = 3  # of a baseline's run and a change's, to confirm the change
MOST_PAIRS = 6
CONFIRMING_RUNS = 2 * FEWEST_PAIRS
MOST_COMPILING = 10  # times the steps' own time, in a baseline
SLACK_S = 15
COMPILE_SLACK_S = 180
NO_TIME = "not tried: the budget was too small"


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
            self.interval
            and self.interval[0] > 1
            and len(self.pairs) >= FEWEST_PAIRS
            and (self.speedup or 0) > WORTHWHILE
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
    """Within the budget, but for the fewest runs that can confirm a change: three pairs."""

    def __init__(self, guard: Guard, budget_s: float, steps: int | None, numerics: bool) -> None:
        self.guard = guard
        self.experiments: list[Experiment] = []
        self.best: Experiment | None = None  # of the changes that keep the arithmetic
        self.best_with_numerics: Experiment | None = None
        self.interrupted = False
        self.steps = steps
        self._numerics = numerics
        self._budget_s = budget_s
        self._deadline = time.monotonic() + budget_s
        self._run_s = 0.0  # what the next run is expected to take

    def run(self, other_guards: Iterator[Guard]) -> None:
        self.first = self._first_run(other_guards)
        self.compile_s = self.first.compile_s  # with the caches as the user has them
        if self.compile_s > MOST_COMPILING * self.first.seconds:
            # Beside so much compiling, what the steps lose would look too small to try a fix for.
            say(f"Compiling took {duration(self.compile_s)}. Later runs find its cache warm.")
            self.first = self._first_run(iter([]))
        self.baseline = Baseline(self.first)
        self.steps = self.first.run.step_count if self.first.was_cut else None
        self._run_s = self.first.took_s - self.first.compile_s
        steps = count(self.first.run.step_count or 0, "step")
        say(f"Baseline: {steps} in {duration(self.first.seconds)} past start-up{_and_compiling(self.first)}")
        self.interrupted = True
        with contextlib.suppress(KeyboardInterrupt):
            self._search()
            self.interrupted = False

    def _first_run(self, other_guards: Iterator[Guard]) -> Measured:
        seconds = None if self.steps else min(BASELINE_S, max(self._budget_s / BASELINES_IN_A_BUDGET, 1))
        while True:
            say("Recording a baseline")
            try:
                return measure(self.guard, {}, max(4 * self._budget_s, 600), self.steps, seconds)
            except FailedByGuard as failure:
                other = next(other_guards, None)
                if other is None:
                    raise InputError(f"the script {failure}. {self.guard.weakness}") from None
                say(f"The script {failure}. Trying another guard.", *other.description())
                self.guard = other
            except Failed as failure:
                raise InputError(
                    f"the script, with nothing changed, {str(failure).rstrip('.')}. "
                    f"If it works by itself, tune's guard may be the cause. {self.guard.weakness}"
                ) from None

    def _search(self) -> None:
        self.experiments = self._proposed()
        self._try_each_once()
        for _ in range(1, MAX_ROUNDS):
            undecided = [experiment for experiment in self.experiments if not experiment.decided]
            if not undecided or self._spare_s() < (len(undecided) + 1) * self._run_s:
                break
            self._round(undecided)
        self.best = self._confirm([e for e in self.experiments if e.keeps_arithmetic])
        if any(e.promising and not e.keeps_arithmetic for e in self.experiments):
            if self.best is None or self._left_s() > CONFIRMING_RUNS * self._run_s:
                self.best_with_numerics = self._confirm(self.experiments)
            else:
                say("The budget is too small to confirm the changes that may change numbers as well.")

    def _proposed(self) -> list[Experiment]:
        """The most promising first, in case the budget does not allow all."""
        names = changes.KEEP_ARITHMETIC + changes.CHANGE_NUMBERS * self._numerics
        proposals = [(name, proposal) for name in names for proposal in changes.module(name).propose(self.baseline)]
        found = []
        for name, proposal in proposals:
            needed = dict([pair for pair in proposals if pair[0] == proposal.needs][-1:])
            finding = proposal.finding and self.baseline.finding(proposal.finding)
            if needed or not proposal.needs:
                found.append(Experiment({**needed, name: proposal}, finding.saves_s if finding else None))
        return sorted(found, key=lambda experiment: (-(experiment.predicted_s or 0), len(experiment.changes)))

    def _try_each_once(self) -> None:
        for number, experiment in enumerate(self.experiments):
            # Time is set aside for confirming only once there is something to confirm.
            has_winner = any(each.promising for each in self.experiments)
            available_s = self._spare_s() if has_winner else self._left_s()
            if number and available_s < self._run_s:
                experiment.failure = NO_TIME
            elif measured := self._measure(experiment, available_s if number else math.inf):
                experiment.pairs.append((self.first, measured))

    def _confirm(self, experiments: list[Experiment]) -> Experiment | None:
        winners = sorted((e for e in experiments if e.promising), key=lambda e: e.speedup or 0)
        if not winners:
            return None
        # Where two values of one setting won, the better one counts.
        combination = Experiment({name: proposal for winner in winners for name, proposal in winner.changes.items()})
        # The best of several may have been lucky. One that had no rival was not chosen, so its runs count.
        if sum(bool(experiment.pairs) for experiment in self.experiments) == 1:
            combination.pairs = list(winners[0].pairs)
        say(f"Confirming on fresh runs: {combination.words}")
        over_s = 2 * (FEWEST_PAIRS - len(combination.pairs)) * self._run_s - self._left_s()
        if over_s > 0:
            say(f"The fewest runs that can confirm it may take {duration(over_s)} more than the budget. Ctrl-C stops.")
        while not combination.failure and self._needs_another_pair(combination):
            self._round([combination])
        return combination

    def _needs_another_pair(self, combination: Experiment) -> bool:
        pairs = len(combination.pairs)
        may_go_on = pairs < MOST_PAIRS and self._left_s() >= 2 * self._run_s
        return pairs < FEWEST_PAIRS or (may_go_on and not combination.established)

    def _round(self, experiments: list[Experiment]) -> None:
        """Each of them and the baseline, in random order. After Ctrl-C, the pairs that are whole still count."""
        order: list[Experiment | None] = [*experiments, None]
        random.shuffle(order)
        baseline = None
        results: dict[Experiment, Measured] = {}
        for experiment in order:
            if experiment is None:
                baseline = self._measure_baseline()
            elif measured := self._measure(experiment):
                results[experiment] = measured
            while baseline is not None and results:
                done, result = results.popitem()
                done.pairs.append((baseline, result))

    def _measure_baseline(self) -> Measured:
        try:
            return self._measure_alike({}, self._patience_s({}), "baseline")
        except Failed as failure:
            raise InputError(f"the script, run again with nothing changed, {failure}") from None

    def _measure(self, experiment: Experiment, available_s: float = math.inf) -> Measured | None:
        values = {name: proposal.value for name, proposal in experiment.changes.items()}
        patience_s = self._patience_s(values)
        try:
            return self._measure_alike(values, min(patience_s, available_s), experiment.words)
        except Failed as failure:
            budget_ran_out = isinstance(failure, TimedOut) and available_s < patience_s
            experiment.failure = NO_TIME if budget_ran_out else str(failure)
            say(f"  {experiment.words}: {experiment.failure}")
            return None

    def _measure_alike(self, values: dict[str, Any], timeout_s: float, words: str) -> Measured:
        measured = measure(self.guard, values, timeout_s, self.steps)
        if measured.run.step_count != self.first.run.step_count and self.first.run.steps.signal != "loop":
            raise Failed(f"ran {measured.run.step_count} steps, and not {self.first.run.step_count}")
        if "compile" not in values:
            self._run_s = measured.took_s - measured.seconds + self.first.seconds
        say(f"  {duration(measured.seconds):>8}  {words}{_and_compiling(measured)}")
        return measured

    def _patience_s(self, values: dict[str, Any]) -> float:
        return 3 * self.first.took_s + (COMPILE_SLACK_S if "compile" in values else SLACK_S)

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _spare_s(self) -> float:
        """What is left once a confirmation has been paid for."""
        return self._left_s() - CONFIRMING_RUNS * self._run_s


def _and_compiling(measured: Measured) -> str:
    return f" (and {duration(measured.compile_s)} of compiling)" if measured.compile_s else ""
