"""Treat subnormal numbers as zero."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    return [Proposal(True, "`torch.set_flush_denormal(True)`", "denormals")] if baseline.finding("denormals") else []


def apply(torch: Any, value: Any) -> None:
    torch.set_flush_denormal(True)


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return editor.add_after_torch("torch.set_flush_denormal(True)")
