"""Runs in every process of a trial run: fixes seeds, applies the changes, and notes losses and compile time."""

from __future__ import annotations

import functools
import random
import sys
from typing import Any

from stepwatch._experiments.tune import changes
from stepwatch._experiments.tune.guards import renames
from stepwatch._experiments.tune.plan import Plan
from stepwatch._record import boot, compiler
from stepwatch._record.imports import after_import
from stepwatch._record.recorder import Recorder

MAX_LOSSES = 2000
MAX_COMPILATIONS = 10_000


def start() -> None:
    plan = Plan.from_environment()
    if plan.diversion is None:
        renames.allow_across_overlays()
    else:
        from stepwatch._experiments.tune.guards.diversion import Diverter

        Diverter(plan.scratch, plan.diversion.unguarded).install()
    # Only now, since it imports tempfile, which keeps the file functions that it finds.
    from stepwatch._experiments.tune import caches

    caches.hold_in(plan.caches, plan.warm_folders)
    # The same random numbers in every run, so that losses can be compared. Worker seeds are torch's affair.
    random.seed(0)
    after_import("numpy", lambda numpy: numpy.random.seed(0))
    after_import("torch", functools.partial(_use_torch, plan.changes))
    after_import("torch._dynamo.utils", lambda utilities: utilities.set_compilation_metrics_limit(MAX_COMPILATIONS))
    boot.on_each_start.append(_note_compiling_at_the_end)


def _use_torch(wanted: dict[str, Any], torch: Any) -> None:
    torch.manual_seed(0)
    for name in changes.NAMES:
        if name in wanted:
            changes.module(name).apply(torch, wanted[name])
    changes.override_loaders(torch, _note_loader)
    _note_losses(torch)


def _note_loader(settings: dict[str, Any]) -> None:
    """Where each DataLoader is built, for the edit."""
    if recording := boot.active():
        frame = sys._getframe(1)
        recording.recorder.writer.note(
            "loader_made", node=recording.recorder.stacks.node(frame), iterable=changes.is_iterable(settings)
        )


def _note_compiling_at_the_end(recorder: Recorder) -> None:
    def write() -> None:
        recorder.writer.note("compiling", spans=compiler.spans())

    recorder.on_finish.append(write)


def _note_losses(torch: Any) -> None:
    losses: list[Any] = []
    recording = None
    original = torch.autograd.backward

    def write() -> None:
        assert recording is not None
        recording.recorder.writer.note("losses", values=[str(float(loss)) for loss in losses])

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal recording
        if len(losses) < MAX_LOSSES and type(tensors) is torch.Tensor and tensors.numel() == 1:
            losses.append(tensors.detach().clone())  # a CUDA graph's next replay overwrites its outputs
            if recording is None and (recording := boot.active()):
                recording.recorder.on_finish.append(write)
        return original(tensors, *args, **kwargs)

    torch.autograd.backward = backward
