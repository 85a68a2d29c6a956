"""Decides when the user's lines are marked, within a budget."""

from __future__ import annotations

from time import perf_counter_ns
from types import FrameType

from stepwatch import _format as fmt
from stepwatch._record.budget import NEVER, Budget
from stepwatch._record.lines import Lines
from stepwatch._record.writer import Writer, warn

SHARE = 0.001
LEAST_SHARE = 4e-6
RESERVE_NS = 10_000_000
OPENING_NS = 1_000_000  # credit needed before lines are marked again
OVERDRAFT_NS = -40_000_000  # a step that has begun may finish on this
STEP_ENDS = (fmt.FETCH, fmt.BACKWARD_END, fmt.UPDATE_END, fmt.STEP)


class Windows:
    def __init__(self, lines: Lines, writer: Writer, allowed: bool) -> None:
        self.traced = 0  # fmt.TRACED while a window is open
        self.insist = False  # mark lines whatever it costs
        self.review_at = 0  # `review` wants to be called at this time
        self.allowed = allowed
        self._lines, self._writer = lines, writer
        self._budget = Budget(perf_counter_ns(), SHARE, LEAST_SHARE, RESERVE_NS)
        self._opened_by = -1  # the kind of hook
        self._rounds = 0
        self._seen: set[int] = set()
        self._looping = False

    def open(self, frame: FrameType | None, kind: int = -1) -> None:
        if self.allowed and self._lines.rival():
            self.allowed = False
            self._writer.note("rival")
            warn("a debugger or coverage tool is tracing lines, so stepwatch only samples them.")
        if self.allowed:
            if not self._lines.interrupted:
                self._rounds = 0
            self.traced, self._opened_by, self.review_at = fmt.TRACED, kind, 0
            self._lines.start(frame)

    def close(self) -> None:
        self.traced = self.review_at = 0
        self._lines.stop()

    def forgive(self) -> None:
        """Make sure that the next step's lines are marked, whatever the first ones cost."""
        self._budget.credit_ns = max(self._budget.credit_ns, 2 * OPENING_NS)
        self.review_at = self._rounds = 0

    def charge(self, cost_ns: float) -> None:
        self._budget.credit_ns -= cost_ns

    def after_line(self, now: int, node: int, kind: int, cost_ns: float) -> None:
        self.traced = 0 if kind == fmt.PAUSE else fmt.TRACED
        if node not in self._seen:
            self._seen.add(node)  # the first visit is free, so a short script is seen whole
            return
        budget = self._budget
        budget.credit_ns -= cost_ns
        # Before the first hook this is set-up code, which must leave credit for the loop.
        floor = OVERDRAFT_NS if self._looping else -RESERVE_NS // 2
        if budget.credit_ns < floor and budget.available(now) < floor and not self.insist:
            self.close()

    def review(self, now: int, kind: int, node: int, frame: FrameType | None) -> None:
        """At a hook. A window opens and closes at the same kind of hook, so that whole steps are seen."""
        budget, lines = self._budget, self._lines
        if not self._looping:
            self._looping = True
            budget.credit_ns = max(budget.available(now), RESERVE_NS / 2)
        if self.traced and lines.lost():
            self.close()
        if self.traced:
            lines.moved(node)
            if kind in STEP_ENDS and self._opened_by in (kind, -1):
                self._opened_by = kind
                self._rounds += 1
                if not self.insist and budget.available(now) < (0 if self._rounds > 1 else -RESERVE_NS):
                    self.close()
        elif (kind in STEP_ENDS or lines.interrupted) and budget.available(now) > OPENING_NS:
            # A window that a deep library call has interrupted goes on at once.
            self.open(frame, self._opened_by if lines.interrupted else kind)
        if not self.traced:
            self.review_at = budget.when(now, OPENING_NS) if self.allowed else NEVER
            lines.tidy(frame)

    def wanted(self, now: int, new_line: int, quiet: bool) -> bool:
        """Whether to open one away from any hook: in a script that has none, or for a line that was never marked."""
        if self.traced or not self.allowed:
            return False
        if quiet and self._budget.available(now) > OPENING_NS:
            return True
        return bool(new_line) and new_line not in self._seen and self._budget.credit_ns > -RESERVE_NS
