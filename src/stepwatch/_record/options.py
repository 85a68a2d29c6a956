"""What to record, as the launcher passes it in the environment."""

from __future__ import annotations

import os
from typing import NamedTuple


class Options(NamedTuple):
    folder: str
    script: str | None = None
    steps: int | None = None
    seconds: float | None = None  # of steps, after which the job is ended
    cut: str | None = None  # the folder in which the launcher is told of either limit
    ops: bool = False
    role: str = "main"  # or "worker": a DataLoader's process


def from_environment() -> Options:
    return Options(
        folder=os.environ["STEPWATCH_RUN"],
        script=os.environ.get("STEPWATCH_SCRIPT"),
        steps=int(os.environ.get("STEPWATCH_STEPS") or 0) or None,
        seconds=float(os.environ.get("STEPWATCH_SECONDS") or 0) or None,
        cut=os.environ.get("STEPWATCH_CUT"),
        ops="STEPWATCH_OPS" in os.environ,
    )
