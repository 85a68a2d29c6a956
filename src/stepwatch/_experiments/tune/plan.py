"""What `tune` tells each process of a trial run."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

VARIABLE = "STEPWATCH_TUNE"


class Diversion(NamedTuple):
    """Python's file functions are to be diverted."""

    unguarded: str  # native code can still change the files whose paths start with this


class Plan(NamedTuple):
    changes: dict[str, Any]
    scratch: str
    caches: str
    warm_folders: list[str]  # the user's own caches, where the guard keeps their changes between runs
    diversion: Diversion | None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}

    @classmethod
    def from_environment(cls) -> Plan:
        plan = cls(*json.loads(os.environ[VARIABLE]))
        return plan._replace(diversion=plan.diversion and Diversion(*plan.diversion))
