"""Writes marks, and decides when lines are marked too. Every entry point catches stepwatch's own faults."""

from __future__ import annotations

import gc
import os
import sys
from _thread import get_ident
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from types import FrameType
from typing import Any

from stepwatch import __version__, _nvml
from stepwatch import _format as fmt
from stepwatch._format import NODE_SHIFT, OWNER_SHIFT, TRACED
from stepwatch._record import machine
from stepwatch._record.budget import Budget
from stepwatch._record.device import DeviceClock
from stepwatch._record.interruptions import from_a_signal_handler, inside_stepwatch, path_of
from stepwatch._record.lines import Lines, line_source
from stepwatch._record.sampler import MainThreadCall, Sampler
from stepwatch._record.stacks import Stacks
from stepwatch._record.writer import Writer, warn

NEVER = 2**63
LINE_SHARE = 0.0015
RESERVE_NS = 10_000_000
HOOK_ENTRY_NS = 10_000  # measured cost of the way to a full mark and back, with cold caches
OPENING_NS = 1_000_000  # credit needed before lines are marked again
OVERDRAFT_NS = -40_000_000  # a step that has begun may finish on this
EVENT_GAP_NS = 20_000_000  # between device events, while lines are not marked
BRIEF_EVENT_GAP_NS = 130_000_000  # more, while marks are brief
QUIET_NS = 100_000_000  # after so long without a hook, the sampler has to restart the line marks
# An event record blocks when the launch queue is full. That is the device's time, not stepwatch's.
MAX_MARK_NS = 250_000
STEP_ENDS = (fmt.FETCH, fmt.BACKWARD_END, fmt.UPDATE_END, fmt.STEP)
QUEUE_MUCH = (fmt.BACKWARD_END, fmt.UPDATE_END)  # these always get an event
ENVIRONMENT = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "TORCHELASTIC_RESTART_COUNT",
)


@dataclass
class Options:
    folder: str
    script: str | None = None
    steps: int | None = None
    seconds: float | None = None  # of steps, after which the job is ended
    ops: bool = False
    role: str = "main"  # or "worker": a DataLoader's process


class Recorder:
    def __init__(self, options: Options, frame: FrameType | None) -> None:
        now = perf_counter_ns()
        self.options = options
        self.pid = os.getpid()
        self.thread = get_ident()
        self.stopped = False
        self.insist = False  # mark lines whatever it costs
        self.on_line: Callable[[], None] | None = None
        self.torch: Any = None
        self.device: DeviceClock | None = None
        self.on_finish: list[Callable[[], None]] = []
        self.on_idle: Callable[[FrameType], None] = lambda frame: None
        self.on_leave_brief: Callable[[], None] = lambda: None
        self.idle_at = NEVER  # when `on_idle` is next called, if no hook has been
        host = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "host")
        self.writer = Writer(options.folder, f"{options.role}-{host.replace(os.sep, '_')}-{self.pid}")
        self.stacks = Stacks(self.writer, options.script)
        self._marks = self.writer.marks
        self._budget = Budget(now, LINE_SHARE, RESERVE_NS)
        self._traced = 0
        self._lines_allowed = options.role == "main"
        self._review_at = 0
        self._event_at = NEVER
        self._last_hook = 0
        self._hook_kinds: set[int] = set()
        self._opened_by = -1
        self._rounds = 0
        self._seen: set[int] = set()
        self._collecting_since = 0
        self._other_thread = False
        self._noted_uuid: str | None = None
        self.writer.note(
            "process",
            version=__version__,
            role=options.role,
            pid=self.pid,
            parent=os.getppid(),
            host=host,
            python=sys.version.split()[0],
            platform=sys.platform,
            cwd=os.getcwd(),
            script=options.script,
            step_limit=options.steps,
            cores=machine.cores(),
            memory_bytes=machine.memory_limit_bytes(),
            launch={name: int(os.environ[name]) for name in ENVIRONMENT if os.environ.get(name, "").isdigit()},
        )
        self.lines: Lines = line_source(self)
        self._in_main_thread = MainThreadCall(self._between_bytecodes)
        self.sampler = Sampler(self)
        gc.callbacks.append(self._on_collection)
        node = self.stacks.node(frame)
        self._open(frame, -1)
        self._marks += (now, node << NODE_SHIFT | self._traced | fmt.RESUME, perf_counter_ns() - now)

    def use_torch(self, torch: Any) -> None:
        self.torch = torch
        self.stacks.roles.roots += (os.path.dirname(torch.__file__) + os.sep,)
        self.lines.sequence = torch._C._autograd._get_sequence_nr
        if self.options.role == "main":
            self.device = DeviceClock(torch, self.writer)
            self._event_at = 0

    def mark(self, kind: int, owner: int, frame: FrameType | None, node: int = -1, at: int = 0) -> int:
        """A mark at one of torch's hooks. Returns its node, or -1 if this thread is not the one being watched."""
        now = perf_counter_ns()
        try:
            if get_ident() != self.thread and not self._adopt_thread(kind):
                return -1
            if node < 0:
                node = self.stacks.node(frame)
            self._last_hook = now
            if now >= self._review_at or kind not in self._hook_kinds:
                self._review(now, kind, node, frame)
            if (now >= self._event_at or (kind in QUEUE_MUCH and self._event_at != NEVER)) and not at:
                self._stamp(now)
            cost = min(perf_counter_ns() - now, MAX_MARK_NS)
            entry = HOOK_ENTRY_NS
            if self._traced:
                entry *= 3  # the hook's own code is traced too
                self._charge(cost + entry)
            code = node << NODE_SHIFT | owner << OWNER_SHIFT | self._traced | kind
            self._marks += (at or now, code, entry << 32 | cost)
        except Exception as error:
            self.fail(error)
        return node

    def forgive(self) -> None:
        """Make sure that the next step's lines are marked, whatever the first ones cost."""
        self._budget.credit_ns = max(self._budget.credit_ns, 2 * OPENING_NS)
        self._review_at = self._rounds = 0

    def code(self, kind: int, owner: int, node: int) -> int:
        """The code of a brief mark."""
        return node << NODE_SHIFT | owner << OWNER_SHIFT | fmt.BRIEF | kind

    def wants_hook_at(self) -> int:
        waiting = self.device is not None and self.device.backend is not None
        return min(self._review_at, self._event_at + BRIEF_EVENT_GAP_NS if waiting else NEVER)

    def go_brief(self, step_ns: int) -> bool:
        """Turn the last mark into a brief one, unless every mark is wanted."""
        if self._traced or self.stopped or (self.device is not None and self.device.behind):
            return False
        self.sampler.usual_step_ns = step_ns
        return self.writer.amend_last_mark(fmt.BRIEF)

    def line(self, now: int, node: int, kind: int, unseen_ns: int) -> None:
        """A mark at one of the user's lines. `unseen_ns` was spent in the interpreter's own tracing."""
        if self._event_at != NEVER:
            self._stamp(now)
        if self.on_line is not None and kind == fmt.LINE:
            self.on_line()
        self._traced = 0 if kind == fmt.PAUSE else TRACED
        budget = self._budget
        if node in self._seen:
            self._charge(min(perf_counter_ns() - now, MAX_MARK_NS) + unseen_ns)
            # Before the first hook this is set-up code, which must leave credit for the loop.
            floor = OVERDRAFT_NS if self._last_hook else -RESERVE_NS // 2
            if budget.credit_ns < floor and budget.available(now) < floor and not self.insist:
                self._close()
                self._review_at = 0
        else:
            self._seen.add(node)  # the first visit is free, so a short script is seen whole
        self._marks += (
            now,
            node << NODE_SHIFT | self._traced | kind,
            unseen_ns << 32 | min(perf_counter_ns() - now, MAX_MARK_NS),
        )

    def aside(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do stepwatch's own work in the script's thread, and charge it to stepwatch."""
        if self.stopped:
            return None
        started, tracer = perf_counter_ns(), self.lines.suspend()
        try:
            return work(*args)
        except Exception as error:
            self.fail(error)
            return None
        finally:
            self.lines.resume(tracer)
            spent = perf_counter_ns() - started
            if spent > 20_000:
                self.writer.note("aside", start=started, ns=spent)

    def sampled(self, now: int, node: int) -> None:
        """From the sampler's thread: scripts without hooks need help to get their lines marked again."""
        self._last_hook = max(self._last_hook, self.writer.last_brief_mark_at())
        if now >= self.idle_at and now - self._last_hook > QUIET_NS:
            self._in_main_thread.request()
        elif self._lines_allowed and not self._traced and node:
            quiet = now - self._last_hook > QUIET_NS and self._budget.available(now) > OPENING_NS
            if quiet or (node not in self._seen and self.stacks.is_line(node) and self._budget.credit_ns > -RESERVE_NS):
                self._in_main_thread.request()

    def fail(self, error: Exception) -> None:
        if from_a_signal_handler(error):
            raise error
        if not self.stopped:
            self.stopped = True
            self._silence()
            limit = ", and without --steps" if self.options.steps else ""
            warn(
                f"recording stopped after a fault ({type(error).__name__}: {error}). The job goes on without it{limit}."
            )
            self.writer.note(
                "fault",
                error=f"{type(error).__name__}: {error}",
                where=[f"{code.co_name}:{line}" for code, line in path_of(error)],
            )
            try:  # noqa: SIM105
                self.writer.flush()
            except Exception:
                pass

    def finish(self, reason: str, wait_s: float = 10.0) -> None:
        if self.stopped or os.getpid() != self.pid:
            return
        now = perf_counter_ns()
        try:
            self.lines.stop()
            self._lines_allowed = False
            if self.device is not None:
                self.device.stamp(now)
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
        self.abandon()

    def abandon(self) -> None:
        """Stop without writing. In a forked child, the file and the buffers belong to the parent."""
        self.stopped = True
        self._silence()
        self.lines.close()
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _charge(self, cost_ns: int) -> None:
        # While the device is behind, the host's time is nearly free.
        self._budget.credit_ns -= cost_ns / 8 if self.device is not None and self.device.behind else cost_ns

    def _silence(self) -> None:
        self._lines_allowed, self._traced, self._event_at, self._review_at, self.thread = False, 0, NEVER, NEVER, 0
        self.idle_at = NEVER
        self.on_leave_brief()
        self.lines.stop()

    def _stamp(self, now: int) -> None:
        device = self.device
        assert device is not None
        try:
            device.stamp(now)
        except RuntimeError as error:
            # A device error belongs to the script, which will meet it by itself.
            self.device, self._event_at = None, NEVER
            self.writer.note("device_error", error=str(error).splitlines()[0])
            return
        self._event_at = 0 if self._traced else now + (0 if device.behind else EVENT_GAP_NS)
        if device.uuid != self._noted_uuid:
            self._noted_uuid = device.uuid
            self.sampler.gpu = self.aside(_nvml.gpu_with_uuid, device.uuid)

    def _review(self, now: int, kind: int, node: int, frame: FrameType | None) -> None:
        """Start or stop marking lines. Both happen at the same kind of hook, so that whole steps are seen."""
        budget = self._budget
        if kind not in self._hook_kinds:
            self._hook_kinds.add(kind)
            self.writer.wanted = True
            self.sampler.loop_began(now)
            if len(self._hook_kinds) == 1:
                budget.credit_ns = max(budget.available(now), RESERVE_NS / 2)
        if self._traced and self.lines.lost():
            self._close()
        if self._traced:
            self.lines.moved(node)
            if kind in STEP_ENDS and self._opened_by in (kind, -1):
                self._opened_by = kind
                self._rounds += 1
                if (
                    self._rounds >= 1
                    and not self.insist
                    and budget.available(now) < (0 if self._rounds > 1 else -RESERVE_NS)
                ):
                    self._close()
        elif self._lines_allowed and budget.available(now) > OPENING_NS:
            # A window that a deep library call has interrupted goes on at once.
            if kind in STEP_ENDS or self.lines.interrupted:
                self._open(frame, self._opened_by if self.lines.interrupted else kind)
        elif self._lines_allowed:
            self._review_at = budget.when(now, OPENING_NS)
        else:
            self._review_at = NEVER
        if not self._traced:
            self.lines.tidy(frame)

    def _open(self, frame: FrameType | None, kind: int) -> None:
        if self._lines_allowed and self.lines.rival():
            self._lines_allowed = False
            self.writer.note("rival")
            warn("a debugger or coverage tool is tracing lines, so stepwatch only samples them.")
        if self._lines_allowed:
            if not self.lines.interrupted:
                self._rounds = 0
            self._traced, self._opened_by, self._review_at = TRACED, kind, 0
            self._event_at = NEVER if self.device is None else 0
            self.lines.start(frame)

    def _close(self) -> None:
        self._traced = 0
        self.lines.stop()

    def _between_bytecodes(self, frame: FrameType) -> None:
        try:
            if get_ident() != self.thread or inside_stepwatch(frame) or self.stacks.is_busy(frame):
                return
            if perf_counter_ns() >= self.idle_at:
                self.on_idle(frame)
            if not self._traced:
                now = perf_counter_ns()
                self.on_leave_brief()
                self._open(frame, -1)
                if self._traced:
                    self.line(now, self.stacks.node(frame), fmt.RESUME, 0)
        except Exception as error:
            self.fail(error)

    def _adopt_thread(self, kind: int) -> bool:
        """Watch the thread that trains, if the first one never has."""
        if self.stopped or kind != fmt.UPDATE:
            return False
        if fmt.UPDATE in self._hook_kinds:
            if not self._other_thread:
                self._other_thread = True
                self.writer.note("other_thread")
            return False
        self.thread = get_ident()
        self._close()
        self._review_at = 0
        return True

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 0:
            return
        now = perf_counter_ns()
        if phase == "start":
            self._collecting_since = now
        elif now - self._collecting_since > 1_000_000 and get_ident() == self.thread:
            node = self.stacks.node(sys._getframe().f_back)
            self.writer.note("collection", ns=now - self._collecting_since, node=node, freed=info["collected"])
