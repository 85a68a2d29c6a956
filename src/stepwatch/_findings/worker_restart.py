from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.run import Run
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._words import count, duration

KIND = "worker-restart"
EXPLANATION = """\
A `DataLoader` starts its worker processes again for every epoch, and the model waits until they are up.

stepwatch adds up what each later pass spends on starting workers, on its first batch and on shutting down, less the
time that one batch takes to load anyway.

    loader = DataLoader(dataset, batch_size=64, num_workers=4, persistent_workers=True)

Persistent workers keep their own copy of the dataset, so they miss changes that you make to it between epochs, and
they draw different random numbers.
"""


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    timeline = run.timeline
    loaders = [note["id"] for note in run.notes["loader"] if note["num_workers"]]
    kept = {note["id"] for note in run.notes["loader"] if note["persistent_workers"]}
    marks = timeline.of_kind(fmt.PASS, fmt.PASS_READY, fmt.FETCH, fmt.FETCHED, fmt.EXHAUSTED)
    marks = marks[np.isin(timeline.owner[marks], loaders)]
    starts: dict[int, list[tuple[int, float]]] = {}
    for owner in loaders:
        own = marks[timeline.owner[marks] == owner]
        for one_pass in np.split(own, np.flatnonzero(timeline.kind[own] == fmt.PASS)[1:])[
            : 1 if owner in kept else None
        ]:
            if len(one_pass) >= 4:
                starts.setdefault(int(timeline.site[one_pass[0]]), []).append((owner, _edges_s(run, one_pass)))
    restarts = {site: passes[1:] for site, passes in starts.items() if len(passes) > 1}
    # A new loader for each trial has to start its workers once.
    restarts = {site: passes for site, passes in restarts.items() if len(passes) >= len(run.trials)}
    if not restarts:
        return
    batch_s = run.worker_batch_s or 0.0
    costs = {site: sum(max(seconds - batch_s, 0) for _, seconds in passes) for site, passes in restarts.items()}
    site, saves = max(costs, key=lambda s: costs[s]), sum(costs.values())
    if not common.worth_saying(run, saves):
        return
    times = sum(map(len, restarts.values()))
    fix = f"Set {common.loader_setting(run, 'persistent_workers', True)}"
    if len({owner for owner, _ in restarts[site]}) > max(len(run.trials), 1):
        fix = "Build the DataLoader once, outside the loop over epochs, and s" + fix[1:]
    yield Finding(
        KIND,
        common.severity(run, saves),
        "The loader's workers start again in every epoch",
        f"They were started {count(times, 'more time')}, "
        f"and each start held the model up for {duration(saves / times)}.",
        fix + ". They then keep their copy of the dataset between epochs, and draw different random numbers.",
        run.stacks.place(site),
        cost_s=saves,
        saves_s=saves,
    )


def _edges_s(run: Run, marks: np.ndarray) -> float:
    """True time to start a pass, to get its first batch, and to end it."""
    at = run.timeline.true_at[marks]
    ending = at[-1] - at[-2] if run.timeline.kind[marks[-1]] == fmt.EXHAUSTED else 0.0
    return float(at[1] - at[0] + at[3] - at[2] + ending)
