"""Run the model in bfloat16."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal, around_outermost_modules

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    device = baseline.report.settings.get("device")
    if baseline.report.settings.get("dtype") != "torch.float32" or baseline.places_calling(
        "torch.autocast", "torch.amp.autocast"
    ):
        return []
    return [
        Proposal(
            device,
            f'call the model under `torch.autocast("{device}", dtype=torch.bfloat16)`, and `.float()` its output',
        )
    ]


def apply(torch: Any, value: Any) -> None:
    def widened(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def under_autocast(module: Any, call: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(value, dtype=torch.bfloat16):
                return torch.utils._pytree.tree_map_only(torch.Tensor, widened, call(*args, **kwargs))

        return run

    around_outermost_modules(torch, under_autocast)


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return False
