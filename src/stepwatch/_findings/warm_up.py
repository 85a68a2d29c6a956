from __future__ import annotations

from collections.abc import Iterator, Sequence

from stepwatch import _format as fmt
from stepwatch._analyse.run import Run
from stepwatch._analyse.trace.operators import first_call_excess
from stepwatch._analyse.trace.profile import Profile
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
        f"{duration(seconds)} at {common.quote(run.place(line))}{' (which starts the GPU)' if line == started else ''}"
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


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    calls = profile.first_use_calls
    costs = {int(call): float(profile.call_own_ns[call]) * 1e-9 for call in calls}
    parts = [
        (
            s,
            f"{profile.name(profile.calls[c])} under {profile.describe(profile.call_operator[c])}",
            int(profile.call_operator[c]),
        )
        for c, s in costs.items()
    ]
    paid = {operator for _, _, operator in parts}
    parts += [
        (s, f"the first {profile.describe(op)}", op) for op, s in first_call_excess(profile).items() if op not in paid
    ]
    parts.sort(reverse=True)
    seconds = sum(part[0] for part in parts)
    if seconds > 0.1 * profile.wall_s:
        evidence = f"First use cost {listing([f'{duration(s)} in {what}' for s, what, _ in parts[:3]])}."
        fix = "Nothing to fix, but this trace says little about later steps. Run a few before you start the profiler."
        place = profile.origins.place(parts[0][2])
        yield Finding(KIND, NOTE, f"First use costs {duration(seconds)}, once", evidence, fix, place, cost_s=seconds)
