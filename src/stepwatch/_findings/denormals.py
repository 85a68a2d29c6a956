from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._words import percent

KIND = "denormals"
EXPLANATION = """\
Many weights are subnormal: so close to zero (below 1e-38) that most CPUs multiply them many times more slowly.

Weight decay on weights that get no gradient is the usual way there. stepwatch samples the weights, and at the end of
the run measures how much this CPU slows down for such numbers.

    torch.set_flush_denormal(True)      # before any other torch call

This treats them as zero, which can change the last digits of a result. GPUs are not affected.
"""


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    shares = [note["subnormal"] or 0 for note in run.notes["check"]] + [n["share"] for n in run.notes["subnormal"]]
    factor = run.recording.last("subnormal_slowdown").get("factor", 1)
    if max(shares, default=0) < 0.05 or factor < 1.5:
        return
    share = max(shares)
    seconds = float(run.true[run.roles.compute].sum())
    saves = seconds * (1 - 1 / (1 + share * (factor - 1)))
    if shares[0] < 0.05 and len(run.step_times) > 10:  # the early steps show what a step costs without them
        saves = float(np.maximum(run.step_times[1:] - np.percentile(run.step_times[1:], 5), 0).sum())
    yield Finding(
        KIND,
        common.severity(run, saves),
        "Subnormal weights slow the CPU down",
        f"About {percent(share)} of the weights are below 1e-38. "
        f"This CPU multiplies such numbers {factor:.0f} times more slowly.",
        "Call `torch.set_flush_denormal(True)` at the top of the script. It treats them as zero.",
        run.place(run.top_line(run.roles.role == roles.FORWARD)),
        cost_s=saves,
        saves_s=saves,
        _nodes=run.roles.compute,
    )
