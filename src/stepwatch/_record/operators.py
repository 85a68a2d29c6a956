"""`--ops`: short windows of torch's profiler, over the first steps and a few steady ones."""

from __future__ import annotations

import os
from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns

from stepwatch._format import ANCHOR
from stepwatch._record import profiler
from stepwatch._record.patches import Patches
from stepwatch._record.recorder import Recorder

FIRST_STEPS = 3
STEADY_STEPS = range(20, 24)
MAX_LINES = 5000  # in one window
MAX_WINDOW_NS = 20_000_000_000
MAX_WINDOWS = 6


class OperatorWindows:
    def __init__(self, recorder: Recorder, patches: Patches, on_step: list[Callable[[int], None]]) -> None:
        self._recorder, self._torch, self._on_step = recorder, recorder.torch, on_step
        self._wanted, self._yielded = True, False
        self._started = self._lines = self._windows = 0
        self._anchors: list[int] = []
        recorder.windows.insist, recorder.on_line = True, self._line
        on_step.append(self._step)
        recorder.on_finish.insert(0, self._close)
        for name in ("_prepare_profiler", "_enable_profiler"):
            patches.around(self._torch.autograd.profiler, name, before=lambda _: recorder.aside(self._yield))
        if hasattr(os, "register_at_fork"):  # a child would go on profiling into its memory, for ever
            os.register_at_fork(before=lambda: recorder.aside(self._close))

    def _line(self) -> None:
        self._lines += 1
        if self._lines > MAX_LINES or (self._started and perf_counter_ns() - self._started > MAX_WINDOW_NS):
            self._want(False)
        elif self._wanted and not self._started and not self._recorder.captures:
            self._recorder.aside(self._open)

    def _step(self, done: int) -> None:
        if done in (FIRST_STEPS, STEADY_STEPS.stop):
            self._want(False)
        elif done in (1, STEADY_STEPS.start) and not self._wanted:
            self._want(True)
        if done >= STEADY_STEPS.stop:
            self._on_step.remove(self._step)

    def _want(self, wanted: bool) -> None:
        recorder = self._recorder
        self._wanted = recorder.windows.insist = wanted and not self._yielded
        self._lines, recorder.on_line = 0, self._line if self._wanted else None
        recorder.aside(self._open if self._wanted else self._close)
        recorder.windows.forgive()

    def _yield(self) -> None:
        if not self._yielded:
            self._yielded = True
            self._recorder.writer.note("ops_yielded")
            self._want(False)

    def _open(self) -> None:
        torch = self._torch
        if self._started or self._windows >= MAX_WINDOWS or profiler.is_running(torch):
            return
        self._windows += 1
        self._started = perf_counter_ns()
        profiler.start(torch)
        self._anchors = [self._anchor() for _ in range(5)]

    def _anchor(self) -> int:
        """A named event at a known time, by which the profiler's clock is put on the recorder's."""
        handle = self._torch._C._autograd._record_function_with_args_enter(ANCHOR)
        now = perf_counter_ns()
        self._torch._C._autograd._record_function_with_args_exit(handle)
        return now

    def _close(self) -> None:
        if not self._started or get_ident() != self._recorder.thread:
            return
        writer, started, self._started = self._recorder.writer, self._started, 0
        if self._recorder.device is not None:
            self._recorder.device.drain(5)  # kernels that have not run would be missing from the trace
        name = f"ops-{writer.stem}-{self._windows}.json"
        profiler.stop(self._torch, os.path.join(writer.folder, name))
        writer.note("ops", file=name, start=started, anchors=self._anchors)
