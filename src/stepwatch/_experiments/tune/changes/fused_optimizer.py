"""Update all parameters in one kernel."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline

FUSED = ("Adam", "AdamW", "SGD")


def propose(baseline: Baseline) -> list[Proposal]:
    known = any(note["type"] in FUSED for note in baseline.run.notes["optimizer"])
    return (
        [Proposal(True, "`fused=True` in the optimizer")] if known and not baseline.report.settings.get("fused") else []
    )


def apply(torch: Any, value: Any) -> None:
    for name in FUSED:
        kind = getattr(torch.optim, name)
        kind.__init__ = functools.partialmethod(kind.__init__, fused=True)


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    made = [(baseline.run.stacks.place(note["node"]), note["type"]) for note in baseline.run.notes["optimizer"]]
    return all(place and editor.set_keyword([place], kind, "fused", True) for place, kind in set(made))
