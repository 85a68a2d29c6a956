"""Let cuDNN tune its convolutions, or stop it where shapes keep changing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    now = baseline.report.settings.get("cudnn_benchmark")
    if (
        not baseline.on_gpu
        or not baseline.run.settings.get("convolutions")
        or (now and not baseline.finding("recompile"))
    ):
        return []
    return [Proposal(not now, f"`torch.backends.cudnn.benchmark = {not now}`", "recompile" if now else None)]


def apply(torch: Any, value: Any) -> None:
    torch.backends.cudnn.benchmark = value
    vars(type(torch.backends.cudnn))["benchmark"].setter = lambda wanted: None


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return bool(value) and editor.add_after_torch("torch.backends.cudnn.benchmark = True")
