"""One small summary for each rank. Ranks are compared by durations alone, never by their clocks."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._analyse.trace.profile import Profile
from stepwatch._analyse.trace.spans import Spans
from stepwatch._model import Place

COLLECTIVE = re.compile(r"torch\.distributed\..*(barrier|reduce|gather|broadcast|scatter|all_to_all|send|recv)")
FINISHED = "finished"
AT_LIMIT = "--steps"
ENDINGS = {
    None: "killed",
    fmt.ENDED_BY_ITSELF: FINISHED,
    fmt.ENDED_AT_LIMIT: AT_LIMIT,
    fmt.ENDED_WITH_OTHERS: "with the rest",
}


@dataclass
class RankSummary:
    path: Path
    rank: int | None
    ranks: int | None
    steps: int | None
    wall_s: float
    loop_s: float
    step_s: float | None
    waiting_s: float  # where a rank would wait for the others
    costs: dict[Place | str, float] = field(default_factory=dict)  # the rest, by line or by activity
    ended: str | None = None
    attempt: int = 0
    host: str | None = None


def of_run(run: Run) -> RankSummary:
    stacks = run.stacks
    syncing = stacks.blocking & ~run.fetching & run.on_device
    waits = (run.roles.role == roles.BACKWARD) | stacks.tagged(fmt.COLLECTIVE_TAG)
    waits |= stacks.running(lambda statement: any(map(COLLECTIVE.match, statement.calls)))
    costs = list(stacks.by_line(run.true * ~waits * ~syncing).items())[:60]
    launch = run.process["launch"]
    reason = run.recording.last("end").get("reason")
    return RankSummary(
        run.recording.path,
        run.rank,
        run.settings.get("ranks", launch.get("WORLD_SIZE", launch.get("SLURM_STEP_NUM_TASKS"))),
        run.step_count,
        run.wall_s,
        float(run.true.sum()),
        run.steady.typical_s if run.steady else None,
        float(run.true[waits].sum()),
        {stacks.place_of(*line): seconds for line, seconds in costs},
        ENDINGS.get(reason, reason),
        launch.get("TORCHELASTIC_RESTART_COUNT", 0),
        run.process["host"],
    )


def of_profile(profile: Profile, path: Path) -> RankSummary:
    costs: dict[Place | str, float] = {name: profile.idle_s(name) for name in profile.idle if len(profile.work)}
    costs["its_own_kernels_s"] = Spans.of_rows(profile.work[~profile.collectives]).seconds
    steps = (profile.steps["end"] - profile.steps["start"]) * 1e-9
    step_s = float(np.median(steps)) if len(steps) else None
    trace, waiting = profile.trace, profile.exposed_s(profile.collectives)
    return RankSummary(
        path, trace.rank, trace.ranks, len(steps) or None, profile.wall_s, profile.wall_s, step_s, waiting, costs
    )
