"""Drop the calls of gc.collect() and empty_cache()."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    found = baseline.finding("cleanup")
    explicit = found and not found.title.startswith("Python's")
    return [Proposal(True, "remove the calls of `gc.collect()` and `empty_cache()`", "cleanup")] if explicit else []


def apply(torch: Any, value: Any) -> None:
    gc.collect = lambda generation=2: 0
    torch.cuda.empty_cache = torch.cuda.memory.empty_cache = lambda: None


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    places = baseline.places_calling("gc.collect", "torch.cuda.empty_cache")
    removed = [editor.remove(place, "collect") or editor.remove(place, "empty_cache") for place in places]
    return bool(removed) and all(removed)
