"""Switch anomaly detection and blocking launches off."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal
from stepwatch._record.settings import DEBUG_VARIABLES

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    return [Proposal(True, "switch the debugging mode off", "debug-mode")] if baseline.finding("debug-mode") else []


def apply(torch: Any, value: Any) -> None:
    torch.set_anomaly_enabled(False)
    torch.set_anomaly_enabled = lambda *args, **kwargs: None
    put = os.putenv
    os.putenv = lambda name, text: None if os.fsdecode(name) in DEBUG_VARIABLES else put(name, text)
    for name in DEBUG_VARIABLES:
        os.environ.pop(name, None)


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    places = [finding.place for finding in baseline.report.findings if finding.kind == "debug-mode"]
    return all(
        place and (editor.set_argument(place, "set_detect_anomaly", False) or editor.remove(place, "environ"))
        for place in places
    )
