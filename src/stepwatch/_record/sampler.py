"""The background thread: samples the script's stack and the machine, and writes the recording out."""

from __future__ import annotations

import _thread
import gc
import sys
import time
from typing import TYPE_CHECKING, Any

from stepwatch import _nvml
from stepwatch._record import settings
from stepwatch._record.garbage import Pauses
from stepwatch._record.machine import Usage

if TYPE_CHECKING:
    from stepwatch._record.recorder import Recorder

# Not a round number, so that it does not fall in step with a loop that sleeps.
PERIOD_S = 0.0233
LONGEST_PERIOD_S = 0.1013
SMOOTH_SLOWER, SMOOTH_PERIOD_S = 5, 0.2531
STALL_NS = 12_000_000  # longer than another process's turn on the core
CALM_NS = 2_000_000_000
SETUP_NS = 10_000_000_000  # the rates start to fall after this, or with the first step
FLUSH_NS = 1_400_000_000
USAGE_NS = 120_000_000
USUAL_USAGE_NS = 2_000_000_000
USAGE_READINGS = 2000  # at most, in each doubling of a long run


class Sampler:
    def __init__(self, recorder: Recorder) -> None:
        self.usual_step_ns = 0
        self._recorder = recorder
        self._usage = Usage(_thread.get_native_id())
        self._pauses = Pauses()
        self._gpu: _nvml.Gpu | None = None
        self._uuid: str | None = None
        self._cost_ns = self._usage_at = self._marks_seen = self._stalled_at = 0
        self._holding_collector = False
        self._started = time.perf_counter_ns() + SETUP_NS
        self._go_on, self._running = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self) -> None:
        self._pauses.start()
        self._go_on.acquire()
        self._running.acquire()
        # A bare thread does not show in threading.enumerate(), and nothing waits for it at exit.
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        if self._go_on.locked():
            self._go_on.release()
            self._running.acquire(timeout=2)

    def abandon(self) -> None:
        """Also called in a forked child, which has no thread left to let the collector go."""
        self._pauses.stop()
        self._release_collector()

    def loop_began(self, now: int) -> None:
        self._started, self._usage_at = now, 0

    def note_usage(self, **more: Any) -> None:
        device = self._recorder.device
        self._recorder.writer.note(
            "usage",
            cpu_ns=time.process_time_ns(),
            starved_ns=self._usage.starved_ns(),
            resident_bytes=self._usage.resident_bytes(),
            own_ns=self._cost_ns,
            **(device.memory() if device else {}),
            **more,
        )

    def _run(self) -> None:
        recorder, writer = self._recorder, self._recorder.writer
        flush_at, period = 0, PERIOD_S
        try:
            while not self._go_on.acquire(timeout=period) and not recorder.stopped:
                now = time.perf_counter_ns()
                age = max(now - self._started, 0)
                # Each wake-up holds the script up, and a long run has samples enough at a lower rate.
                period = min(PERIOD_S * (1 + age / 5e9), LONGEST_PERIOD_S)
                pauses = list(self._pauses.take_long())
                # A brief step of the usual length is known from the marked ones. Only a stall needs a sample.
                if pauses or age < 1e9 or now - writer.last_brief_mark_at() > 2 * self.usual_step_ns:
                    node = self._sample(now)
                    for end, length in pauses:
                        writer.note("collection", t=end, ns=length, node=node)
                if age > 1e9 and self._runs_smoothly(now):
                    period = min(SMOOTH_SLOWER * period, SMOOTH_PERIOD_S)
                if now >= self._usage_at:
                    self._cost_ns = time.thread_time_ns()
                    self._usage_at = now + max(min(USAGE_NS + age // 3, USUAL_USAGE_NS), age // USAGE_READINGS)
                    self.note_usage(**self._read_gpu())
                if now >= flush_at:
                    writer.flush()
                    flush_at = now + min(FLUSH_NS // 3 + age // 2, FLUSH_NS)
            self._note_idle_gpus()
        except Exception as error:
            recorder.fail(error)
        finally:
            self._cost_ns = time.thread_time_ns()
            self._running.release()

    def _runs_smoothly(self, now: int) -> bool:
        """Whether marks are brief, and no step has stalled for some seconds."""
        writer = self._recorder.writer
        marks, last = writer.mark_count(), writer.last_brief_mark_at()
        new, self._marks_seen = marks - self._marks_seen, marks
        if not last:
            return False
        if max(writer.longest_gap_ns(new + 1) or 0, now - last) > max(STALL_NS, 2 * self.usual_step_ns):
            self._stalled_at = now
        return now - self._stalled_at > CALM_NS

    def _read_gpu(self) -> dict[str, int | None]:
        """Only in this thread: NVML can take seconds to start, and hangs with a lost GPU."""
        device = self._recorder.device
        if device is not None and device.uuid != self._uuid:
            self._uuid = device.uuid
            self._gpu = _nvml.gpu_with_uuid(device.uuid)
        return self._gpu.read() if self._gpu else {}

    def _note_idle_gpus(self) -> None:
        recorder = self._recorder
        if recorder.device and recorder.device.uuid is None and recorder.writer.wanted and not recorder.stopped:
            recorder.writer.note("idle_gpus", **settings.idle_gpus(recorder.torch))

    def _sample(self, now: int) -> int:
        recorder, stacks = self._recorder, self._recorder.stacks
        # Before Python 3.12, a collection can start inside `f_back` and let the other thread free the frame
        # that is being read. That corrupts memory, so the collector waits for these few microseconds.
        self._holding_collector = sys.version_info < (3, 12) and gc.isenabled()
        if self._holding_collector:
            gc.disable()
        try:
            frame = sys._current_frames().get(recorder.thread)
            if frame is None:
                return 0
            path, function = stacks.path(frame), stacks.library_function(frame)
            del frame
        finally:
            self._release_collector()
        node = stacks.node_at(path)  # may read a file, which lets the script run
        recorder.writer.samples += (now, node, function)
        recorder.sampled(now, node)
        return node

    def _release_collector(self) -> None:
        if self._holding_collector:
            gc.enable()
            self._holding_collector = False
