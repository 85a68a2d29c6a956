"""Writes marks, and ends the recording: at the end of the job, or after a fault of stepwatch's own."""

from __future__ import annotations

import contextlib
import os
from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any

from stepwatch import __version__
from stepwatch import _format as fmt
from stepwatch._record import machine
from stepwatch._record.budget import NEVER
from stepwatch._record.device import DeviceClock
from stepwatch._record.interruptions import MainThreadCall, from_a_signal_handler, inside_stepwatch, path_of
from stepwatch._record.lines import line_source
from stepwatch._record.options import Options
from stepwatch._record.sampler import Sampler
from stepwatch._record.stacks import Stacks
from stepwatch._record.windows import STEP_ENDS, Windows
from stepwatch._record.writer import Writer, warn

HOOK_ENTRY_NS = 20_000  # measured cost of the way to a full mark and back, with cold caches
EVENT_GAP_NS = 20_000_000  # between device events, apart from those at lines and at the ends of steps
BRIEF_EVENT_GAP_NS = 250_000_000  # more, while marks are brief
QUIET_NS = 100_000_000  # after so long without a hook, the sampler has to restart the line marks


def mark_code(kind: int, owner: int, node: int) -> int:
    return node << fmt.NODE_SHIFT | owner << fmt.OWNER_SHIFT | kind


class Recorder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.thread = get_ident()  # the one that is watched
        self.stopped = False
        self.hook_marks = 0
        self.captures: list[int] = []  # the CUDA graphs being captured, in any thread
        self.torch: Any = None
        self.device: DeviceClock | None = None
        self.on_line: Callable[[], None] | None = None
        self.on_finish: list[Callable[[], None]] = []
        self.on_leave_brief: Callable[[], None] = lambda: None
        self.on_idle: Callable[[FrameType], None] = lambda frame: None
        self.idle_at = NEVER  # when `on_idle` is next called, if no hook has been
        self.writer = Writer(options.folder, f"{options.role}-{machine.name().replace(os.sep, '_')}-{os.getpid()}")
        self.stacks = Stacks(self.writer, options.script)
        self.sampler = Sampler(self)
        self.lines = line_source(self)
        self.windows = Windows(self.lines, self.writer, allowed=options.role == "main")
        self._in_main_thread = MainThreadCall(self._between_bytecodes)
        self._pid = os.getpid()
        self._marks = self.writer.marks
        self._event_at = self._last_hook = 0
        self._hook_kinds: set[int] = set()
        self._other_thread = False

    def start(self, frame: FrameType | None) -> None:
        now, options = perf_counter_ns(), self.options
        own = {"version": __version__, "role": options.role, "script": options.script, "step_limit": options.steps}
        self.writer.note("process", **own, **machine.process())
        self.sampler.start()
        node = self.stacks.node(frame)
        self.windows.open(frame)
        self._marks += (now, mark_code(fmt.RESUME, 0, node) | self.windows.traced, perf_counter_ns() - now)

    def use_torch(self, torch: Any) -> None:
        self.torch = torch
        self.stacks.roles.roots += (os.path.dirname(torch.__file__) + os.sep,)
        self.lines.sequence = torch._C._autograd._get_sequence_nr
        if self.options.role == "main":
            self.device = DeviceClock(torch, self.writer, self.captures)

    def mark(self, kind: int, owner: int, frame: FrameType | None, node: int = -1, at: int = 0) -> int:
        """A mark at one of torch's hooks, now or `at` an earlier time. Returns its node."""
        now, windows = perf_counter_ns(), self.windows
        if node < 0:
            node = self.stacks.node(frame)
        self._last_hook = now
        self.hook_marks += 1
        if kind not in self._hook_kinds:
            self._hook_kinds.add(kind)
            self.writer.wanted = True
            self.sampler.loop_began(now)
            windows.review_at = 0
        if now >= windows.review_at:
            traced = windows.traced
            windows.review(now, kind, node, frame)
            if traced and not windows.traced:
                windows.charge(self._felt(fmt.AFTER_WINDOW_NS))
        if not at and (now >= self._event_at or windows.traced or kind in STEP_ENDS):
            self._stamp(now)
        cost, entry = min(perf_counter_ns() - now, fmt.MAX_MARK_NS), HOOK_ENTRY_NS
        if windows.traced:
            entry *= 2  # the hook's own code is traced too
            windows.charge(self._felt(cost + entry))
        self._marks += (at or now, mark_code(kind, owner, node) | windows.traced, entry << 32 | _rounded(cost))
        return node

    def line(self, now: int, node: int, kind: int, unseen_ns: int) -> None:
        """A mark at one of the user's lines. `unseen_ns` was spent in the interpreter's own tracing."""
        self._stamp(now)
        if self.on_line is not None and kind == fmt.LINE:
            self.on_line()
        windows = self.windows
        windows.after_line(now, node, kind, self._felt(min(perf_counter_ns() - now, fmt.MAX_MARK_NS) + unseen_ns))
        cost = min(perf_counter_ns() - now, fmt.MAX_MARK_NS)
        self._marks += (now, node << fmt.NODE_SHIFT | windows.traced | kind, unseen_ns << 32 | _rounded(cost))

    def resume_lines(self, frame: FrameType | None) -> None:
        now = perf_counter_ns()
        self.on_leave_brief()
        self.windows.open(frame)
        if self.windows.traced:
            self.line(now, self.stacks.node(frame), fmt.RESUME, 0)

    def go_brief(self, step_ns: int) -> bool:
        """Turn the last mark into a brief one, unless lines are being marked."""
        self.sampler.usual_step_ns = step_ns
        return not self.windows.traced and not self.stopped and self.writer.amend_last_mark(fmt.BRIEF)

    def wants_hook_at(self, for_events: bool) -> int:
        for_events = for_events and self.device is not None and self.device.backend is not None
        return min(self.windows.review_at, self._event_at + BRIEF_EVENT_GAP_NS if for_events else NEVER)

    def brief_mark_with_event(self, row: tuple[int, int, int]) -> None:
        self._marks += row
        try:
            self._stamp(row[0])
        except Exception as error:
            self.fail(error)

    def watch_this_thread(self, kind: int) -> bool:
        """Whether it is the watched one. The thread that trains takes over, if the first one never has trained."""
        if get_ident() == self.thread:
            return True
        if self.torch is not None and self.torch._C._current_graph_task_id() != -1:
            return False  # autograd's own thread, where some scripts update each weight as its gradient is ready
        if kind not in self._hook_kinds:
            self.on_leave_brief()
            self.thread = get_ident()
            self.windows.close()
        elif not self._other_thread:
            self._other_thread = True
            self.writer.note("other_thread")
        return get_ident() == self.thread

    def aside(self, work: Callable[..., Any], *args: Any) -> None:
        """Do stepwatch's own work in the script's thread, and charge it to stepwatch."""
        if self.stopped:
            return
        started, tracer = perf_counter_ns(), self.lines.suspend()
        try:
            work(*args)
        except Exception as error:
            self.fail(error)
        finally:
            self.lines.resume(tracer)
            spent = perf_counter_ns() - started
            if spent > 50_000:
                self.writer.note("aside", start=started, ns=spent)

    def sampled(self, now: int, node: int) -> None:
        """From the sampler's thread: scripts without hooks need help to get their lines marked again."""
        self._last_hook = max(self._last_hook, self.writer.last_brief_mark_at())
        quiet = now - self._last_hook > QUIET_NS
        line = node if self.stacks.is_line(node) else 0
        if (quiet and now >= self.idle_at) or (node and self.windows.wanted(now, line, quiet)):
            self._in_main_thread.request()

    def fail(self, error: Exception) -> None:
        if from_a_signal_handler(error):
            raise error
        if self.stopped:
            return
        self.stopped = True
        cause, limit = f"{type(error).__name__}: {error}", ", and without --steps" if self.options.steps else ""
        warn(f"recording stopped after a fault ({cause}). The job goes on without it{limit}.")
        with contextlib.suppress(Exception):  # the fault may lie in these too
            self._silence()
        with contextlib.suppress(Exception):
            self.writer.note("fault", error=cause, where=[f"{code.co_name}:{line}" for code, line in path_of(error)])
            self.writer.flush()

    def finish(self, reason: str, wait_s: float = 10.0) -> None:
        if self.stopped or os.getpid() != self._pid:
            return
        now = perf_counter_ns()
        try:
            self.windows.allowed = False
            self.windows.close()
            self._stamp(now)
            self._marks += (now, fmt.END, 0)
            self.sampler.stop()
            self.sampler.note_usage()
            if self.device is not None:
                self.device.drain(wait_s)
            for action in self.on_finish:
                action()
            self.writer.note("end", reason=reason)
            self.writer.flush()
        except Exception as error:
            self.fail(error)
        self.stopped = True

    def abandon(self) -> None:
        """Stop without writing. In a forked child, the file and the buffers belong to the parent."""
        self.stopped = True
        self.sampler.abandon()
        self.lines.close()
        self._silence()

    def _felt(self, cost_ns: int) -> float:
        # While the device is behind, the host's time is nearly free.
        return cost_ns / 8 if self.device is not None and self.device.behind else cost_ns

    def _silence(self) -> None:
        self.thread, self.idle_at, self.windows.allowed = 0, NEVER, False
        self.windows.close()
        self.on_leave_brief()

    def _stamp(self, now: int) -> None:
        if (device := self.device) is not None:
            device.stamp(now)
            self._event_at = now + (0 if device.behind or self.windows.traced else EVENT_GAP_NS)

    def _between_bytecodes(self, frame: FrameType) -> None:
        try:
            if get_ident() != self.thread or inside_stepwatch(frame) or self.stacks.is_busy(frame):
                return
            if perf_counter_ns() >= self.idle_at:
                self.on_idle(frame)
            if not self.windows.traced:
                self.resume_lines(frame)
        except Exception as error:
            self.fail(error)


def _rounded(cost_ns: int) -> int:
    """The lowest byte would be noise that no compression can shrink."""
    return cost_ns + 128 & ~255
