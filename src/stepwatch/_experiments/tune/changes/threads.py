"""Use no more threads than there are cores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    if not baseline.finding("oversubscribed"):
        return []
    counts = sorted({1, max(int(baseline.report.settings["cores"]), 1)})
    return [Proposal(count, f"`torch.set_num_threads({count})`", "oversubscribed") for count in counts]


def apply(torch: Any, value: Any) -> None:
    torch.set_num_threads(value)
    torch.set_num_threads = lambda count: None


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    found = baseline.finding("oversubscribed")
    if found and found.place:
        return editor.set_argument(found.place, "set_num_threads", value)
    return editor.add_after_torch(f"torch.set_num_threads({value})")
