"""Load ahead in more processes. Not for an IterableDataset, whose workers might each repeat all its data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal, is_iterable, override_loaders

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    loaders = [loader for loader in baseline.loaders if not loader["iterable"]]
    if not loaders or not baseline.finding("input-wait"):
        return []
    now, cores = max(loader["num_workers"] or 0 for loader in loaders), int(baseline.report.settings.get("cores", 1))
    # Loading that computes needs free cores. Loading that waits does not.
    counts = sorted({min(max(cores - 1, 2), 16), max(8, 2 * now)})
    return [
        Proposal(count, baseline.loader_words("num_workers", count), "input-wait") for count in counts if count > now
    ]


def apply(torch: Any, value: Any) -> None:
    override_loaders(torch, lambda settings: None if is_iterable(settings) else settings.update(num_workers=value))


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    return editor.set_keyword(baseline.loader_places(iterable=False), "DataLoader", "num_workers", value, position=5)
