"""Keep the workers between epochs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal, override_loaders

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    restarts = baseline.finding("worker-restart") or (
        baseline.finding("input-wait") and (baseline.report.epochs or 0) > 1
    )
    if not restarts or all(loader["persistent_workers"] for loader in baseline.loaders):
        return []
    needs_workers = not any(loader["num_workers"] for loader in baseline.loaders)
    return [
        Proposal(
            True,
            baseline.loader_words("persistent_workers", True),
            "worker-restart",
            "num_workers" if needs_workers else None,
        )
    ]


def apply(torch: Any, value: Any) -> None:
    override_loaders(torch, lambda settings: settings.update(persistent_workers=bool(settings.get("num_workers"))))


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return editor.set_keyword(baseline.loader_places(), "DataLoader", "persistent_workers", True, needs="num_workers")
