"""Notes what is being trained and what the script holds, now and then and whenever something may have changed."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns
from types import FrameType
from typing import Any

from stepwatch._record import compiler, cuda, settings, tensors
from stepwatch._record.budget import Budget
from stepwatch._record.recorder import Recorder
from stepwatch._record.variables import Survey, attributes, submodules

SHARE = 0.001
LEAST_SHARE = 4e-5
RESERVE_NS = 100_000_000
CHECK_GAP_NS = 2_000_000_000
LONGEST_CHECK_GAP_NS = 60_000_000_000
REPEATS = {"pass_begun": 6, "eval_called": 4}  # looked at so often in each trial, and then ever more rarely
SURVEY_GAP_NS = 15_000_000
MANY_STEPS = 256
MAX_GRAPH_NODES = 4000
MAX_PRINTS = 16
MAX_OPTIMIZERS = 5000
EVAL_SENSITIVE = ("_DropoutNd", "_BatchNorm", "MultiheadAttention")


@dataclass
class Tracked:
    """What is known of one optimizer."""

    number: int
    reference: Any
    steps: int = 0
    last_check: dict[str, Any] = field(default_factory=dict)
    loads_seen: int = -1


class Inspector:
    def __init__(self, recorder: Recorder, time_anomaly_stacks: Callable[[dict[str, int]], None]) -> None:
        self.check_at = 0
        self.survey_at_step = 0
        self._saw_subnormals = False
        self.optimizers: dict[int, Tracked] = {}
        self._recorder, self._torch, self._note = recorder, recorder.torch, recorder.writer.note
        self._budget = Budget(perf_counter_ns(), SHARE, LEAST_SHARE, RESERVE_NS)
        self._numbers = itertools.count(1)
        self._serial_numbers = itertools.count(1)
        self._serials: dict[int, tuple[int, int, int]] = {}
        self._leaves: dict[int, tuple[int, int]] = {}
        self._walks = 0
        self._graph_whole = True
        self._checked: set[int] = set()
        self._modules: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        self._loads = 0
        self._surveyed_at = 0
        self._trial_steps = 0
        self._trial_began = perf_counter_ns()
        self._repeats: dict[tuple[str, int], int] = {}
        self._compilations = compiler.Compilations()
        self._time_anomaly_stacks = time_anomaly_stacks
        self._anomaly_cost: dict[str, int] = {}
        self._settings: dict[str, Any] = {}

    def wants(self, event: str, subject: Any) -> bool:
        """Whether an event is worth a look. Some scripts switch modes or load weights in every step."""
        if event == "anomaly_set":
            return not self._anomaly_cost and self._torch.is_anomaly_enabled()
        if event in REPEATS:
            key = (event, id(subject) if event == "eval_called" and len(self._repeats) < 1000 else 0)
            times = self._repeats[key] = self._repeats.get(key, 0) + 1
            if times > REPEATS[event] and times.bit_count() > 1:
                return False
        return event == "optimizer_made" or self._affordable()

    def look(self, work: Callable[..., Any], *args: Any) -> None:
        """Call one of the methods below, at stepwatch's own cost."""
        if not self._recorder.captures:
            started = perf_counter_ns()
            self._recorder.aside(work, *args)
            self._budget.credit_ns -= perf_counter_ns() - started

    def parameter_made(self, parameter: Any) -> None:
        self._serials.pop(id(parameter), None)  # the address may have been an older parameter's
        self.check_at = 0

    def weights_drawn(self, frame: FrameType, *_: Any, **__: Any) -> None:
        self.check_at = 0
        self._loads += 1

    def track(self, optimizer: Any) -> Tracked:
        key = id(optimizer)
        if key not in self.optimizers:
            reference = weakref.ref(optimizer, functools.partial(self.optimizers.pop, key))
            self.optimizers[key] = Tracked(min(next(self._numbers), MAX_OPTIMIZERS), reference)
        return self.optimizers[key]

    def optimizer_made(self, frame: FrameType, optimizer: Any, *_: Any, **__: Any) -> None:
        tracked = self.track(optimizer)
        self.check_at = 0
        if tracked.number < MAX_OPTIMIZERS:
            node = self._recorder.stacks.node(frame)
            self._note("optimizer", id=tracked.number, node=node, type=type(optimizer).__name__)
            self.survey(frame, "optimizer", tracked.number)

    def eval_called(self, frame: FrameType, module: Any) -> None:
        self.check_at = 0
        self._note("eval", module=id(module), node=self._recorder.stacks.node(frame))

    def anomaly_set(self, frame: FrameType, *_: Any, **__: Any) -> None:
        self._note("anomaly_on", node=self._recorder.stacks.node(frame))
        self._anomaly_cost.update(ns=0, nodes=0)
        self._time_anomaly_stacks(self._anomaly_cost)

    def state_loaded(self, frame: FrameType, module: Any, state_dict: Any = None, *_: Any, **options: Any) -> None:
        self.check_at = 0
        self._loads += 1
        if not isinstance(state_dict, dict) or options.get("assign"):
            return
        own = [p for p in self._parameters_of(module) if tensors.is_plain(self._torch, p)]
        loaded = {t.data_ptr() for t in dict.values(state_dict) if tensors.is_plain(self._torch, t)} - {0}
        self._note(
            "load",
            node=self._recorder.stacks.node(frame),
            parameters=[self._serial(p) for p in own[:MAX_PRINTS]],
            aliased=bool(own) and all(p.data_ptr() in loaded for p in own),
        )

    def before_backward(self, outputs: Any) -> None:
        if not self._affordable():
            self.check_at = self._budget.when(perf_counter_ns(), 0)
        elif self._walks < 4:
            self._walks += 1
            nodes, leaves = tensors.walk_graph(outputs, MAX_GRAPH_NODES)
            self._graph_whole &= nodes < MAX_GRAPH_NODES
            plain = [leaf for leaf in leaves if tensors.is_plain(self._torch, leaf)]
            self._leaves.update({id(leaf): (self._serial(leaf), leaf.numel()) for leaf in plain})
            if plain and self._recorder.device is not None:
                self._recorder.device.follow(plain[0].device)
            if plain and not self.optimizers:
                self._note_settings(device=plain[0].device.type, dtype=str(plain[0].dtype))
        else:
            self._graph_whole = False
            if not self.optimizers:
                self._end_round()

    def before_update(self, tracked: Tracked, optimizer: Any, frame: FrameType) -> None:
        """The weights that a trial starts from. They are gone once the update has run."""
        if tracked.loads_seen != self._loads and self._affordable():
            tracked.loads_seen = self._loads
            self._note(
                "weights",
                optimizer=tracked.number,
                start=True,
                prints=self._prints(optimizer),
                rate=_rate(optimizer),
                has_state=any(attributes(optimizer).get("state", {}).values()),
            )
            self._trial_steps = self.survey_at_step = 0
            self._trial_began, self._repeats = perf_counter_ns(), {}
            self.survey(frame, "start", tracked.number)

    def after_update(self, tracked: Tracked, optimizer: Any, frame: FrameType) -> None:
        self._note_costs()
        if tracked.number in self._checked:
            self._end_round()
            return
        self._checked.add(tracked.number)
        if self._leaves or not tracked.last_check:
            self._check(tracked, optimizer, frame)
        if all(other.number in self._checked or not other.steps for other in self.optimizers.values()):
            self._end_round()

    def step_survey(self, frame: FrameType | None, steps: int, optimizer: Any = None) -> None:
        """Called at ever longer intervals, so that the cost fades while growth still shows."""
        quick = self._trial_steps >= MANY_STEPS and perf_counter_ns() - self._surveyed_at < CHECK_GAP_NS
        self._trial_steps = max((4 if quick else 2) * self._trial_steps, 2)
        self.survey_at_step = steps + self._trial_steps
        if perf_counter_ns() - self._surveyed_at > SURVEY_GAP_NS and self.survey(frame, "step"):
            if optimizer is not None:
                self._note("weights", optimizer=self.track(optimizer).number, prints=self._prints(optimizer))
            else:
                self._note_model_device()

    def survey(self, frame: FrameType | None, why: str, optimizer: int | None = None) -> bool:
        if not self._affordable():
            return False
        survey = self._new_survey()
        survey.add_frames(frame)
        survey.run()
        self._modules.update({path: weakref.ref(module) for path, module in survey.modules.values()})
        self._objects.update({p: weakref.ref(o) for p, o in survey.objects.items() if type(o).__weakrefoffset__})
        node = self._recorder.stacks.node(frame)
        self._note("survey", why=why, optimizer=optimizer, node=node, entries=survey.entries)
        self._surveyed_at = perf_counter_ns()
        return True

    def finish(self) -> None:
        if not self._recorder.writer.wanted:
            return
        torch = self._torch
        self._last_survey()
        if "device" not in self._settings:
            self._note_model_device()
        self._note_settings()
        self._note_costs()
        if self._saw_subnormals:
            self._note("subnormal_slowdown", factor=settings.subnormal_slowdown(torch))
        if self._recorder.device and self._recorder.device.backend == "cuda":
            self._note("devices_used", indexes=sorted(cuda.devices_in_use(torch, "cuda")))

    def _affordable(self) -> bool:
        return self._budget.available(perf_counter_ns()) > 0

    def _note_costs(self) -> None:
        for compilation in self._compilations.new():
            self._note("compilation", **compilation)
        if self._anomaly_cost:
            self._note("anomaly_cost", **self._anomaly_cost)

    def _last_survey(self) -> None:
        survey, script = self._new_survey(), sys.modules.get("__main__")
        file = getattr(getattr(script, "__loader__", None), "path", None)  # __file__ is gone once it has ended
        if file and self._recorder.stacks.roles[file] is True:
            survey.add(file, "<module>", vars(script))
        for path, reference in self._objects.items():
            file, function, name = path.rsplit(":", 2)
            if function != "<module>" and (thing := reference()) is not None:
                survey.add(file, function, {name: thing})
        survey.run()
        self._modules.update({path: weakref.ref(module) for path, module in survey.modules.values()})
        self._note("survey", why="end", optimizer=None, node=0, entries=survey.entries)

    def _new_survey(self) -> Survey:
        return Survey(self._torch, self._recorder.stacks.roles, lambda optimizer: self.track(optimizer).number)

    def _end_round(self) -> None:
        now = perf_counter_ns()
        gap = min(max(CHECK_GAP_NS, now - self._trial_began), LONGEST_CHECK_GAP_NS)
        self.check_at = max(now + gap, self._budget.when(now, RESERVE_NS / 2))
        self._leaves, self._checked, self._walks, self._graph_whole = {}, set(), 0, True

    def _check(self, tracked: Tracked, optimizer: Any, frame: FrameType) -> None:
        groups = attributes(optimizer).get("param_groups", [])
        own = [p for p in self._parameters(optimizer) if p.requires_grad]
        trained = [p for p in own if id(p) in self._leaves]
        with tensors.undisturbed(self._torch):
            largest = sorted(own, key=lambda p: -p.numel())[:8]
            subnormal = tensors.subnormal_share(self._torch, largest)
            self._saw_subnormals |= bool(subnormal)
            check = {
                "optimizer": tracked.number,
                "own": sorted(self._serial(p) for p in own)[:MAX_PRINTS],
                "parameters": sum(p.numel() for p in own),
                "trained": len(trained) if self._graph_whole and self._leaves else None,
                "without_gradient": all(p.grad is None for p in own),
                "leaves": sorted(serial for serial, _ in self._leaves.values())[-MAX_PRINTS:],
                "leaf_parameters": sum(size for _, size in self._leaves.values()),
                "in_eval": self._in_eval_mode({id(p) for p in trained}),
                "subnormal": subnormal and round(subnormal, 1),
            }
        if check != tracked.last_check:
            if tracked.last_check and check["leaves"] != tracked.last_check["leaves"]:
                self.survey(frame, "start", tracked.number)
            tracked.last_check = check
            node = self._recorder.stacks.node(frame)
            self._note("check", node=node, rate=_rate(optimizer), **check)
        if own:
            fused = bool(groups[0].get("fused"))
            self._note_settings(
                device=own[0].device.type,
                dtype=str(own[0].dtype),
                fused=fused,
                convolutions=any(p.dim() > 2 for p in own),
            )

    def _in_eval_mode(self, trained: set[int]) -> dict[str, Any] | None:
        """The model being trained, if all its layers that care about the mode are switched off."""
        found = [(path, module) for path, reference in self._modules.items() if (module := reference()) is not None]
        for path, module in found:
            if attributes(module).get("training", True):
                continue
            inside_another = any(
                other is not module
                and any(module is c for part in submodules(other) for c in part["_modules"].values())
                for _, other in found
            )
            if inside_another or not any(id(p) in trained for p in self._parameters_of(module)):
                continue
            layers = [part for part in submodules(module) if _cares_about_mode(part)]
            if layers and not any(part.get("training", True) for part in layers):
                return {"path": path, "module": id(module), "layers": sorted({p["__class__"].__name__ for p in layers})}
        return None

    def _note_model_device(self) -> None:
        modules = [module for reference in self._modules.values() if (module := reference()) is not None]
        weights = [p for module in modules for p in self._parameters_of(module) if tensors.is_plain(self._torch, p)]
        if weights:
            largest = max(weights, key=lambda p: p.numel())
            convolutions = any(p.dim() > 2 for p in weights)
            self._note_settings(device=largest.device.type, dtype=str(largest.dtype), convolutions=convolutions)
            with tensors.undisturbed(self._torch):
                share = tensors.subnormal_share(self._torch, sorted(weights, key=lambda p: -p.numel())[:8])
            if share:
                self._saw_subnormals = True
                self._note("subnormal", share=share)

    def _note_settings(self, **more: Any) -> None:
        current = {**self._settings, **settings.current(self._torch), **more}
        if current != self._settings:
            self._settings = current
            self._note("settings", **current)

    def _parameters(self, optimizer: Any) -> list[Any]:
        groups = attributes(optimizer).get("param_groups", [])
        return [p for group in groups for p in group["params"] if tensors.is_plain(self._torch, p)]

    def _parameters_of(self, module: Any) -> list[Any]:
        tables = (part.get("_parameters") for part in submodules(module))
        return [p for table in tables if isinstance(table, dict) for p in table.values() if p is not None]

    def _prints(self, optimizer: Any) -> dict[int, list[float] | None]:
        weights = [p for p in self._parameters(optimizer) if p.requires_grad and p.dim() > 1]
        with tensors.undisturbed(self._torch):
            return {self._serial(p): tensors.fingerprint(p) for p in weights[:: len(weights) // MAX_PRINTS + 1]}

    def _serial(self, tensor: Any) -> int:
        """A lasting number for a parameter. A weak reference would do, but torch refuses to swap such tensors."""
        serial, address, version = self._serials.get(id(tensor), (0, 0, 0))
        if address != tensor._cdata or tensor._version < version:
            serial = next(self._serial_numbers)
        if len(self._serials) > 100_000:
            self._serials.clear()
        self._serials[id(tensor)] = (serial, tensor._cdata, tensor._version)
        return serial


def _rate(optimizer: Any) -> float | None:
    rate = next((group.get("lr") for group in attributes(optimizer).get("param_groups", [])), None)
    return rate if type(rate) is float and rate < 1e30 else None


def _cares_about_mode(layer: dict[str, Any]) -> bool:
    if not any(
        kind.__name__ in EVAL_SENSITIVE and kind.__module__.startswith("torch.") for kind in layer["__class__"].__mro__
    ):
        return False
    return layer.get("p", layer.get("dropout", 1)) != 0
