"""Multiply float32 matrices on the tensor cores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    unused = baseline.on_gpu and baseline.report.settings.get("tf32") is False
    return [Proposal("high", '`torch.set_float32_matmul_precision("high")`')] if unused else []


def apply(torch: Any, value: Any) -> None:
    torch.set_float32_matmul_precision(value)


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return editor.add_after_torch(f'torch.set_float32_matmul_precision("{value}")')
