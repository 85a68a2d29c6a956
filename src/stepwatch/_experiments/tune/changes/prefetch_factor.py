"""Let each worker load further ahead, which evens out slow batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal, override_loaders

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    shallow = any(loader["num_workers"] and (loader["prefetch_factor"] or 2) < 8 for loader in baseline.loaders)
    return (
        [Proposal(8, baseline.loader_words("prefetch_factor", 8))] if shallow and baseline.finding("input-wait") else []
    )


def apply(torch: Any, value: Any) -> None:
    override_loaders(
        torch, lambda settings: settings.update(prefetch_factor=value if settings.get("num_workers") else None)
    )


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return editor.set_keyword(baseline.loader_places(), "DataLoader", "prefetch_factor", value, needs="num_workers")
