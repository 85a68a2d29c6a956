from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.trace.profile import ALLOCATE, Profile
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._words import count, duration

KIND = "allocator"
EXPLANATION = """\
The GPU stands idle while the driver allocates and frees memory.

torch normally keeps freed memory and reuses it, so these calls stop after the first steps. They go on if the caching
allocator is off (`PYTORCH_NO_CUDA_MEMORY_CACHING` or `PYTORCH_NO_HIP_MEMORY_CACHING`), if `empty_cache()` is called,
or if memory is so full that torch has to empty its cache and try again.

    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py

That helps when shapes vary and memory is fragmented. This finding comes from profiler traces.
"""


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    calls = np.setdiff1d(np.flatnonzero(profile.named(profile.calls, ALLOCATE)), profile.first_use_calls)
    seconds = profile.idle_s("allocating_s")
    if len(calls) < 10 or not common.worth_saying(profile, seconds):
        return
    lengths = (profile.calls["end"] - profile.calls["start"])[calls]
    name = np.bincount(profile.calls["name"][calls], lengths).argmax()
    same = profile.calls["name"][calls] == name
    # A cache that is still filling only allocates.
    frees = profile.named(profile.calls[calls], ".*Free").sum() >= max(len(calls) / 10, 10)
    yield Finding(
        KIND,
        common.severity(profile, seconds, common.PROBLEM_SHARE if frees else np.inf),
        "The GPU waits for memory to be allocated and freed" if frees else "torch's memory cache is still filling",
        f"{count(same.sum(), 'call')} of {profile.trace.texts[name]} took {duration(lengths[same].sum() * 1e-9)}. "
        f"The GPU idled for {duration(seconds)} during such calls.",
        "Remove `empty_cache()` calls, and unset PYTORCH_NO_CUDA_MEMORY_CACHING or PYTORCH_NO_HIP_MEMORY_CACHING. "
        "If memory is nearly full, use a smaller batch."
        if frees
        else "Nothing to fix, unless it goes on after the first steps.",
        profile.origins.place(profile.costliest(profile.call_operator[calls], lengths)),
        cost_s=seconds,
        saves_s=seconds if frees else None,
    )
