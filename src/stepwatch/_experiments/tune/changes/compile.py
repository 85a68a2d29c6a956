"""Compile the model."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal, around_outermost_modules

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    return [] if baseline.run.notes["compilation"] else [Proposal(True, "`model = torch.compile(model)`")]


def apply(torch: Any, value: Any) -> None:
    compiled = functools.cache(torch.compile)
    around_outermost_modules(
        torch, lambda module, call: lambda _, *args, **kwargs: compiled(module.forward)(*args, **kwargs)
    )


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return False
