"""The hooks' short cut, which leaves one bare mark for each step, and when it is taken.

After a real step the processor's caches are cold, and a full set of marks costs 50 to 100 µs. Where steps are quick,
most hooks are therefore taken out, and the one that ends a step only appends the time. The same keeps a very long
run's file small.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns

from stepwatch import _format as fmt
from stepwatch._record.recorder import Recorder

QUICK_NS = 3_000_000  # a step with a full mark more often than this would pay about 0.5% for them
LONG_RUN_MARKS = 300_000
SETTLING_STEPS = 3
TRUSTED_AFTER = 8  # steps. For a few after each wait, even a device that cannot keep up seems to
SHORTEST_NS = 20_000_000


class Brief:
    __slots__ = ("append", "codes", "signal", "thread", "until")

    def __init__(self) -> None:
        self.signal: int | None = None  # the kind of mark that ends a step, while marks are brief
        self.thread = 0  # the one that is watched
        self.until = 0  # the session wants to be called again at this time
        self.codes: dict[int, int] = {}  # to mark with: by the optimizer's or the iterator's id, or else by the signal
        self.append: Callable[[tuple[int, int, int]], None] = lambda row: None


BRIEF = Brief()


class Pace:
    """`keep_hooks(signal)` takes out the hooks that a signal does not need."""

    def __init__(self, recorder: Recorder, keep_hooks: Callable[[int | None], None]) -> None:
        self._recorder, self._keep_hooks = recorder, keep_hooks
        self._full_steps = 0  # since the last change
        self._wanted_steps = SETTLING_STEPS
        self._changed_at = self._step_at = 0
        self._marks_at_step = self._marks_in_a_step = 0
        self._rows_at_start = self._brief_steps = self._doubts = 0

    def changed(self, familiar: bool = False) -> None:
        """Something other than a step has happened, so the next few are marked in full: one, if it often does."""
        settled = self._full_steps >= self._wanted_steps
        self._full_steps = 0
        if not familiar:
            self._wanted_steps, self._changed_at = SETTLING_STEPS, 0
        elif settled:
            self._wanted_steps = 1

    def leave(self) -> int:
        """Mark in full from here on. Returns the number of steps that had brief marks."""
        if BRIEF.signal is None:
            return 0
        steps = (self._recorder.writer.mark_count() - self._rows_at_start) // max(len(BRIEF.codes), 1)
        self._brief_steps += steps
        end()
        self._keep_hooks(None)
        return steps

    def step_ended(self, signal: int, codes: dict[int, int], latest: int) -> None:
        """With a full mark. If steps are quick, those that follow get brief ones, up to the time `latest` at most."""
        now, recorder = perf_counter_ns(), self._recorder
        step_ns = (now - self._step_at) // (self._brief_steps + 1)
        if self._full_steps and not self._brief_steps:
            self._marks_in_a_step = recorder.hook_marks - self._marks_at_step
        self._changed_at = self._changed_at or now
        self._step_at, self._marks_at_step, self._brief_steps = now, recorder.hook_marks, 0
        self._full_steps += 1
        quick = step_ns < QUICK_NS * self._marks_in_a_step and self._device_keeps_up()
        if self._full_steps < self._wanted_steps or not (quick or recorder.hook_marks > LONG_RUN_MARKS):
            return
        # Surveys come at ever longer intervals, and so do the full marks that they need.
        until = min(latest, recorder.wants_hook_at(quick), now + max(now - self._changed_at, SHORTEST_NS))
        if until > now and recorder.go_brief(step_ns):
            self._keep_hooks(signal)
            self._rows_at_start = recorder.writer.mark_count()
            BRIEF.codes.update({key: code | fmt.BRIEF for key, code in codes.items()})
            BRIEF.append = recorder.writer.marks.extend if quick else recorder.brief_mark_with_event
            BRIEF.signal, BRIEF.thread, BRIEF.until = signal, recorder.thread, until

    def _device_keeps_up(self) -> bool:
        """One that falls behind hides the marks' cost, and only events tell where its time goes."""
        device = self._recorder.device
        self._doubts = max(self._doubts - 1, 0) if device is None or device.keeps_up() else TRUSTED_AFTER
        return not self._doubts


def end() -> None:
    BRIEF.signal, BRIEF.until = None, 0
    BRIEF.codes.clear()
