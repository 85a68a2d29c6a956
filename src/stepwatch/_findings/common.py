"""What the rules share: the bar for a problem, and ways to name things."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stepwatch._analyse.run import Run
from stepwatch._analyse.trace.profile import Profile
from stepwatch._model import NOTE, PROBLEM, Finding, Place

PROBLEM_SHARE = 0.05
# A shorter loss is within one hiccup of the machine, whatever its share.
MIN_PROBLEM_S = 0.1
NOTE_SHARE = 0.03


def severity(run: Run | Profile, saves_s: float | None, share: float = PROBLEM_SHARE) -> str:
    floor = MIN_PROBLEM_S if isinstance(run, Run) else 0  # a trace is a short sample of a long run
    return PROBLEM if (saves_s or 0) >= max(share * run.past_startup_s, floor) else NOTE


def worth_saying(run: Run | Profile, seconds: float) -> bool:
    return seconds >= max(NOTE_SHARE * run.past_startup_s, MIN_PROBLEM_S / 2 if isinstance(run, Run) else 0)


def explained(run: Run, earlier: Sequence[Finding]) -> np.ndarray:
    """The call stacks whose time an earlier problem has accounted for."""
    nodes = np.zeros(len(run.stacks), bool)
    for finding in earlier:
        if finding.severity == PROBLEM and finding._nodes is not None:
            nodes |= finding._nodes
    return nodes


def has_problem(earlier: Sequence[Finding], *kinds: str) -> bool:
    return any(finding.kind in kinds and finding.severity == PROBLEM for finding in earlier)


def quote(place: Place | None) -> str:
    if place is None:
        return "library code"
    code = place.code or ""
    return f"{place} `{code if len(code) <= 70 else code[:69] + '…'}`" if code else str(place)


def framework(run: Run) -> str | None:
    """The library that runs the loop, where the user's own code does not."""
    statement = run.stacks.statement(run.step_node)
    if statement is None or statement.methods & {"step", "backward"}:
        return None
    present = run.settings.get("frameworks", [])
    if "transformers.trainer" in present and "train" in statement.methods:
        return "trainer"
    return "lightning" if {"lightning", "pytorch_lightning"} & set(present) else None


def loader_setting(run: Run, name: str, value: object) -> str:
    """A DataLoader's setting, as the script would write it."""
    if framework(run) == "trainer":
        return f"`dataloader_{name}={value}` in TrainingArguments"
    where = " in the DataLoader that you give to Lightning" if framework(run) else ""
    return f"`{name}={value}`{where}"
