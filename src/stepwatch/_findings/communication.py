from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.trace.profile import Profile
from stepwatch._analyse.trace.spans import Spans
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._words import duration

KIND = "communication"
EXPLANATION = """\
Collectives between GPUs run with no computation beside them.

`nvidia-smi` counts this as busy time. A collective lasts until the last rank arrives, so first give `stepwatch report`
the traces of all ranks, to rule out a `straggler`. Then communicate less often, or less:

    with model.no_sync():       # around forward and backward, for all but the last of the accumulated batches
        loss_of(batch).backward()

A larger batch for each GPU, or DDP's `bf16_compress_hook`, helps too. stepwatch gives the exposed time as the cost,
and no saving, since some communication always remains. This finding comes from profiler traces.
"""


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    seconds = profile.exposed_s(profile.collectives) / profile.devices
    if not seconds or not common.worth_saying(profile, seconds) or common.has_problem(earlier, "straggler"):
        return
    kernels = profile.work[profile.collectives]
    lengths = kernels["end"] - kernels["start"]
    name = profile.trace.texts[np.bincount(kernels["name"], lengths).argmax()].partition("(")[0].removeprefix("void ")
    yield Finding(
        KIND,
        common.severity(profile, seconds, 0.1),
        "The GPU waits for communication",
        f"Collectives ran for {duration(Spans.of_rows(kernels).seconds)}, and for {duration(seconds)} of that nothing "
        f"else did. The longest share is {name[:60]}. This includes any wait for a slower rank.",
        "Check all ranks' traces for a straggler. Then accumulate gradients under `no_sync()`, or use a larger batch.",
        profile.origins.place(profile.costliest(profile.work_operator[profile.collectives], lengths)),
        cost_s=seconds,
    )
