"""One process's recording: turns torch's hooks into marks, steps and inspections."""

from __future__ import annotations

import weakref
from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns, time_ns
from types import FrameType
from typing import Any, TypeVar

from stepwatch import _format as fmt
from stepwatch._record import settings
from stepwatch._record.hooks import Hooks, compiler_used
from stepwatch._record.inspector import Inspector
from stepwatch._record.listener import Session
from stepwatch._record.operators import OperatorWindows
from stepwatch._record.recorder import NEVER, Options, Recorder
from stepwatch._record.variables import attributes

Method = TypeVar("Method")
MAX_LOADERS = 2000
QUICK_STEP_NS = 15_000_000
# Without an optimizer, steps are counted by the best signal there is.
BY_FETCH, BY_BACKWARD, BY_UPDATE, BY_HAND = range(4)
# A script with no hook at all is surveyed at these intervals instead.
IDLE_SURVEY_NS = 150_000_000


def _guarded(nothing: Any = None) -> Callable[[Method], Method]:
    """The boundary to the script: a fault of ours ends the recording, and goes no further."""

    def decorate(method: Any) -> Any:
        def call(self: Recording, *args: Any) -> Any:
            try:
                return nothing if self.recorder.stopped else method(self, *args)
            except Exception as error:
                self.recorder.fail(error)
                return nothing

        call.__wrapped__ = method  # type: ignore[attr-defined]
        return call

    return decorate


class Recording(Session):
    def __init__(self, options: Options, frame: FrameType | None) -> None:
        self.recorder = Recorder(options, frame)
        self.mark = self.recorder.mark  # type: ignore[method-assign]
        self.steps = 0
        self.on_step: list[Callable[[int], None]] = []
        self._counted_by = BY_FETCH
        self._turn: dict[int, int] = {}
        self._updating: tuple[int, int] | None = None
        self._nested = False
        self._fetches_in_a_row = 0
        self._full_rounds = 0
        self._round_at = self._changed_at = 0
        self._loaders: dict[int, tuple[int, Any]] = {}
        self._loader_count = 0
        self.has_workers = False
        self.passes = 0
        self._graphs: dict[int, int] = {}
        self._capturing = 0
        self._iterators: dict[int, int] = {}
        self._anomaly_cost: list[int] = []
        self._compiled_until_us = time_ns() // 1000
        self._idle_gap = IDLE_SURVEY_NS

    def use_torch(self, torch: Any, hooks: Hooks) -> None:
        recorder = self.recorder
        self._hooks = hooks
        recorder.on_leave_brief = self._in_full
        recorder.use_torch(torch)
        self._inspector = Inspector(recorder)
        if recorder.options.role == "main":
            recorder.on_finish.append(self._last_notes)
            if recorder.options.ops:
                OperatorWindows(recorder, hooks, self.on_step)
            recorder.on_idle, recorder.idle_at = self._idle, perf_counter_ns() + IDLE_SURVEY_NS

    @_guarded((0, -1))
    def begin_pass(self, loader: Any, frame: FrameType) -> tuple[int, int]:
        if get_ident() != self.recorder.thread:
            return 0, -1
        self._changed()
        owner = self._inspect(self._pass_begun, loader, frame) or 0
        return owner, self.mark(fmt.PASS, owner, frame)

    @_guarded()
    def pass_ready(self, begun: tuple[int, int], iterator: Any, frame: FrameType) -> None:
        owner, node = begun
        if node >= 0:
            if len(self._iterators) > MAX_LOADERS:
                del self._iterators[next(iter(self._iterators))]
            self._iterators.pop(id(iterator), None)
            self._iterators[id(iterator)] = owner
            self.mark(fmt.PASS_READY, owner, frame, node)

    @_guarded(-1)
    def begin_fetch(self, iterator: Any, frame: FrameType | None) -> int:
        if get_ident() != self.recorder.thread:
            return -1
        owner, brief = self._iterators.get(id(iterator), 0), self._hooks.brief
        if brief.on and not brief.fetches and self._counted_by > BY_FETCH:
            return -1  # a loader's batch ends no step here
        self._in_full()
        if self._counted_by == BY_FETCH:
            self._count_step(BY_FETCH, frame)
        return self.mark(fmt.FETCH, owner, frame)

    @_guarded()
    def end_fetch(self, iterator: Any, frame: FrameType | None, node: int) -> None:
        owner = self._iterators.get(id(iterator), 0)
        self.mark(fmt.FETCHED, owner, frame, node)
        self._fetches_in_a_row += 1
        # Inference, or a pass that evaluates. A training step that follows would be missed by a loader's marks.
        if self._fetches_in_a_row > 8:
            self._round_done({id(iterator): self.recorder.code(fmt.FETCH, owner, node)}, "fetches")

    @_guarded()
    def end_pass(self, iterator: Any, frame: FrameType | None, node: int, began: int) -> None:
        if get_ident() != self.recorder.thread:
            return
        owner, marked = self._iterators.get(id(iterator), 0), node >= 0 or id(iterator) in self._hooks.brief.fetches
        self._in_full()
        self.steps -= self._counted_by == BY_FETCH
        if not marked:
            node = self.mark(fmt.FETCH, owner, frame, at=began)
        self.mark(fmt.EXHAUSTED, owner, frame, node)

    @_guarded(-1)
    def begin_backward(self, outputs: Any, frame: FrameType) -> int:
        if get_ident() != self.recorder.thread:
            return -1
        self._in_full()
        self._fetches_in_a_row = 0
        if perf_counter_ns() >= self._inspector.check_at:
            self._inspect(self._inspector.before_backward, outputs)
        if self._counted_by <= BY_BACKWARD:
            self._count_step(BY_BACKWARD, frame)
        return self.mark(fmt.BACKWARD, 0, frame)

    @_guarded()
    def end_backward(self, frame: FrameType, node: int) -> None:
        self.mark(fmt.BACKWARD_END, 0, frame, node)
        if self._counted_by == BY_BACKWARD and not self._inspector.optimizers:
            self._round_done({0: self.recorder.code(fmt.BACKWARD_END, 0, node)}, "backward")

    @_guarded()
    def begin_update(self, optimizer: Any, frame: FrameType) -> None:
        if self._updating is not None and _inside_another_update(frame):
            self._nested = True
            return
        self._in_full()
        inspector = self._inspector
        tracked = inspector.optimizers.get(id(optimizer)) or self._inspect(inspector.track, optimizer)
        if tracked is None:
            return
        if not tracked.steps:
            inspector.check_at = 0
        if not inspector.check_at:
            self._inspect(inspector.before_update, tracked, optimizer, frame)
        node = self.mark(fmt.UPDATE, tracked.number, frame)
        if node >= 0:
            self._updating = (id(optimizer), node)

    @_guarded()
    def end_update(self, optimizer: Any, frame: FrameType) -> None:
        updating, tracked = self._updating, self._inspector.optimizers.get(id(optimizer))
        # Where marks are brief, an update's start goes unmarked.
        ours = updating[0] == id(optimizer) if updating else not self._nested
        if tracked is None or not ours or get_ident() != self.recorder.thread:
            return
        node = updating[1] if updating else -1
        whole_step = not self._hooks.brief.on
        self._in_full()
        self._updating, self._fetches_in_a_row = None, 0
        if self.recorder.device is not None and self.recorder.device.capturing:
            self._graphs[self._capturing] = tracked.number
            self._hooks.watch_replays()
            return
        tracked.steps += 1
        node = self.mark(fmt.UPDATE_END, tracked.number, frame, node)
        if whole_step and perf_counter_ns() >= self._inspector.check_at:
            self._inspect(self._check, tracked, optimizer, frame)
        # Several optimizers that take turns make one step, which is counted when the first of them comes round.
        if id(optimizer) in self._turn or not self._turn:
            turn, self._turn = self._turn, {}
            if self._counted_by <= BY_UPDATE:
                self._count_step(BY_UPDATE, frame, optimizer)
            if turn and not self._nested:
                self._round_done(turn, "updates")
        self._turn[id(optimizer)] = self.recorder.code(fmt.UPDATE_END, tracked.number, node)

    @_guarded()
    def step(self, frame: FrameType) -> None:
        if self.recorder.torch is not None:
            self._changed()
        if self.mark(fmt.STEP, 0, frame) >= 0 and self.recorder.torch is not None:
            self._count_step(BY_HAND, frame)

    @_guarded()
    def capture(self, graph: Any, change: int) -> None:
        device = self.recorder.device
        if device is None:
            return
        device.capturing = max(device.capturing + change, 0)
        if change > 0:
            self._changed()
            self._graphs.pop(id(graph), None)
            self._capturing = id(graph)

    @_guarded()
    def graph_replayed(self, frame: FrameType, graph: Any) -> None:
        """Replaying a graph that holds an optimizer's update is a step."""
        if id(graph) in self._graphs and self.mark(fmt.UPDATE_END, self._graphs[id(graph)], frame) >= 0:
            self._count_step(BY_UPDATE, frame)

    @_guarded()
    def parameter_made(self, parameter: Any) -> None:
        self._inspector.parameter_made(parameter)
        self._changed()

    @_guarded()
    def tell(self, event: str, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.recorder.options.role == "main":
            self._changed()
            handler = getattr(self if event == "anomaly_set" else self._inspector, event)
            self._inspect(lambda: handler(frame, *args, **kwargs))

    def anomaly_set(self, frame: FrameType, *_: Any, **__: Any) -> None:
        if self.recorder.torch.is_anomaly_enabled() and not self._anomaly_cost:
            self.recorder.writer.note("anomaly_on", node=self.recorder.stacks.node(frame))
            self._anomaly_cost += (0, 0)
            self._hooks.time_anomaly_stacks(self._anomaly_cost)

    def _changed(self) -> None:
        """Something other than a step has happened, so the next few are marked in full."""
        self._in_full()
        self._full_rounds = 0

    def _in_full(self) -> None:
        brief = self._hooks.brief
        if brief.on:
            if self._counted_by == BY_FETCH or not brief.fetches:
                self.steps += brief.steps // max(len(brief.updates), 1)
            brief.end()
            self._hooks.rest()

    def _round_done(self, codes: dict[int, int], signal: str) -> None:
        """A step has ended with a full mark. If steps are quick, the next ones get brief marks."""
        now, recorder, brief = perf_counter_ns(), self.recorder, self._hooks.brief
        if not self._full_rounds:
            self._changed_at = now
        step_ns = (now - self._round_at) // (brief.steps + 1)
        self._round_at, brief.steps = now, 0
        self._full_rounds += 1
        if self._full_rounds < 3 or step_ns > QUICK_STEP_NS or self.on_step or self._counted_by == BY_HAND:
            return
        # Surveys come at ever longer intervals, and checks need a full step.
        until = min(recorder.wants_hook_at(), now + max(now - self._changed_at, 20_000_000))
        if signal != "fetches":
            until = min(until, self._inspector.check_at)
        if until > now and recorder.go_brief(step_ns):
            if signal == "backward":
                brief.backward = codes[0]
            else:
                getattr(brief, signal).update(codes)
            # The end of a pass with workers is always marked, since they take time to stop.
            self._hooks.rest(signal == "updates", signal != "fetches" and not self.has_workers, signal == "updates")
            brief.on, brief.until, brief.append = True, until, recorder.writer.marks.extend

    def _inspect(self, work: Callable[..., Any], *args: Any) -> Any:
        device = self.recorder.device
        if device is not None and device.capturing:
            return None
        started = perf_counter_ns()
        result = self.recorder.aside(work, *args)
        self._inspector.spend(started)
        return result

    def _count_step(self, signal: int, frame: FrameType | None, optimizer: Any = None) -> None:
        if signal > self._counted_by:
            self._counted_by, self.steps = signal, 0
            self.recorder.idle_at = NEVER
        self.steps += 1
        if self.steps in (3, 12):  # past the usual warm-up
            self.recorder.forgive()
        if self.steps >= self._inspector.survey_at_step:
            self._inspect(self._inspector.step_survey, frame, self.steps, optimizer)
        if self.on_step and not self._better_signal_expected(signal):
            for action in self.on_step[:]:
                action(self.steps - (signal < BY_UPDATE))  # fetches and backward passes are counted as they begin

    def _better_signal_expected(self, signal: int) -> bool:
        """A pass that finds the data's mean, or the first of many accumulated batches, is not yet a step."""
        calls = self.recorder.stacks.calls_in_source
        if signal < BY_HAND and "stepwatch.step(" in calls:
            return True
        if signal == BY_FETCH:
            return bool(calls)
        return signal == BY_BACKWARD and bool(self._inspector.optimizers) and self.steps < 64 and not compiler_used()

    def _pass_begun(self, loader: Any, frame: FrameType) -> int:
        key = id(loader)
        if key not in self._loaders:
            self._loader_count = number = min(self._loader_count + 1, MAX_LOADERS)
            self._loaders[key] = (number, weakref.ref(loader, lambda _: self._loaders.pop(key, None)))
            if number < MAX_LOADERS:
                described = settings.loader(loader, attributes(loader), self.recorder.torch)
                self.has_workers |= bool(described["num_workers"])
                self.recorder.writer.note("loader", id=number, **described)
        self.passes += 1
        self._inspector.pass_begun(frame)
        return self._loaders[key][0]

    def _check(self, tracked: Any, optimizer: Any, frame: FrameType) -> None:
        self._inspector.after_update(tracked, optimizer, frame)
        self._hooks.rest()  # torch's own tracing can put the unhooked backward back
        self._note_costs()

    def _idle(self, frame: FrameType) -> None:
        now = perf_counter_ns()
        self._inspect(self._inspector.step_survey, frame, self.steps)
        self.recorder.idle_at = now + self._idle_gap
        self._idle_gap = int(self._idle_gap * 1.5)

    def _note_costs(self) -> None:
        note = self.recorder.writer.note
        for compilation in settings.compilations(self._compiled_until_us):
            self._compiled_until_us = compilation.pop("start_us")
            note("compilation", **compilation)
        if self._anomaly_cost:
            note("anomaly_cost", ns=self._anomaly_cost[0], nodes=self._anomaly_cost[1])

    def _last_notes(self) -> None:
        recorder = self.recorder
        if not recorder.writer.wanted:
            return
        torch, note = recorder.torch, recorder.writer.note
        self._inspector.finish()
        self._note_costs()
        if self._inspector.saw_subnormals:
            note("subnormal_slowdown", factor=settings.subnormal_slowdown(torch))
        if torch.cuda._initialized:
            used = [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
            note("devices_used", indexes=used)
        if self._inspector.model_device == "cpu":
            note("idle_gpus", **settings.idle_gpus(torch))


def _inside_another_update(frame: FrameType | None) -> bool:
    """True for an optimizer that wraps another. False after an update that an exception cut short."""
    code = frame and frame.f_code
    while frame is not None:
        frame = frame.f_back
        if frame is not None and frame.f_code is code:
            return True
    return False
