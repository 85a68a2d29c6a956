from __future__ import annotations

from collections.abc import Iterator, Sequence

from stepwatch import _format as fmt
from stepwatch._analyse.run import Run
from stepwatch._findings import common
from stepwatch._model import NOTE, Finding
from stepwatch._words import duration, listing

KIND = "warm-up"
EXPLANATION = """\
A cost that is paid once in each process: imports, starting CUDA, loading kernels, first allocations, a first compile.

stepwatch compares each line's first run with its later ones. Warm-up takes seconds, not hours, and it never changes
a result or the number of steps. If a first trial is far longer or better than the rest, look for `carried-state`.

There is usually nothing to fix. Leave the first steps out of any timing, and run many short jobs in one process.
This is always a note.
"""

FIX = "Nothing to fix: it does not grow with the run. Leave the first calls out of your own timings."


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    one_offs = run.one_offs
    importing = run.stacks.tagged(fmt.IMPORT_TAG)
    imports = run.costs.true.sum(0) * importing
    lines = run.stacks.by_line(one_offs.first_use * ~importing * ~common.explained(run, earlier))
    started = None if one_offs.device_start is None else run.stacks.line(run.timeline.node[one_offs.device_start])
    parts = [
        f"{duration(seconds)} at {common.quote(run.place(line))}{', which starts the GPU' if line == started else ''}"
        for line, seconds in list(lines.items())[:3]
        if seconds > 0.1 * sum(lines.values())
    ]
    first_use = sum(lines.values())
    if first_use >= max(0.02, common.NOTE_SHARE * run.past_startup_s):
        evidence = f"First use cost {listing(parts)}."
        if imports.sum() > 0.1:
            evidence += f" Imports took {duration(imports.sum())} more."
        place = run.place(next(iter(lines)))
        yield Finding(
            KIND, NOTE, f"First use costs {duration(first_use)}, once", evidence, FIX, place, cost_s=first_use
        )
    elif imports.sum() > max(0.9 * run.wall_s, 0.5):
        place = run.place(run.top_line(importing, imports))
        evidence = "This run is so short that importing its libraries takes most of it."
        yield Finding(
            KIND,
            NOTE,
            f"Imports take {duration(imports.sum())}, once",
            evidence,
            FIX,
            place,
            cost_s=float(imports.sum()),
        )
