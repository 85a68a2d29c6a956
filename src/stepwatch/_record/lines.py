"""Reports each line of the user's code as it starts: by sys.monitoring where there is one, else by sys.settrace."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, Protocol

from stepwatch import _format as fmt
from stepwatch._record.stacks import PACKAGE, Stacks
from stepwatch._record.variables import frame_variables

# sys.settrace sees every library call too. A line that makes more than this runs on unwatched until it returns.
DEEP_CALLS = 600
# Measured cost of the interpreter's own work for one event, which no clock read of ours can enclose.
CALL_EVENT_NS = 1500
LINE_EVENT_NS = 1000

_gettrace = sys.gettrace


class Sink(Protocol):
    stacks: Stacks
    thread: int

    def line(self, now: int, node: int, kind: int, unseen_ns: int) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Lines:
    """What both mechanisms share: turning a frame into a mark."""

    def __init__(self, sink: Sink) -> None:
        self.on = False
        self.interrupted = False  # off only until a deep library call returns
        self.sequence: Callable[[], int] = int  # torch's count of autograd nodes, once torch is there
        self._sink = sink
        self._stacks = sink.stacks
        self._node = 0
        self._frame = 0  # an id: holding the frame would keep its tensors alive
        self._parent = 0
        self._sequence = 0
        self._calls = 0

    def start(self, frame: FrameType | None) -> None:
        self.on = True
        self._frame = 0
        self._node, self._sequence = self._stacks.node(frame), self.sequence()

    def stop(self) -> None:
        self.on = False

    def close(self) -> None:
        self.stop()

    def rival(self) -> bool:
        """Whether a debugger or a coverage tool wants the lines."""
        return _gettrace() is not None

    def lost(self) -> bool:
        return False

    def tidy(self, frame: FrameType | None) -> None:
        """Called from a hook, after marking has stopped."""

    def suspend(self) -> Any:
        """Hide stepwatch's own calls until `resume` is given the result."""
        return None

    def resume(self, suspended: Any) -> None:
        return None

    def moved(self, node: int) -> None:
        """The line that was running has ended, or has reached a hook."""
        sequence = self.sequence()
        if sequence != self._sequence:
            self._stacks.flag(self._node, fmt.BUILDS_GRAPH)
        self._node, self._sequence = node, sequence

    def _mark(self, frame: FrameType, kind: int) -> None:
        now = perf_counter_ns()
        try:
            stacks = self._stacks
            if id(frame) != self._frame:
                self._frame, self._parent = id(frame), stacks.node(frame.f_back)
            if kind == fmt.LINE:
                node = stacks.child(self._parent, frame.f_code.co_filename, frame.f_lineno or 0)
            else:
                node, self._frame = self._parent, 0
            self.moved(node)
            calls, self._calls = self._calls, 0
            self._sink.line(now, node, kind, LINE_EVENT_NS + calls * CALL_EVENT_NS)
        except Exception as error:
            self._sink.fail(error)


def _keeping_variables(hook: Any) -> Any:
    """Python 3.10 copies a frame's variables before a trace function runs, and writes the copies back after it.

    That would undo what another thread or a signal handler has assigned to a `nonlocal` meanwhile.
    """

    def copy_again(*args: Any) -> Any:
        try:
            return hook(*args)
        finally:
            args[-3].f_locals  # noqa: B018

    return hook if sys.version_info >= (3, 11) else copy_again


class _OnReturn:
    """Kept as a frame's trace function, so that it dies with the frame: a return event that costs nothing."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    @_keeping_variables
    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        return None

    def __del__(self) -> None:
        self._action()


class SetTrace(Lines):
    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._roles = sink.stacks.roles
        self._call_hook = _keeping_variables(self._on_call)
        self._line_hook = _keeping_variables(self._on_line)
        # Scripts ask this to learn whether they are being debugged, and then change their own settings.
        sys.gettrace = lambda: None if _gettrace() is self._call_hook else _gettrace()

    def start(self, frame: FrameType | None) -> None:
        super().start(frame)
        self.interrupted = False
        while frame is not None:
            if self._roles[frame.f_code.co_filename] is True:
                frame.f_trace = self._line_hook
            frame = frame.f_back
        sys.settrace(self._call_hook)

    def stop(self) -> None:
        self.on = self.interrupted = False
        if _gettrace() is self._call_hook:
            sys.settrace(None)

    def close(self) -> None:
        self.stop()
        sys.gettrace = _gettrace

    def rival(self) -> bool:
        return _gettrace() not in (None, self._call_hook)

    def lost(self) -> bool:
        return self.on and _gettrace() is not self._call_hook

    def suspend(self) -> Any:
        if _gettrace() is not self._call_hook:
            return False
        sys.settrace(None)
        return True

    def resume(self, suspended: Any) -> None:
        if suspended and self.on:
            sys.settrace(self._call_hook)

    def tidy(self, frame: FrameType | None) -> None:
        if sys.version_info < (3, 11):  # tracing has left each frame a copy of its locals, with their tensors
            for running in _outwards(frame):
                frame_variables(running)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            role = self._roles[frame.f_code.co_filename]
            if role is True:
                self._frame = 0
                return self._line_hook
            self._calls += 1
            if role and role.get(frame.f_code.co_name) == fmt.FORWARD_TAG:
                self._stacks.flag(self._node, fmt.CALLS_MODULE)
            elif self._calls > DEEP_CALLS and not frame.f_code.co_filename.startswith(PACKAGE):
                self._go_deep(frame)
        except Exception as error:
            self._sink.fail(error)
        return None

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.on:
            if event == "line":
                self._mark(frame, fmt.LINE)
            elif event == "return":
                self._mark(frame, fmt.RESUME)
        return None

    def _go_deep(self, frame: FrameType) -> None:
        calls, self._calls = self._calls, 0
        outermost = frame
        while outermost.f_back is not None and self._roles[outermost.f_back.f_code.co_filename] is not True:
            outermost = outermost.f_back
        if outermost.f_back is None:
            # None of the user's code has started: wait out the import that is under way, if there is one.
            imports = [f for f in _outwards(frame) if f.f_code.co_name == "_find_and_load"]
            if not imports:
                self._sink.line(perf_counter_ns(), 0, fmt.RESUME, calls * CALL_EVENT_NS)
                return
            outermost = imports[-1]
        if outermost is frame:  # many short calls, straight from the user's line
            self._sink.line(perf_counter_ns(), self._node, fmt.RESUME, calls * CALL_EVENT_NS)
            return
        outermost.f_trace = _OnReturn(self._come_back)
        outermost.f_trace_lines = False
        node = self._stacks.node(frame) if outermost.f_code.co_name == "_find_and_load" else self._node
        self.stop()
        self.interrupted = True
        self._sink.line(perf_counter_ns(), node, fmt.PAUSE, calls * CALL_EVENT_NS)

    def _come_back(self) -> None:
        try:
            if self.interrupted and get_ident() == self._sink.thread and not self.rival():
                self.moved(self._node)
                self.start(sys._getframe(1).f_back)  # None when Python itself made the call
                self._sink.line(perf_counter_ns(), self._node, fmt.RESUME, 0)
        except Exception as error:
            self._sink.fail(error)


def _outwards(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


class Monitoring(Lines):
    """Library code turns its own events off at its first call, so only the user's lines cost anything."""

    def __init__(self, sink: Sink, api: Any, tool: int) -> None:
        super().__init__(sink)
        self._api, self._tool = api, tool
        self._codes: dict[int, CodeType] = {}
        events = api.events
        self._line_events = events.LINE | events.PY_RETURN | events.PY_YIELD
        api.use_tool_id(tool, "stepwatch")
        callbacks = {
            events.PY_START: self._on_start,
            events.LINE: self._on_line,
            events.PY_RETURN: self._on_return,
            events.PY_YIELD: self._on_return,
        }
        for event, callback in callbacks.items():
            api.register_callback(tool, event, callback)
        api.restart_events()  # an earlier recording in this process has turned some off
        api.set_events(tool, events.PY_START)

    def start(self, frame: FrameType | None) -> None:
        super().start(frame)
        for running in _outwards(frame):
            if self._stacks.roles[running.f_code.co_filename] is True:
                self._codes.setdefault(id(running.f_code), running.f_code)
        for code in list(self._codes.values()):
            self._api.set_local_events(self._tool, code, self._line_events)

    def stop(self) -> None:
        if self.on:
            self.on = False
            for code in list(self._codes.values()):
                self._api.set_local_events(self._tool, code, 0)

    def close(self) -> None:
        self.stop()
        if self._api.get_tool(self._tool) is not None:
            self._api.set_events(self._tool, 0)
            self._api.free_tool_id(self._tool)

    def rival(self) -> bool:
        api = self._api
        return super().rival() or any(api.get_tool(tool) for tool in (api.DEBUGGER_ID, api.COVERAGE_ID))

    def _on_start(self, code: CodeType, offset: int) -> Any:
        try:
            role = self._stacks.roles[code.co_filename]
            forward = role is not True and role and role.get(code.co_name) == fmt.FORWARD_TAG
            if forward:
                # Left on, since an event that was turned off cannot be turned on again for one function alone.
                if self.on and get_ident() == self._sink.thread:
                    self._stacks.flag(self._node, fmt.CALLS_MODULE)
                return None
            if role is True and id(code) not in self._codes and len(self._codes) < 10_000:
                self._codes[id(code)] = code
                if self.on:
                    self._api.set_local_events(self._tool, code, self._line_events)
        except Exception as error:
            self._sink.fail(error)
        return self._api.DISABLE

    def _on_line(self, code: CodeType, line: int) -> None:
        if self.on and get_ident() == self._sink.thread:
            self._frame = 0  # an exception can end a frame unseen, and a new one can take its address
            self._mark(sys._getframe(1), fmt.LINE)

    def _on_return(self, code: CodeType, offset: int, value: object) -> None:
        if self.on and get_ident() == self._sink.thread:
            self._mark(sys._getframe(1), fmt.RESUME)


def line_source(sink: Sink) -> Lines:
    api = getattr(sys, "monitoring", None)
    # 3 and 4 are the tool numbers that Python has not set aside for debuggers, coverage and profilers.
    free = [tool for tool in (4, 3) if api is not None and api.get_tool(tool) is None]
    return Monitoring(sink, api, free[0]) if free else SetTrace(sink)
