"""The places in torch where the recorder is called. Nothing here touches an object of the user's."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from time import perf_counter_ns
from types import CodeType, FunctionType
from typing import Any

from stepwatch._record.brief import Brief
from stepwatch._record.listener import Session

_frame = sys._getframe


def hide_frame(error: BaseException) -> None:
    """Take a wrapper's frame out of a traceback, just before a bare `raise`."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
    if sys.version_info < (3, 11):  # where `raise` takes the traceback from the thread, not from the exception
        parts = [ctypes.py_object(part) for part in (type(error), error, error.__traceback__)]
        for part in parts:
            ctypes.pythonapi.Py_IncRef(part)
        ctypes.pythonapi.PyErr_SetExcInfo(*parts)


def compiler_used() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def _no_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
    return None


class Hooks:
    """Each hook does nothing while torch.compile traces it, so that it adds no graph break and no guard."""

    def __init__(self, torch: Any, session: Session) -> None:
        self.session = session  # replaced in a forked child
        self.brief = Brief()
        self._torch = torch
        self._undo: list[Callable[[], None]] = []
        self._patches: dict[str, tuple[Any, Any, Any]] = {}
        self._compiling = torch.compiler.is_dynamo_compiling
        self._hook_loaders()
        self._hook_backward()
        self._hook_optimizers()
        self._hook_graph_capture()
        self._hook_state_changes()
        _hide_from_compiler(torch)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def rest(self, backward: bool = False, fetches: bool = False, update_starts: bool = False) -> None:
        """Take the named hooks out while marks are brief, and put the others back."""
        for name, resting in (("_engine_run_backward", backward), ("__next__", fetches)):
            owner, original, wrapper = self._patches[name]
            if vars(owner).get(name) in (original, wrapper):
                setattr(owner, name, original if resting else wrapper)
        # A compiled optimizer step is guarded on its hooks, so they stay as they are once anything is compiled.
        table, key, before = self._update_start
        if key in table and not compiler_used():
            table[key] = _no_hook if update_starts else before

    def patch(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        original = vars(owner).get(name)
        if original is None:
            return
        function = original.__func__ if isinstance(original, staticmethod) else original
        wrapper: Any = functools.wraps(function)(make(function))
        installed = staticmethod(wrapper) if isinstance(original, staticmethod) else wrapper
        setattr(owner, name, installed)
        self._patches[name] = (owner, original, installed)
        # Someone may have wrapped ours since. It then stays, and does nothing.
        self._undo.append(lambda: setattr(owner, name, original) if vars(owner).get(name) is installed else None)

    def before(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        def make(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                action()
                return original(*args, **kwargs)

            return wrapper

        self.patch(owner, name, make)

    def _after(self, owner: Any, name: str, event: str) -> None:
        """Tell the session once a rarely used function has returned."""
        compiling = self._compiling

        def make(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                try:
                    result = original(*args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
                if not compiling():
                    self.session.tell(event, _frame(1), args, kwargs)
                return result

            return wrapper

        self.patch(owner, name, make)

    def _hook_loaders(self) -> None:
        loaders = self._torch.utils.data.dataloader
        compiling, brief = self._compiling, self.brief

        def make_iter(original: Any) -> Any:
            def wrapper(loader: Any) -> Any:
                if compiling():
                    return original(loader)
                begun = self.session.begin_pass(loader, _frame(1))
                iterator = None
                try:
                    iterator = original(loader)
                    return iterator
                except BaseException as error:
                    hide_frame(error)
                    raise
                finally:
                    self.session.pass_ready(begun, iterator, _frame(1))

            return wrapper

        def make_next(original: Any) -> Any:
            def wrapper(iterator: Any) -> Any:
                if compiling():
                    return original(iterator)
                now, node = perf_counter_ns(), -1
                if now >= brief.until or (brief.fetches and id(iterator) not in brief.fetches):
                    node = self.session.begin_fetch(iterator, _frame().f_back)
                elif brief.fetches:
                    brief.append((now, brief.fetches[id(iterator)], 0))
                    brief.steps += 1
                try:
                    batch = original(iterator)
                except BaseException as error:
                    self.session.end_pass(iterator, _frame().f_back, node, now)
                    hide_frame(error)
                    raise
                if node >= 0:
                    self.session.end_fetch(iterator, _frame().f_back, node)
                return batch

            return wrapper

        def make_fetcher(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return self.session.fetcher_made(original(*args, **kwargs))

            return wrapper

        self.patch(loaders.DataLoader, "__iter__", make_iter)
        self.patch(loaders._BaseDataLoaderIter, "__next__", make_next)
        self.patch(loaders._DatasetKind, "create_fetcher", make_fetcher)

    def _hook_backward(self) -> None:
        # The compiler calls the engine too, when it derives a backward graph.
        in_compiler = self._torch._guards.CompileContext.try_get
        autograd, brief = self._torch.autograd, self.brief

        def make(original: Any) -> Any:
            def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
                now, node = perf_counter_ns(), -1
                if now >= brief.until and not in_compiler():
                    node = self.session.begin_backward(outputs, _frame(1))
                try:
                    return original(outputs, *args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
                finally:
                    if node >= 0:
                        self.session.end_backward(_frame(1), node)
                    elif brief.backward:
                        brief.append((perf_counter_ns(), brief.backward, 0))
                        brief.steps += 1

            return wrapper

        self.patch(autograd, "_engine_run_backward", make)

    def _hook_optimizers(self) -> None:
        optimizers = sys.modules["torch.optim.optimizer"]
        compiling, brief = self._compiling, self.brief
        updates = brief.updates

        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not compiling() and id(optimizer) not in updates:
                self.session.begin_update(optimizer, _frame(1))

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if compiling():
                return
            now = perf_counter_ns()
            if now < brief.until and (code := updates.get(id(optimizer))):
                brief.append((now, code, 0))
                brief.steps += 1
            else:
                self.session.end_update(optimizer, _frame(1))

        handle = optimizers.register_optimizer_step_pre_hook(before)
        self._update_start = (optimizers._global_optimizer_pre_hooks, handle.id, before)
        self._undo.append(handle.remove)
        self._undo.append(optimizers.register_optimizer_step_post_hook(after).remove)
        self._after(optimizers.Optimizer, "__init__", "optimizer_made")

    def _hook_graph_capture(self) -> None:
        def make_begin(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                self.session.capture(args[0], +1)
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    self.session.capture(args[0], -1)
                    hide_frame(error)
                    raise

            return wrapper

        def make_end(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
                finally:
                    self.session.capture(args[0], -1)

            return wrapper

        graph = self._torch.cuda.CUDAGraph
        self.patch(graph, "capture_begin", make_begin)
        self.patch(graph, "capture_end_pre", make_end)
        self.patch(graph, "capture_end", make_end)

    def _hook_state_changes(self) -> None:
        torch, compiling = self._torch, self._compiling

        def registered(module: Any, name: str, parameter: Any) -> None:
            if not compiling():
                self.session.parameter_made(parameter)

        self._undo.append(torch.nn.modules.module.register_module_parameter_registration_hook(registered).remove)
        # Every usual way to draw a layer's weights afresh goes through this.
        self._after(torch.nn.init, "_calculate_fan_in_and_fan_out", "weights_drawn")
        self._after(torch.nn.Module, "eval", "eval_called")
        self._after(torch.nn.Module, "load_state_dict", "state_loaded")
        self._after(torch.autograd.set_detect_anomaly, "__init__", "anomaly_set")
        self._after(torch.autograd.detect_anomaly, "__enter__", "anomaly_set")

    def watch_replays(self) -> None:
        def make(original: Any) -> Any:
            def wrapper(graph: Any) -> Any:
                result = original(graph)
                self.session.graph_replayed(_frame(1), graph)
                return result

            return wrapper

        if "replay" not in self._patches:
            self.patch(self._torch.cuda.CUDAGraph, "replay", make)

    def time_anomaly_stacks(self, spent: list[int]) -> None:
        """Anomaly mode formats a stack for every autograd node. Adds the time and the count to `spent`."""

        def make(original: Any) -> Any:
            def wrapper() -> Any:
                started = perf_counter_ns()
                lines = original()
                spent[0] += perf_counter_ns() - started
                spent[1] += 1
                return [line for line in lines if __file__ not in line]

            return wrapper

        self.patch(self._torch.fx.traceback, "format_stack", make)


def _hide_from_compiler(torch: Any) -> None:
    """Inside a compiled function, torch.compile would take any Python frame of ours for one more to compile."""
    frames = torch._C._dynamo.eval_frame
    for name, module in list(sys.modules.items()):
        if not name.startswith("stepwatch._record."):
            continue
        for code in _code_objects(vars(module).values(), name):
            if hasattr(frames, "_FrameExecStrategy"):
                # What a wrapper calls is the user's, and must be compiled as it would have been.
                inner = frames._FrameAction.DEFAULT if name == __name__ else frames._FrameAction.SKIP
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, inner))
            else:
                frames.skip_code(code)


def _code_objects(things: Any, module: str) -> list[CodeType]:
    found = []
    for thing in things:
        if isinstance(thing, type) and thing.__module__ == module:
            found += _code_objects(vars(thing).values(), module)
        elif isinstance(thing, FunctionType) and thing.__module__ == module:
            found += _code_objects([thing.__code__, getattr(thing, "__wrapped__", None)], module)
        elif isinstance(thing, CodeType):
            found += [thing, *_code_objects(thing.co_consts, module)]
    return found
