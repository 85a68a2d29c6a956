from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.run import Run
from stepwatch._analyse.waits import replayed_share
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._words import count, duration

KIND = "cleanup"
EXPLANATION = """\
Freeing memory by hand, or Python's own garbage collector, takes a real part of the run.

`gc.collect()` goes through every Python object, and torch alone brings hundreds of thousands. `empty_cache()` waits
for the GPU and returns memory that the next step has to ask for again. Neither is needed to free a tensor: that
happens as soon as nothing refers to it.

Remove the call, or make it once in an epoch. Without `empty_cache()`, `nvidia-smi` shows more memory in use, which
matters only if another process shares the GPU. If Python collects by itself, call `gc.freeze()` after the set-up.
"""


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    explicit = run.stacks.running(lambda s: any(c == "gc.collect" or c.endswith(".empty_cache") for c in s.calls))
    line, seconds = run.top_line(explicit, run.host), float(run.true[explicit].sum())
    statement = line and run.statement(line)
    if line and statement:
        collects = "gc.collect" in statement.calls
        calls = run.hits[run.stacks.on_line(line)].sum()
        saves = seconds if collects else seconds + _stall_after(run, explicit)
        if calls > max(len(run.trials), 2) and common.worth_saying(run, saves):
            yield Finding(
                KIND,
                common.severity(run, saves),
                f"{'gc.collect()' if collects else 'empty_cache()'} runs again and again",
                f"It ran about {count(calls, 'time')}, and cost {duration(saves / calls)} each time.",
                "Remove it. A tensor is freed without it, as soon as nothing refers to it.",
                run.place(line),
                cost_s=saves,
                saves_s=saves,
                _nodes=explicit,
            )
    yield from _automatic(run, explicit)


def _stall_after(run: Run, cleaning: np.ndarray) -> float:
    """`empty_cache` drains the queue as well, so the host's next work is no longer hidden."""
    waits = np.any([cleaning, *(wait.nodes for wait in run.waits)], axis=0)
    share = replayed_share(run.timeline, run.steady_intervals, waits, cleaning, np.zeros_like(cleaning))
    return float(run.true.sum()) * max(1 - share, 0) if run.on_device else 0.0


def _automatic(run: Run, explicit: np.ndarray) -> Iterator[Finding]:
    begin, end = run.loop_span
    imports = run.stacks.tagged(fmt.IMPORT_TAG) | run.stacks.tagged(fmt.COMPILE_TAG)
    notes = [
        n for n in run.notes["collection"] if begin < run.timeline.seconds(n["t"]) < end and not imports[n["node"]]
    ]
    felt = [
        max(n["ns"] * 1e-9 - float(run.timeline.lag[run.timeline.mark_before(n["t"] - n["ns"])]), 0.0) for n in notes
    ]
    # The script's own calls are among the pauses, and a pause's line is only sampled.
    saves = sum(felt) - float(run.host[explicit].sum())
    if len(notes) >= 4 and saves > sum(felt) / 2 and common.worth_saying(run, saves):
        nodes = np.bincount([note["node"] for note in notes], felt, len(run.stacks)) * ~explicit
        yield Finding(
            KIND,
            common.severity(run, saves),
            "Python's garbage collector keeps pausing the run",
            f"It made {count(len(notes), 'pause')} of up to {duration(max(felt))}, most often while this line ran.",
            "Call `gc.freeze()` once the data and the model are built, and make fewer Python objects in each step.",
            run.place(run.top_line(nodes > 0, nodes)),
            cost_s=saves,
            saves_s=saves,
            _nodes=nodes > run.true / 2,
        )
