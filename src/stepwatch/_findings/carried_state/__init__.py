from __future__ import annotations

from collections.abc import Iterator, Sequence

from stepwatch._analyse.run import Run
from stepwatch._findings.carried_state import counters, data, training
from stepwatch._model import Finding

KIND = "carried-state"
EXPLANATION = """\
A trial or an epoch inherits state from an earlier one, so its time and its result are not its own.

This is why a first trial can be both slower and better than the rest, which warm-up never explains. stepwatch looks
at your variables as each trial starts, and reports only state that affected the run:

- a stopper or a trainer's counter that decides when the loop ends, and is not reset;
- an optimizer or a scheduler left from another model;
- weights that are not really reset. `model.state_dict()` is not a copy: use `copy.deepcopy(model.state_dict())`;
- `model.eval()` left on after validation;
- an iterator that is used up after the first epoch;
- a dataset that is changed in place.

Build everything that has state inside the loop over trials, or give each trial a process with `stepwatch.sweep`.
Values on the GPU are not read, because that would make the run wait.
"""


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    rules = (
        training.stale_optimizer,
        training.stale_scheduler,
        training.weights_not_reset,
        training.eval_mode,
        counters.inherited_counter,
        data.exhausted_iterator,
        data.changed_in_place,
    )
    for rule in rules:
        if finding := rule(run):
            yield finding
