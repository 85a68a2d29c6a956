from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.run import Run
from stepwatch._analyse.source import names_in
from stepwatch._analyse.trace.profile import Profile
from stepwatch._findings import common
from stepwatch._model import Finding
from stepwatch._words import count, duration, percent, size

KIND = "slow-transfer"
EXPLANATION = """\
Copies between the host and the GPU take a large part of the run.

stepwatch counts a copy's own time, without any wait for earlier work, which is `misplaced-wait`. Ordinary memory is
copied through a buffer, at under half the speed of pinned memory, and Python waits meanwhile.

    loader = DataLoader(dataset, batch_size=64, pin_memory=True)
    x = x.to(device, non_blocking=True)

Best is to copy less: keep data that fits on the GPU, upload constants once, and send images as `uint8`.
"""

PINNED_GAIN = 0.55  # pinned copies run at about 12 GB/s where pageable ones reach 5


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    if not run.on_device:
        return

    def only_copies(node: int) -> bool:
        statement = run.stacks.statement(node)
        return bool(statement and statement.copies and not statement.is_loop and "next" not in statement.calls)

    copying = run.stacks.where(only_copies) & ~run.stacks.tagged(fmt.FETCH_TAG) & ~common.explained(run, earlier)
    copying &= ~run.roles.compute | _blocks_the_host(run)
    line = run.top_line(copying)
    statement = line and run.statement(line)
    if not line or not statement:
        return
    seconds, rounds = float(run.true[copying].sum()), run.stacks.by_line(run.hits).get(line, 0)
    # A quick copy costs what any call does. Making the tensor on the host is not the copy's time either.
    if rounds < 3 or seconds < 0.1 * run.past_startup_s or seconds / rounds < 200e-6:
        return
    others = statement.methods - {"to", "cuda", "cpu", "numpy", "detach", "from_numpy", "float", "append"}
    changed = set().union(
        *(s.writes for loop in statement.loops[:1] for s in [loop, *loop.inside()] if s is not statement)
    )
    sources = {name.partition(".")[0] for call in statement.copies for name in names_in([call.func])}
    constant = (
        bool(statement.loops)
        and not others
        and not sources & changed
        and all(
            isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name) for call in statement.copies
        )
    )
    pinned = any(note["pin_memory"] for note in run.notes["loader"])
    saves: float | None = seconds * PINNED_GAIN
    if constant:
        fix, saves = "The same tensor is copied in every step. Copy it once, before the loop.", seconds
    elif "cpu" in statement.methods:
        fix, saves = "Copy less: reduce on the GPU first, or copy only every hundred steps or so.", seconds
    elif pinned:
        fix, saves = "Copy less: keep the data on the GPU if it fits, or send a smaller type such as uint8.", None
    else:
        setting = common.loader_setting(run, "pin_memory", True) if run.notes["loader"] else "`.pin_memory()`"
        fix = f"Upload from pinned memory ({setting}) with `non_blocking=True`, or keep the data on the GPU if it fits."
    evidence = f"The line's own time, without waiting for earlier work, is {duration(seconds / rounds)} each time: "
    evidence += f"{percent(seconds / run.past_startup_s)} of the run past start-up."
    if others:
        evidence += " That includes making the tensor; put the copy on a line of its own to tell the two apart."
    level = common.severity(run, (saves or seconds / 2) * (0.3 if others else 1))
    yield Finding(
        KIND, level, "Copying to or from the GPU is slow", evidence, fix, run.place(line), None, seconds, saves, copying
    )


def _blocks_the_host(run: Run) -> np.ndarray:
    """`model(x.to(device))` both copies and computes. It counts if the host, not a kernel, spent its time."""
    return (run.host > 0.8 * run.true) & (run.host > 1e-3 * np.maximum(run.hits, 1)) & ((run.utilisation or 0) < 50)


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    seconds = profile.exposed_s(profile.transfers) / profile.devices
    if not seconds or not common.worth_saying(profile, seconds):
        return
    copies = profile.work[profile.transfers]
    lengths = copies["end"] - copies["start"]
    pageable = lengths[profile.named(copies, ".*Pageable")].sum() / lengths.sum()
    operator = profile.costliest(profile.work_operator[profile.transfers], lengths)
    moved = float(np.maximum(copies["bytes"], 0).astype(float).sum())
    evidence = (
        f"{count(len(copies), 'copy', 'copies')} between host and GPU ran for {duration(seconds)} with no kernel "
        "beside them"
    )
    evidence += f", and moved {size(moved)} at {size(moved / lengths.sum() * 1e9)} a second." if moved else "."
    yield Finding(
        KIND,
        common.severity(profile, seconds, 0.1),
        "Copying to or from the GPU is slow",
        evidence + (f" The largest share is in {profile.describe(operator)}." if operator >= 0 else ""),
        "Copy from pinned memory (`pin_memory=True`) with `non_blocking=True`, or keep the data on the GPU."
        if pageable > 0.5
        else (
            "Copy less: keep data on the GPU, or send a smaller type. Otherwise copy on a second stream, "
            "beside the kernels."
        ),
        profile.origins.place(operator),
        cost_s=seconds,
        saves_s=seconds * pageable * PINNED_GAIN if pageable > 0.5 else None,
    )
