"""The background thread: samples the script's stack and the machine, and writes the recording out."""

from __future__ import annotations

import _thread
import ctypes
import gc
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from stepwatch import _nvml
from stepwatch._record.machine import Usage

if TYPE_CHECKING:
    from stepwatch._record.recorder import Recorder

# Not a round number, so that it does not fall in step with a loop that sleeps.
PERIOD_S = 0.0233
LONGEST_PERIOD_S = 0.1013
SETUP_NS = 10_000_000_000  # the rates start to fall after this, or with the first step
FLUSH_NS = 1_400_000_000
USAGE_NS = 120_000_000


class MainThreadCall:
    """Runs a function in the main thread between two bytecodes, as a signal handler would, but without a signal.

    The C function that is queued is PyObject_IsTrue, so an exception such as KeyboardInterrupt reaches the script.
    A ctypes callback would swallow it.
    """

    def __init__(self, action: Callable[[FrameType], None]) -> None:
        self._action = action
        self._queued = False
        prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
        self._add = prototype(("Py_AddPendingCall", ctypes.pythonapi))
        self._function = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the queue holds no reference

    def request(self) -> None:
        if not self._queued:
            self._queued = self._add(self._function, self) == 0

    def __bool__(self) -> bool:
        try:
            frame = sys._getframe().f_back
            if frame is not None:
                self._action(frame)
        finally:
            # Last of all: under tracing, Python 3.11 spins for ever on a call that is queued while this one runs.
            self._queued = False
        return False


class Sampler:
    def __init__(self, recorder: Recorder) -> None:
        self.gpu: _nvml.Gpu | None = None
        self.cost_ns = 0
        self.usual_step_ns = 0
        self._usage_at = 0
        self._pausing = False
        self._recorder = recorder
        self._usage = Usage(_thread.get_native_id())
        self._started = time.perf_counter_ns() + SETUP_NS
        self._stop = _thread.allocate_lock()
        self._stop.acquire()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        # A bare thread does not show in threading.enumerate(), and nothing waits for it at exit.
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        if self._stop.locked():
            self._stop.release()
            self._running.acquire(timeout=2)

    def note_usage(self) -> None:
        device = self._recorder.device
        fields: dict[str, Any] = self.gpu.read() if self.gpu else {}
        if device is not None and device.backend == "cuda" and not device.capturing:
            stats = self._recorder.torch._C._cuda_memoryStats(device.index)
            allocated = stats["allocated_bytes"]["all"]
            fields.update(allocated_bytes=allocated["current"], peak_bytes=allocated["peak"])
        self._recorder.writer.note(
            "usage",
            cpu_ns=time.process_time_ns(),
            starved_ns=self._usage.starved_ns(),
            resident_bytes=self._usage.resident_bytes(),
            own_ns=self.cost_ns,
            **fields,
        )

    def release_collector(self) -> None:
        """Also called in a forked child, which has no sampler to do it."""
        if self._pausing:
            gc.enable()
            self._pausing = False

    def loop_began(self, now: int) -> None:
        self._started, self._usage_at = now, 0

    def _run(self) -> None:
        writer = self._recorder.writer
        flush_at, period = 0, PERIOD_S
        try:
            while not self._stop.acquire(timeout=period):
                now = time.perf_counter_ns()
                age = max(now - self._started, 0)
                # Each wake-up holds the script up, and a long run has samples enough at a lower rate.
                period = min(PERIOD_S * (1 + age / 5e9), LONGEST_PERIOD_S)
                # A quick step of the usual length is known from the marked ones. Only a stall needs a sample.
                if age < 1e9 or now - writer.last_brief_mark_at() > 2 * self.usual_step_ns:
                    self._sample(now)
                else:
                    period = min(2 * period, LONGEST_PERIOD_S)
                if now >= self._usage_at:
                    self.cost_ns = time.thread_time_ns()
                    self.note_usage()
                    self._usage_at = now + min(USAGE_NS + age // 3, 16 * USAGE_NS)
                if now >= flush_at:
                    writer.flush()
                    flush_at = now + min(FLUSH_NS // 3 + age // 2, FLUSH_NS)
        except Exception as error:
            self._recorder.fail(error)
        finally:
            self.cost_ns = time.thread_time_ns()
            self._running.release()

    def _sample(self, now: int) -> None:
        recorder = self._recorder
        # Before Python 3.12, a collection can start inside `f_back` and let the other thread free the frame
        # that is being read. That corrupts memory, so the collector waits for these few microseconds.
        self._pausing = sys.version_info < (3, 12) and gc.isenabled()
        if self._pausing:
            gc.disable()
        try:
            frame = sys._current_frames().get(recorder.thread)
            if frame is None:
                return
            node, function = recorder.stacks.node(frame), recorder.stacks.library_function(frame)
            del frame
        finally:
            self.release_collector()
        recorder.writer.samples += (now, node, function)
        recorder.sampled(now, node)
