"""The places in torch where the session is called. Nothing here touches an object of the user's."""

from __future__ import annotations

import sys
from _thread import get_ident
from time import perf_counter_ns
from typing import Any

from stepwatch import _format as fmt
from stepwatch._record import compiler
from stepwatch._record.brief import BRIEF
from stepwatch._record.listener import Session
from stepwatch._record.patches import UNSEEN, Patches, hide_frame

_frame = sys._getframe


def _no_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
    return None


class Hooks:
    """Each hook does nothing while torch.compile traces it, so that it adds no graph break and no guard."""

    def __init__(self, torch: Any) -> None:
        self.session = Session()  # replaced when recording starts, and in a forked child
        self.patches = Patches(torch)
        self._torch = torch
        self._handles: list[Any] = []
        self._compiling = torch.compiler.is_dynamo_compiling
        self._loaders = torch.utils.data.dataloader
        compiler.skip_the_recorder(torch)
        self._hook_loaders()
        self._hook_backward()
        self._hook_optimizers()
        self._hook_graph_capture()
        self._hook_state_changes()

    def remove(self) -> None:
        self.patches.remove()
        for handle in self._handles:
            handle.remove()

    def keep_only(self, signal: int | None, fetches: bool = True) -> None:
        """Leave in the hooks that brief marks of this kind need. With None, put all back."""
        ends_with_backward = signal not in (fmt.UPDATE_END, fmt.STEP)
        self.patches.switch(self._torch.autograd, "_engine_run_backward", ends_with_backward)
        self.patches.switch(self._loaders._BaseDataLoaderIter, "__next__", fetches)
        # A compiled optimizer step is guarded on its hooks, so none is taken out once anything is compiled.
        if signal is None or not compiler.used():
            for (table, key, hook), on in zip(self._updates, (ends_with_backward, signal != fmt.STEP), strict=True):
                if key in table:  # torch may be going through the table, so its keys must stay
                    table[key] = hook if on else _no_hook

    def _hook_loaders(self) -> None:
        compiling, brief = self._compiling, BRIEF

        def make_iter(original: Any) -> Any:
            def wrapper(loader: Any) -> Any:
                if compiling():
                    return original(loader)
                begun = self.session.begin_pass(loader, _frame().f_back)
                iterator = None
                try:
                    iterator = original(loader)
                    return iterator
                except BaseException as error:
                    hide_frame(error)
                    raise
                finally:
                    self.session.pass_ready(begun, iterator, _frame().f_back)

            return wrapper

        def make_next(original: Any) -> Any:
            def wrapper(iterator: Any) -> Any:
                if compiling():
                    return original(iterator)
                now, node = perf_counter_ns(), -1
                if now < brief.until and (code := brief.codes.get(id(iterator))):
                    brief.append((now, code, 0))
                elif now >= brief.until or brief.signal == fmt.FETCH:
                    node = self.session.begin_fetch(iterator, _frame().f_back)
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

        def fetcher_made(frame: Any, args: Any, kwargs: Any, fetcher: Any) -> None:
            self.session.fetcher_made(fetcher)

        self.patches.put(self._loaders.DataLoader, "__iter__", make_iter)
        self.patches.put(self._loaders._BaseDataLoaderIter, "__next__", make_next)
        self.patches.around(self._loaders._DatasetKind, "create_fetcher", after=fetcher_made)

    def _hook_backward(self) -> None:
        # The compiler calls the engine too, when it derives a backward graph.
        in_compiler, brief = self._torch._guards.CompileContext.try_get, BRIEF

        def make(original: Any) -> Any:
            def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
                node = -1
                if (perf_counter_ns() >= brief.until or brief.signal == fmt.FETCH) and not in_compiler():
                    node = self.session.begin_backward(outputs, _frame(1))
                try:
                    return original(outputs, *args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
                finally:
                    if node >= 0:
                        self.session.end_backward(_frame(1), node)
                    elif (code := brief.codes.get(fmt.BACKWARD_END)) and get_ident() == brief.thread:
                        brief.append((perf_counter_ns(), code, 0))

            return wrapper

        self.patches.put(self._torch.autograd, "_engine_run_backward", make)

    def _hook_optimizers(self) -> None:
        optimizers = sys.modules["torch.optim.optimizer"]
        # After a real step, every look-up in a module's globals misses the processor's caches.
        compiling, brief, codes, clock, key = self._compiling, BRIEF, BRIEF.codes, perf_counter_ns, id

        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not compiling() and key(optimizer) not in codes:
                self.session.begin_update(optimizer, _frame(1))

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if compiling():
                return
            now = clock()
            if now < brief.until and (code := codes.get(key(optimizer))):
                brief.append((now, code, 0))
            else:
                self.session.end_update(optimizer, _frame(1))

        handles = (
            optimizers.register_optimizer_step_pre_hook(before),
            optimizers.register_optimizer_step_post_hook(after),
        )
        self._handles += handles
        self._updates = (
            (optimizers._global_optimizer_pre_hooks, handles[0].id, before),
            (optimizers._global_optimizer_post_hooks, handles[1].id, after),
        )
        self._tell_after(optimizers.Optimizer, "__init__", "optimizer_made")

    def _hook_graph_capture(self) -> None:
        def begin(args: Any) -> None:
            self.session.capture(args[0], True)

        def end(args: Any) -> None:
            self.session.capture(args[0], False)

        graph = self._torch.cuda.CUDAGraph
        self.patches.around(graph, "capture_begin", before=begin, failed=end)
        for name in ("capture_end_pre", "capture_end"):
            self.patches.around(graph, name, after=lambda frame, args, *_: end(args), failed=end)

    def _hook_state_changes(self) -> None:
        torch, compiling = self._torch, self._compiling

        def registered(module: Any, name: str, parameter: Any) -> None:
            if not compiling():
                self.session.parameter_made(parameter)

        self._handles.append(torch.nn.modules.module.register_module_parameter_registration_hook(registered))
        # Every usual way to draw a layer's weights afresh goes through this.
        self._tell_after(torch.nn.init, "_calculate_fan_in_and_fan_out", "weights_drawn")
        self._tell_after(torch.nn.Module, "eval", "eval_called")
        self._tell_after(torch.nn.Module, "load_state_dict", "state_loaded")
        self._tell_after(torch.autograd.set_detect_anomaly, "__init__", "anomaly_set")
        self._tell_after(torch.autograd.detect_anomaly, "__enter__", "anomaly_set")

    def _tell_after(self, owner: Any, name: str, event: str) -> None:
        self.patches.around(
            owner, name, after=lambda frame, args, kwargs, _: self.session.tell(event, frame, args, kwargs)
        )

    def watch_replays(self) -> None:
        self.patches.around(
            self._torch.cuda.CUDAGraph, "replay", after=lambda frame, args, *_: self.session.replayed(args[0], frame)
        )

    def time_anomaly_stacks(self, cost: dict[str, int]) -> None:
        """Anomaly mode formats a stack for every autograd node. Adds the time and the count to `cost`."""

        def make(original: Any) -> Any:
            def wrapper() -> Any:
                started = perf_counter_ns()
                lines = original()
                cost["ns"] += perf_counter_ns() - started
                cost["nodes"] += 1
                return [line for line in lines if UNSEEN not in line]

            return wrapper

        self.patches.put(self._torch.fx.traceback, "format_stack", make)
