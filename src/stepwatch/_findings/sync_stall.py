from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._analyse.source import Statement
from stepwatch._analyse.trace.profile import Profile
from stepwatch._analyse.waits import Wait, replayed_share
from stepwatch._findings import common
from stepwatch._model import NOTE, Finding
from stepwatch._words import count, duration, listing

KIND = "sync-stall"
EXPLANATION = """\
A line waits until the GPU has finished everything, so the GPU has nothing to do while Python prepares the next step.

`.item()`, `.cpu()`, printing a tensor, `if tensor:`, boolean masks and blocking copies all wait. The wait itself is
not lost, since the GPU is working. The loss is the idle time that follows. stepwatch replays the run without the
wait to find it.

Keep running totals on the GPU, and read them rarely:

    total += loss.detach()      # in place of loss.item()
    if step % 100 == 0:
        print(total.item())

For uploads, use `pin_memory=True` in the `DataLoader` and `.to(device, non_blocking=True)`.
"""


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    intervals = run.steady_intervals
    waits = [wait for wait in run.waits if np.isin(wait.intervals, intervals).sum() >= 3]
    waits = [wait for wait in waits if not (wait.nodes & common.explained(run, earlier)).any()]
    if not waits:
        return
    # Once one wait is gone, the next line that can wait will.
    waiting = run.stacks.blocking & ~run.stacks.tagged(fmt.FETCH_TAG)
    waiting |= np.any([wait.nodes for wait in run.waits], axis=0)
    nothing, loop_s = np.zeros_like(waiting), float(run.true.sum())

    def saving(unblocked: np.ndarray, removed: np.ndarray = nothing) -> float:
        return loop_s * (1 - replayed_share(run.timeline, intervals, waiting, unblocked, removed))

    wait = max(waits[:5], key=lambda w: (round(saving(w.nodes) / loop_s, 2), run.host[w.nodes].sum()))
    saves, others = saving(wait.nodes), []
    if (together := saving(waiting)) > 1.5 * saves + 0.02 * loop_s:
        saves = together
        lines = run.stacks.by_line(run.hits * waiting * (run.hits >= (run.step_count or 1) / 2))
        others = [common.quote(run.place(line)) for line in lines if line != wait.line][:3]
    if not common.worth_saying(run, saves):
        return
    host_work = ~run.roles.compute & ~waiting
    exposed = run.top_line(host_work if run.true[host_work].sum() > saves / 2 else ~waiting & _unqueued(run))
    level = common.severity(run, saves)
    # If the exposed work is far longer than the GPU's, that work is the problem, and fixing it ends the stall too.
    without = saving(nothing, host_work)
    if without > saves / 0.7 and saving(waiting, host_work) - without < common.PROBLEM_SHARE * loop_s:
        level = NOTE
    evidence = f"It waits until the queue is empty ({duration(run.host[wait.nodes].sum())} in all). The GPU then idles"
    evidence += f" while Python runs {common.quote(run.place(exposed))}." if exposed else " until new work arrives."
    if others:
        evidence += f" The saving needs the same change at {listing(others)}."
    yield Finding(
        KIND,
        level,
        "Waiting for the GPU here leaves it idle afterwards",
        evidence,
        _fix(run, wait, run.statement(wait.line)),
        run.place(wait.line),
        run.place(exposed),
        saves,
        saves,
        wait.nodes,
    )


def _unqueued(run: Run) -> np.ndarray:
    return run.true <= 1.2 * run.host


def _fix(run: Run, wait: Wait, statement: Statement | None) -> str:
    methods = statement.methods if statement else set()
    if "synchronize" in methods:
        return "Remove the synchronize(). To time the work without it, use `with stepwatch.timer(...)`."
    if statement and statement.copies and not methods & {"cpu", "item"}:
        pinned = any(note["pin_memory"] for note in run.notes["loader"])
        source = "" if pinned else f", from pinned memory ({common.loader_setting(run, 'pin_memory', True)})"
        return f"Upload with `non_blocking=True`{source}. Create constants on the GPU once, outside the loop."
    if (run.roles.role[wait.nodes] == roles.OPTIMIZER).all():
        return (
            "With a GradScaler, build the optimizer with `fused=True`. After loading a checkpoint, use "
            '`map_location="cpu"`, so that the optimizer\'s step counters stay off the GPU.'
        )
    if methods & {"item", "tolist", "cpu", "numpy"}:
        return "Keep the value on the GPU (`total += loss.detach()`), and read it only every hundred steps or so."
    return (
        "Do not read a GPU value here: `if tensor`, printing and boolean masks all do. "
        "Use `torch.where` for masks, and check or print only every hundred steps or so."
    )


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    waits = profile.waited_ns > 100_000
    calls, waited = profile.blocking[waits], profile.waited_ns[waits]
    if len(calls) < 2:
        return
    # Without a wait the host would be that much ahead, and so much of the idle time up to the next would be hidden.
    names = ["launching_s", "other_host_work_s"]  # idle time during a fetch is `input-wait`
    after = np.searchsorted(profile.calls["end"][calls], profile.gaps[0].end) - 1
    idle = np.bincount(after + 1, sum(profile.idle[name] for name in names), len(calls) + 1)[1:]
    gains = np.minimum(idle, waited)
    saves = float(gains.sum()) * 1e-9
    if not common.worth_saying(profile, saves):
        return
    operator = profile.costliest(profile.call_operator[calls], gains)
    yield Finding(
        KIND,
        common.severity(profile, saves),
        "Waiting for the GPU leaves it idle afterwards",
        f"{count(len(calls), 'call')} waited {duration(waited.sum() * 1e-9)} for the queue to empty, most of all in "
        f"{profile.describe(operator)}. The GPU then idled while the host prepared more work.",
        "Read values from the GPU less often, and upload with `non_blocking=True` from pinned memory.",
        profile.origins.place(operator),
        cost_s=saves,
        saves_s=saves,
    )
