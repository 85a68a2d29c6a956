from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from stepwatch._analyse.run import Run
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._words import count, duration

KIND = "oversubscribed"
EXPLANATION = """\
torch runs more threads than there are cores for them, so they wait for each other.

stepwatch counts the cores that the job may use, after CPU affinity and a container's quota, and multiplies torch's
threads by the processes on the machine. On Linux it also measures how long the script was ready to run but had no core.

    torch.set_num_threads(4)        # or OMP_NUM_THREADS=4 in the environment

The saving is the measured wait, less what a fair share of the cores would have cost. `stepwatch tune` measures it.
"""


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    threads, cores = run.settings.get("threads", 1), run.settings.get("cores") or run.process["cores"]
    processes = run.process["launch"].get("LOCAL_WORLD_SIZE", 1)
    if threads == 1 or threads * processes < 1.5 * math.ceil(cores) or run.on_device:
        return
    at, starved = run.usage("starved_ns")
    compute = float(run.true[run.roles.compute].sum())
    evidence = f"torch uses {count(threads, 'thread')}" + (
        f" in each of {processes} processes" if processes > 1 else ""
    )
    evidence += f", and the job may use {cores:g} {'core' if cores == 1 else 'cores'}."
    saves = None
    if len(at) >= 2:
        waited = min((starved[-1] - starved[0]) * 1e-9 / (at[-1] - at[0]) * run.past_startup_s, compute)
        evidence += f" The script spent {duration(waited)} waiting for a core."
        saves = waited * (1 - cores / (threads * processes)) / 2
        if not common.worth_saying(run, waited):
            return
    wanted = max(math.floor(cores / processes), 1)
    place = run.stacks.first_place(lambda statement: "torch.set_num_threads" in statement.calls)
    yield Finding(
        KIND,
        common.severity(run, saves),
        "More threads than cores",
        evidence,
        f"Call `torch.set_num_threads({wanted})`" + ("." if place else f", or set `OMP_NUM_THREADS={wanted}`."),
        place,
        cost_s=saves,
        saves_s=saves,
    )
