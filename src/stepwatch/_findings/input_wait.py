from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._analyse.trace.origins import parse_place
from stepwatch._analyse.trace.profile import FETCH, Profile
from stepwatch._analyse.trace.spans import Spans
from stepwatch._findings import common
from stepwatch._model import NOTE, Finding, Place
from stepwatch._read.recording import Note
from stepwatch._words import count, duration, percent

KIND = "input-wait"
EXPLANATION = """\
The model has nothing to do, because the next batch is not ready.

stepwatch times every fetch: from a `DataLoader`, a generator, `next()`, or the lines whose results go into the model.
On a GPU, a fetch that runs while the GPU still has work costs nothing. Only the rest, the *exposed* part, can be won.

Make the slowest line inside the fetch cheaper, or load ahead in other processes:

    loader = DataLoader(dataset, batch_size=64, num_workers=4)

Workers need free cores, unless the fetch mostly waits for a disk or a network. Each worker gets its own copy of an
`IterableDataset`, which must then split its data by `get_worker_info()`. For tensors that are already in memory,
taking a whole batch at once (`x[rows]`) is faster than any number of workers.
"""

HANDOVER_S = 150e-6  # what a batch still costs once it is ready
IN_MEMORY = ("TensorDataset", "Tensor", "list", "ndarray")


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    free = run.fetching & ~common.explained(run, earlier)
    sites = run.stacks.by_line(np.bincount(run.roles.fetched_at, run.true * free, len(run.stacks)))
    restarts = sum(finding.saves_s or 0 for finding in earlier if finding.kind == "worker-restart")
    exposed = float(run.true[free].sum()) - restarts
    if not sites or not common.worth_saying(run, exposed):
        return
    at_site = run.stacks.on_line(next(iter(sites)))[run.roles.fetched_at] & free
    loader = run.loader_at(at_site)
    fetch_s = float(run.host[free].sum())
    batches = max(len(run.timeline.of_kind(fmt.FETCH)), run.step_count or 1)
    saves = max(exposed - batches * HANDOVER_S * (loader is not None), 0.0)
    if loader and loader["num_workers"] and (batch_s := run.worker_batch_s) is not None:
        # Workers that keep up leave only the cost of starting them and of handing batches over.
        others_s = float(run.true[~run.fetching].sum())
        saves = min(saves, 1.2 * max(batches * batch_s / loader["num_workers"] - others_s, 0) + batch_s * _passes(run))
    if not common.worth_saying(run, saves):
        return
    place = run.place(next(iter(sites)))
    cause, cause_share = _slowest_line(run, at_site, loader)
    evidence = f"Fetching took {duration(fetch_s)}"
    hidden_s = fetch_s - float((run.true + run.one_offs.in_loop)[free].sum())
    if run.on_device and hidden_s > 0.05 * fetch_s:
        evidence += f". {duration(hidden_s)} of that ran while the GPU was busy, which is free."
    else:
        evidence += f", {duration(fetch_s / batches)} for each batch, with nothing else running."
    if cause and cause != place:
        evidence += f" {common.quote(cause)} takes {percent(cause_share)} of that."
    # On the CPU, tensor work on data in memory competes for the same cores wherever it is done.
    unsure = not run.on_device and _only_tensor_work(run, at_site, loader, cause_share)
    level = common.severity(run, saves, 0.2 if unsure else common.PROBLEM_SHARE)
    if restarts and level == NOTE:
        return
    if any(f.kind == "sync-stall" and (f.saves_s or 0) > 0.7 * saves and f.severity != NOTE for f in earlier):
        level, saves = NOTE, 0.0
        evidence += " Without the wait for the GPU, reported above, this would be hidden."
    yield Finding(
        KIND,
        level,
        f"The {'GPU' if run.on_device else 'model'} waits for data",
        evidence,
        _fix(run, loader, bool(cause and cause_share > 0.3), fetch_s),
        _users_place(run, place, cause),
        cause,
        exposed,
        saves or None,
        free,
    )


def _passes(run: Run) -> int:
    return max(len(run.timeline.of_kind(fmt.PASS)) - 1, 0)


def _users_place(run: Run, place: Place | None, cause: Place | None) -> Place | None:
    """Under a framework the fetch is inside the library, and the dataset is what the user can change."""
    return cause or place if common.framework(run) else place


def _slowest_line(run: Run, nodes: np.ndarray, loader: Note | None) -> tuple[Place | None, float]:
    if loader and loader["num_workers"]:
        for worker in run.workers:
            loading = worker.costs.host.sum(0) * (worker.stacks.line_node > 0) * _inside_worker(worker)
            fetches = worker.timeline.host[worker.timeline.of_kind(fmt.FETCH)].sum()
            for line, seconds in worker.stacks.by_line(loading).items():
                return worker.place(line), min(seconds / max(fetches, 1e-9), 1.0)
        return None, 0.0
    inner = nodes & (run.stacks.line_node != run.roles.fetched_at)
    for line, seconds in run.stacks.by_line(run.host * inner).items():
        share = seconds / max(run.host[nodes].sum(), 1e-9)
        return (run.place(line), share) if share > 0.15 else (None, 0.0)
    return None, 0.0


def _inside_worker(worker: Run) -> np.ndarray:
    """A forked worker still has the parent's lines at the bottom of its stack."""
    inherited = set(worker.stacks.nodes[worker.timeline.site[0]].lines)
    under_fetch = worker.stacks.where(lambda n: fmt.FETCH_TAG in worker.stacks.nodes[worker.stacks.line_node[n]].tags)
    forked = worker.stacks.tagged(fmt.FETCH_TAG).any()
    return under_fetch if forked else worker.stacks.where(lambda n: worker.stacks.line_node[n] not in inherited)


def _only_tensor_work(run: Run, nodes: np.ndarray, loader: Note | None, cause_share: float) -> bool:
    if loader is not None:
        return cause_share < 0.3 and (loader["dataset"] in (*IN_MEMORY, "Subset") or not loader["num_workers"])
    line = run.top_line(nodes)
    statement = line and run.statement(line)
    return bool(statement and statement.packages <= {"torch"} and not statement.calls & {"open", "next"})


def _fix(run: Run, loader: Note | None, has_cause: bool, fetch_s: float) -> str:
    cheaper = "Make that line cheaper, or" if has_cause else "Make loading cheaper, or"
    if loader is None:
        return f"{cheaper} load ahead: put this code in a Dataset, and use a DataLoader with `num_workers`."
    workers, cores = loader["num_workers"] or 0, math.floor(run.process["cores"])
    if loader["dataset"] in IN_MEMORY and loader["batch_size"] and not has_cause:
        return (
            "The data is already in memory, and the DataLoader copies it one sample at a time. "
            "Take each batch at once: `for rows in torch.randperm(len(x)).split(batch_size): x[rows]`."
        )
    compute_s = max(float(run.true[run.roles.role != roles.INPUT].sum()), 1e-9)
    needed = math.ceil((fetch_s + compute_s * bool(workers)) * max(workers, 1) / compute_s) + 1
    waits = _mostly_waits(run, workers)
    wanted = min(needed, max(16, 2 * workers) if waits else max(cores - 1, 1))
    if cores < 2 and not waits:
        return "Workers would not help, since there is only one core. Make loading cheaper, or cache it."
    if wanted <= workers:
        return f"{count(workers, 'worker')} already use the {count(cores, 'core')}. Make loading cheaper, or cache it."
    why = "loading mostly waits, so workers need no free cores" if waits else f"there are {count(cores, 'core')}"
    advice = f"{cheaper} set {common.loader_setting(run, 'num_workers', wanted)} (now {workers}; {why})."
    if loader["iterable"]:
        advice += " The dataset must then split its data by `get_worker_info()`, or each worker repeats all of it."
    return advice


def _mostly_waits(run: Run, workers: int) -> bool:
    """Whether the process that loads was mostly asleep while it did: neither running nor waiting for a core."""
    if workers and not run.workers:
        return False
    loader = run.workers[0] if workers else run
    (at, cpu), starved = loader.usage("cpu_ns", not workers), loader.usage("starved_ns", not workers)[1]
    if len(at) < 2:
        return False
    awake_s = (cpu[-1] - cpu[0] + (starved[-1] - starved[0] if len(starved) else 0)) * 1e-9
    if workers:
        fetches = loader.timeline.of_kind(fmt.FETCH)
        begins, ends = (np.clip(loader.timeline.at[marks], at[0], at[-1]) for marks in (fetches, fetches + 1))
        return awake_s < (ends - begins).sum() / 2
    return awake_s / (at[-1] - at[0]) < 1 - run.host[run.fetching].sum() / max(run.host.sum(), 1e-9) / 2


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    fetches = profile.fetches
    saves = profile.idle_s("loading_s") if len(profile.work) else profile.fetch_s
    if not len(fetches) or not common.worth_saying(profile, saves):
        return
    workers = profile.named(fetches, ".*MultiProcessing").any()
    evidence = f"{count(len(fetches), 'fetch', 'fetches')} took {duration(profile.fetch_s)}"
    evidence += f", and the GPU was idle for {duration(profile.exposed_fetch_s)} of that." if len(profile.work) else "."
    cause = _slowest_function(profile)
    if cause:
        evidence += f" Most of the time is in {cause.code}(), at {cause}."
    yield Finding(
        KIND,
        common.severity(profile, saves),
        f"The {'GPU' if len(profile.work) else 'model'} waits for data",
        evidence,
        "The loader has workers, but they do not keep up: add more, or make each sample cheaper."
        if workers
        else "Load ahead with `num_workers` (now 0), or make each sample cheaper.",
        profile.origins.place(int(np.argmax(profile.named(profile.operators, FETCH)))),
        cause,
        profile.exposed_fetch_s,
        saves,
    )


def _slowest_function(profile: Profile) -> Place | None:
    """The innermost Python function that holds over half of the loading."""
    frames, fetching = profile.trace.frames, Spans.of_rows(profile.fetches)
    frames = frames[np.isin(frames["thread"], profile.fetches["thread"])]
    frames = frames[fetching.within(frames["start"], frames["end"]) == frames["end"] - frames["start"]]
    totals = np.bincount(frames["name"], frames["end"] - frames["start"]) * 1e-9
    heavy = sorted(np.flatnonzero(totals > profile.fetch_s / 2), key=lambda name: totals[name])
    return next(filter(None, (parse_place(profile.trace.texts[name]) for name in heavy)), None)
