from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.growth import growing_variables
from stepwatch._analyse.run import Run
from stepwatch._analyse.steady import block_medians
from stepwatch._model import NOTE, PROBLEM, Finding
from stepwatch._words import duration, size

KIND = "memory-growth"
EXPLANATION = """\
Memory grows with every step, on the host or on the GPU, and will run out if the job is long enough.

The usual cause is a tensor that is kept with its autograd graph, which holds all the activations of its step.
stepwatch samples memory, and looks for a variable whose graph or length grows.

    total += loss.item()            # in place of total += loss
    outputs.append(y.detach().cpu())

Run evaluation under `torch.no_grad()`. A cache or a list of predictions that stops growing when the data ends is fine.
"""

MIN_BYTES = 40e6
HOUR_S = 3600


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    if (run.step_count or 0) < 5:
        return
    pools = (
        ("GPU", "allocated_bytes", run.recording.last("device").get("memory_bytes")),
        ("Host", "resident_bytes", run.process.get("memory_bytes")),
    )
    for where, reading, limit in pools:
        if where == "Host" and run.notes["ops"]:
            continue  # the profiler's own events pile up
        at, used = run.usage(reading)
        if len(run.trials) > 1 and run.longest_trial and not _grows_across_trials(run, at, used):
            begin, end = run.timeline.at[[run.longest_trial.begin, run.longest_trial.end]]
            at, used = at[(at > begin) & (at < end)], used[(at > begin) & (at < end)]
        if len(at) < 3:
            continue
        levels, times = block_medians(used, 6), block_medians(at, 6)
        grown, rises = levels[-1] - levels[0], np.diff(levels)
        # Caches and allocators fill up and then stay level. A leak goes on to the end.
        if grown < MIN_BYTES or np.mean(rises > grown / len(rises) / 4) < 0.75 or rises[-2:].sum() < grown / 8:
            continue
        rate = grown / (times[-1] - times[0])
        full_s = limit and max(limit - used[-1], 0) / rate
        found = _describe(run, where, rate * (at[-1] - at[0]), rate, full_s)
        if found.place or grown > 10 * MIN_BYTES:
            yield found
        return


def _grows_across_trials(run: Run, at: np.ndarray, used: np.ndarray) -> bool:
    """Trials of different sizes need different memory. Only trials of one size can be compared."""
    sizes = {note["leaf_parameters"] for note in run.notes["check"]}
    return len(sizes) == 1 and len(run.trials) > 3


def _describe(run: Run, where: str, grown: float, rate: float, full_s: float | None) -> Finding:
    evidence = f"It grew by {size(grown)}, at {size(rate)} a second, and had not stopped."
    if full_s is not None:
        evidence += f" At that rate it is full in {duration(full_s)}."
    variables = growing_variables(run)
    graph = next((v for v in sorted(variables, key=lambda v: v.place is None) if v.holds_graph), None)
    tensors = max((v for v in variables if v.measure == "len"), key=lambda v: v.item_bytes * v.last, default=None)
    threatens = full_s is not None and full_s < HOUR_S and grown > 5 * MIN_BYTES
    if graph:
        evidence += f" `{graph.name}` keeps the autograd graph, and so the activations, of every step."
        fix = "Keep `.item()` or `.detach()` of the tensor. If this is evaluation, run it under `torch.no_grad()`."
        level, place = PROBLEM, graph.place
    elif tensors and tensors.item_bytes * tensors.last > grown / 10:
        evidence += f" `{tensors.name}` grew to {tensors.last:,} items of {size(tensors.item_bytes)}."
        fix = "Keep only what you need from each step: a number, or the last few items."
        # Collecting the outputs of one pass without training ends when the data does.
        bounded = run.steps.signal == "loader" or (tensors.place and _in_fetch(run, tensors.place.line))
        level, place = PROBLEM if threatens and not bounded else NOTE, tensors.place
    else:
        suspects = [v for v in variables if v.place and v.measure != "hooks" and not v.of_numbers]
        longest = max(suspects, key=lambda v: v.last, default=None)
        evidence += (
            f" `{longest.name}` grows with it." if longest else " No variable of yours was seen to grow with it."
        )
        fix = "Look for a list, a dict or a cache that gains an item in each step."
        level, place = PROBLEM if threatens and longest else NOTE, longest.place if longest else None
    return Finding(KIND, level, f"{where} memory grows with every step", evidence, fix, place, _spoils_result=True)


def _in_fetch(run: Run, line: int) -> bool:
    return any(number == line for _, number in run.stacks.by_line(run.hits * run.fetching))
