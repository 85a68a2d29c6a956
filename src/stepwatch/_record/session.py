"""One process's recording: turns torch's hooks into marks, steps and inspections."""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any, TypeVar

from stepwatch import _format as fmt
from stepwatch._record import compiler
from stepwatch._record.brief import BRIEF, Pace
from stepwatch._record.budget import NEVER
from stepwatch._record.hooks import Hooks
from stepwatch._record.inspector import Inspector
from stepwatch._record.listener import Session
from stepwatch._record.loaders import Loaders
from stepwatch._record.operators import OperatorWindows
from stepwatch._record.options import Options
from stepwatch._record.recorder import Recorder, mark_code
from stepwatch._record.steps import BY_BACKWARD, BY_FETCH, BY_HAND, BY_UPDATE, Steps

Method = TypeVar("Method")
IDLE_SURVEY_NS = 150_000_000  # a script with no hook at all is surveyed at such intervals instead
ALWAYS_MARKED = (3, 12)  # steps past the usual warm-up, whose lines are marked whatever the budget
FAMILIAR_PASSES = 6
MOST_FETCHES_IN_A_STEP = 8


def _guarded(nothing: Any = None, any_thread: bool = False) -> Callable[[Method], Method]:
    """The boundary to the script: a fault of ours ends the recording, and goes no further."""

    def decorate(method: Any) -> Any:
        def call(self: Recording, *args: Any) -> Any:
            recorder = self.recorder
            try:
                ignored = recorder.stopped or not (any_thread or get_ident() == recorder.thread)
                return nothing if ignored else method(self, *args)
            except Exception as error:
                recorder.fail(error)
                return nothing

        call.__wrapped__ = method  # type: ignore[attr-defined]
        return call

    return decorate


class Recording(Session):
    def __init__(self, options: Options) -> None:
        self.recorder = Recorder(options)
        self.steps = Steps(self.recorder.stacks.calls_in_source)
        self._mark = self.recorder.mark
        self._turn: dict[int, int] = {}  # the optimizers that have updated in this step, with their marks' codes
        self._updating: tuple[int, int] | None = None  # the optimizer's id, and the node
        self._nested = False  # one optimizer wraps another
        self._fetches_in_a_row = 0
        self._backward_nodes: set[int] = set()
        self._graphs: dict[int, int] = {}  # CUDA graphs that hold an update, with the optimizer's number
        self._idle_gap = IDLE_SURVEY_NS

    def use_torch(self, torch: Any, hooks: Hooks) -> None:
        recorder = self.recorder
        recorder.use_torch(torch)
        self.loaders = Loaders(torch, recorder.writer)
        self._hooks = hooks
        self._inspector = Inspector(recorder, hooks.time_anomaly_stacks)
        self._pace = Pace(recorder, self._keep_hooks)
        recorder.on_leave_brief = self._in_full
        if recorder.options.role == "main":
            recorder.on_finish.append(self._inspector.finish)
            if recorder.options.ops:
                OperatorWindows(recorder, hooks.patches, self.steps.listeners)
            recorder.on_idle, recorder.idle_at = self._idle, perf_counter_ns() + IDLE_SURVEY_NS

    @_guarded((0, -1))
    def begin_pass(self, loader: Any, frame: FrameType | None) -> tuple[int, int]:
        self._changed(familiar=self.loaders.passes > FAMILIAR_PASSES and self.loaders.knows(loader))
        number = self.loaders.begin_pass(loader)
        if self.steps.counted_by > BY_FETCH:
            self._fetches_in_a_row = 0  # this pass may train
        if self._inspector.wants("pass_begun", loader):
            self._inspector.look(self._inspector.survey, frame, "pass")
        return number, self._mark(fmt.PASS, number, frame)

    @_guarded()
    def pass_ready(self, begun: tuple[int, int], iterator: Any, frame: FrameType | None) -> None:
        number, node = begun
        if node >= 0:
            self.loaders.add_iterator(iterator, number)
            self._mark(fmt.PASS_READY, number, frame, node)

    @_guarded(-1)
    def begin_fetch(self, iterator: Any, frame: FrameType | None) -> int:
        if BRIEF.signal not in (None, fmt.FETCH):
            return -1  # a loader's batch ends no step here
        self._in_full()
        self._count_step(BY_FETCH, frame)
        return self._mark(fmt.FETCH, self.loaders.number_behind(iterator), frame)

    @_guarded()
    def end_fetch(self, iterator: Any, frame: FrameType | None, node: int) -> None:
        number = self.loaders.number_behind(iterator)
        self._mark(fmt.FETCHED, number, frame, node)
        self._fetches_in_a_row += 1
        # Inference, or a pass that evaluates. A training step that follows would be missed by a loader's marks.
        if self._fetches_in_a_row > MOST_FETCHES_IN_A_STEP:
            self._step_ended(fmt.FETCH, {id(iterator): mark_code(fmt.FETCH, number, node)})

    @_guarded()
    def end_pass(self, iterator: Any, frame: FrameType | None, node: int, began: int) -> None:
        number, marked = self.loaders.number_behind(iterator), node >= 0 or id(iterator) in BRIEF.codes
        self._in_full()
        self.steps.count -= self.steps.counted_by == BY_FETCH
        if not marked:
            node = self._mark(fmt.FETCH, number, frame, at=began)
        self._mark(fmt.EXHAUSTED, number, frame, node)

    @_guarded()
    def mark_in_worker(self, kind: int) -> None:
        self._mark(kind, 0, None, 0)

    @_guarded(-1)
    def begin_backward(self, outputs: Any, frame: FrameType | None) -> int:
        self._in_full()
        self._fetches_in_a_row = 0
        if perf_counter_ns() >= self._inspector.check_at:
            self._inspector.look(self._inspector.before_backward, outputs)
        self._count_step(BY_BACKWARD, frame)
        return self._mark(fmt.BACKWARD, 0, frame)

    @_guarded()
    def end_backward(self, frame: FrameType | None, node: int) -> None:
        self._mark(fmt.BACKWARD_END, 0, frame, node)
        self._backward_nodes.add(node)
        # Brief marks could not tell a gradient penalty's pass from the one that ends the step.
        if self.steps.counted_by == BY_BACKWARD and not self._inspector.optimizers and len(self._backward_nodes) == 1:
            self._step_ended(fmt.BACKWARD_END, {fmt.BACKWARD_END: mark_code(fmt.BACKWARD_END, 0, node)})

    @_guarded(any_thread=True)
    def begin_update(self, optimizer: Any, frame: FrameType | None) -> None:
        if BRIEF.signal == fmt.STEP or not self.recorder.watch_this_thread(fmt.UPDATE):
            return
        if self._updating is not None and _inside_another_update(frame):
            self._nested = True
            return
        self._in_full()
        inspector = self._inspector
        tracked = inspector.track(optimizer)
        if not tracked.steps:
            inspector.check_at = 0
        if not inspector.check_at:
            inspector.look(inspector.before_update, tracked, optimizer, frame)
        self._updating = (id(optimizer), self._mark(fmt.UPDATE, tracked.number, frame))

    @_guarded()
    def end_update(self, optimizer: Any, frame: FrameType | None) -> None:
        inspector, updating = self._inspector, self._updating
        tracked = inspector.optimizers.get(id(optimizer))
        # Where marks are brief, an update's start goes unmarked.
        ours = updating[0] == id(optimizer) if updating else not self._nested
        if tracked is None or not ours or BRIEF.signal == fmt.STEP:
            return
        whole_step = BRIEF.signal is None
        self._in_full()
        self._updating, self._fetches_in_a_row = None, 0
        if self.recorder.captures:
            self._graphs[self.recorder.captures[-1]] = tracked.number
            self._hooks.watch_replays()
            return
        tracked.steps += 1
        node = self._mark(fmt.UPDATE_END, tracked.number, frame, updating[1] if updating else -1)
        if whole_step and perf_counter_ns() >= inspector.check_at:
            inspector.look(inspector.after_update, tracked, optimizer, frame)
            self._hooks.keep_only(None)  # torch's own tracing can put the unhooked backward back
        # Several optimizers that take turns make one step, which is counted when the first of them comes round.
        if id(optimizer) in self._turn or not self._turn:
            turn, self._turn = self._turn, {}
            self._count_step(BY_UPDATE, frame, optimizer)
            if turn and not self._nested and self.steps.counted_by == BY_UPDATE:
                self._step_ended(fmt.UPDATE_END, turn)
        self._turn[id(optimizer)] = mark_code(fmt.UPDATE_END, tracked.number, node)

    @_guarded(any_thread=True)
    def step(self, frame: FrameType) -> None:
        if not self.recorder.watch_this_thread(fmt.STEP):
            return
        if self.recorder.torch is None:
            self._mark(fmt.STEP, 0, frame)
            return
        self._in_full()
        node = self._mark(fmt.STEP, 0, frame)
        self._count_step(BY_HAND, frame)
        self._step_ended(fmt.STEP, {fmt.STEP: mark_code(fmt.STEP, 0, node)})

    @_guarded(any_thread=True)
    def capture(self, graph: Any, begins: bool) -> None:
        captures = self.recorder.captures
        if begins:
            self._changed()
            self._graphs.pop(id(graph), None)
            captures.append(id(graph))
        elif id(graph) in captures:
            captures.remove(id(graph))

    @_guarded()
    def replayed(self, graph: Any, frame: FrameType | None) -> None:
        """Replaying a graph that holds an optimizer's update is a step."""
        if id(graph) in self._graphs:
            self._in_full()
            self._mark(fmt.UPDATE_END, self._graphs[id(graph)], frame)
            self._count_step(BY_UPDATE, frame)

    @_guarded(any_thread=True)
    def parameter_made(self, parameter: Any) -> None:
        self._inspector.parameter_made(parameter)
        self._changed()

    @_guarded(any_thread=True)
    def tell(self, event: str, frame: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inspector = self._inspector
        if self.recorder.options.role == "main" and inspector.wants(event, args[0] if args else None):
            self._changed()
            inspector.look(lambda: getattr(inspector, event)(frame, *args, **kwargs))
        # The first optimizer imports the compiler, which keeps its frame alive, and so hides its return.
        if event == "optimizer_made" and self.recorder.lines.interrupted and get_ident() == self.recorder.thread:
            self.recorder.resume_lines(frame)

    def _changed(self, familiar: bool = False) -> None:
        self._in_full()
        self._pace.changed(familiar)

    def _in_full(self) -> None:
        counts = BRIEF.signal != fmt.FETCH or self.steps.counted_by == BY_FETCH
        self.steps.count += self._pace.leave() * counts

    def _keep_hooks(self, signal: int | None) -> None:
        # The end of a pass with workers is always marked, since they take time to stop.
        self._hooks.keep_only(signal, fetches=signal in (None, fmt.FETCH) or self.loaders.have_workers)

    def _step_ended(self, signal: int, codes: dict[int, int]) -> None:
        if not self.steps.listeners:
            # A check needs a step in full, unless there is nothing to check.
            checks = signal != fmt.FETCH and (signal != fmt.STEP or self._inspector.optimizers)
            self._pace.step_ended(signal, codes, self._inspector.check_at if checks else NEVER)

    def _count_step(self, signal: int, frame: FrameType | None, optimizer: Any = None) -> None:
        steps, inspector = self.steps, self._inspector
        if signal < steps.counted_by:
            return
        if signal > BY_FETCH:
            self.recorder.idle_at = NEVER
        steps.add(signal)
        if steps.count in ALWAYS_MARKED:
            self.recorder.windows.forgive()
        if steps.count >= inspector.survey_at_step:
            inspector.look(inspector.step_survey, frame, steps.count, optimizer)
        if steps.listeners:
            steps.tell_listeners(update_expected=bool(inspector.optimizers) and not compiler.used())

    def _idle(self, frame: FrameType) -> None:
        self.recorder.idle_at = perf_counter_ns() + self._idle_gap
        self._idle_gap = int(self._idle_gap * 1.5)
        self._inspector.look(self._inspector.step_survey, frame, self.steps.count)


def _inside_another_update(frame: FrameType | None) -> bool:
    """True for an optimizer that wraps another. False after an update that an exception cut short."""
    code = frame and frame.f_code
    while frame is not None:
        frame = frame.f_back
        if frame is not None and frame.f_code is code:
            return True
    return False
