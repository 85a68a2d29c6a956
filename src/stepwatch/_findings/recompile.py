from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._read.recording import Note
from stepwatch._words import count, duration

KIND = "recompile"
EXPLANATION = """\
`torch.compile` compiles the same function again and again, or cuDNN tunes its convolutions again and again.

Compiled code is valid only for the shapes and the Python values that it was compiled for. stepwatch reads torch's own
record of compilations, with its reason for each. Two or three are normal: for a last short batch, or for evaluation.

    model = torch.compile(model, dynamic=True)      # for shapes that change

Pass changing numbers as tensors, or pad inputs to a few fixed sizes.

`torch.backends.cudnn.benchmark = True` tries many algorithms for each new input shape. That pays with fixed shapes,
and costs dearly when they keep changing.
"""

NORMAL_COMPILES = 3


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    yield from _compiler(run)
    yield from _cudnn(run)


def _compiler(run: Run) -> Iterator[Finding]:
    functions: dict[tuple[str, int, str], list[Note]] = {}
    for note in run.notes["compilation"]:
        functions.setdefault((note["file"], note["line"], note["function"]), []).append(note)
    # Each trial's new model has to be compiled.
    allowed = NORMAL_COMPILES * max(len(run.trials), 1)
    repeated = {key: notes for key, notes in functions.items() if len(notes) > allowed}
    if not repeated:
        return
    (file, line, name), notes = max(repeated.items(), key=lambda item: sum(note["ns"] for note in item[1][1:]))
    saves = sum(note["ns"] for notes in repeated.values() for note in notes[2:]) * 1e-9
    compiling = run.stacks.tagged(fmt.COMPILE_TAG)
    reason = next((note["reason"] for note in reversed(notes) if note["reason"]), "")
    reason = re.sub(r"^[\d/]+: ", "", reason.strip().partition("\n")[0]).partition("  #")[0].strip()
    caller = run.place(run.top_line(compiling, run.host))
    definition = run.stacks.place_of(file, line) if file in run.stacks.files else None
    shapes = "size mismatch" in reason or "stride mismatch" in reason or "size()" in reason
    yield Finding(
        KIND,
        common.severity(run, saves),
        f"torch.compile compiled `{name}` {count(len(notes), 'time')}",
        f"The repeats took {duration(saves)}." + (f" torch's last reason: {reason}" if reason else ""),
        "Compile with `dynamic=True`, or pad the inputs to a few fixed sizes."
        if shapes
        else "Pass values that change as tensors, and keep counters and new objects out of the compiled function.",
        caller or definition,
        definition,
        saves,
        saves,
        run.stacks.below(run.stacks.line_node[compiling]),
    )


def _cudnn(run: Run) -> Iterator[Finding]:
    """Tuning synchronises, so a tuned step's model leaves nothing queued, and takes far longer than the others."""
    shapes = _input_shapes(run)
    if (
        not (run.on_device and run.settings.get("cudnn_benchmark") and run.settings.get("convolutions"))
        or len(shapes) < 4
    ):
        return
    times = run.step_times[2:]
    if len(times) < 8:
        return
    floor = float(np.percentile(times, 10))
    slow = times[times > 3 * floor]
    forward = run.roles.role == roles.FORWARD
    blocked = run.host[run.roles.compute].sum() > 0.7 * run.true[run.roles.compute].sum()
    always = blocked and len(shapes) >= 0.7 * len([s for s in run.notes["survey"] if s["why"] == "step"])
    saves = float((slow - np.median(times[times <= 3 * floor])).sum()) if len(slow) >= 4 else None
    if saves is None and not always:
        return
    cost = saves if saves is not None else float(run.true[run.roles.compute].sum())
    yield Finding(
        KIND,
        common.severity(run, cost),
        "cuDNN tunes its convolutions again for each new input shape",
        f"`cudnn.benchmark` is on, and the inputs had at least {count(len(shapes), 'different shape')}."
        + (f" {count(len(slow), 'step')} took over three times as long as the fast ones." if saves else ""),
        "Set `torch.backends.cudnn.benchmark = False`, or pad the inputs to a few fixed sizes.",
        run.place(run.top_line(forward)),
        run.stacks.first_place(lambda statement: any(name.endswith("cudnn.benchmark") for name in statement.writes)),
        cost,
        saves,
        run.roles.compute,
    )


def _input_shapes(run: Run) -> set[tuple[int, ...]]:
    """The shapes of the GPU tensor whose shape changed most."""
    seen: dict[str, set[tuple[int, ...]]] = {}
    for survey in run.notes["survey"]:
        for path, entry in survey["entries"].items():
            if entry.get("device", "cpu") != "cpu" and len(entry["shape"]) >= 3:
                seen.setdefault(path, set()).add(tuple(entry["shape"]))
    return max(seen.values(), key=len, default=set())
