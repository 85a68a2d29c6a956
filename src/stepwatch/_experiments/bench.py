"""`stepwatch.bench`: times functions, and compares them fairly."""

from __future__ import annotations

import copy
import functools
import random
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepwatch import _nvml
from stepwatch._analyse.steady import find_steady
from stepwatch._experiments import clock, first_call, statistics
from stepwatch._experiments.results import Comparison, Timing
from stepwatch._record import tensors
from stepwatch._words import listing

BLOCK_S = 300e-6  # quicker calls are timed several at a time
DEFAULT_BUDGET_S = 0.7
LONGEST_DEFAULT_S = 20
ENOUGH_ROUNDS = 30
MIN_ROUNDS = 5


@dataclass
class Options:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    setup: Callable[..., Any] | None
    budget_s: float | None
    precision: float
    cold_cache: bool
    backward: bool
    fresh_process: bool

    def arguments(self) -> tuple[Any, ...]:
        made = self.setup() if self.setup else None
        return (*(() if made is None else made if isinstance(made, tuple) else (made,)), *self.args)


def bench(
    fn: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[..., Any] | None = None,
    budget_s: float | None = None,
    precision: float = 0.01,
    cold_cache: bool = False,
    backward: bool = False,
    fresh_process: bool = False,
    sizes: Sequence[int] | None = None,
    devices: Sequence[str] | None = None,
) -> Any:
    """Time a function, or compare a dict of them. docs/api.md describes the options and the results.

    `setup` runs, untimed, before each call, and what it returns comes first among the arguments. With `sizes` it is
    given the size, and its tensors are moved to each of the `devices`.
    """
    functions = dict(fn) if isinstance(fn, Mapping) else {getattr(fn, "__name__", "function"): fn}
    if not functions or not all(map(callable, functions.values())):
        raise TypeError("bench needs a function, or a dict of functions. Write `lambda: model(x)`, not `model(x)`.")
    if not isinstance(args, (tuple, list)):
        raise TypeError("`args` must be a tuple. For one argument, write `args=(x,)`.")
    if precision <= 0 or (budget_s is not None and budget_s <= 0):
        raise ValueError("`precision` and `budget_s` must be above 0.")
    options = Options(tuple(args), kwargs or {}, setup, budget_s, precision, cold_cache, backward, fresh_process)
    if sizes is not None or devices is not None:
        from stepwatch._experiments.scaling import scale

        return scale(functions, options, sizes, devices)
    comparison = compare(functions, options)
    return comparison if isinstance(fn, Mapping) else next(iter(comparison.values()))


@dataclass
class _Candidate:
    function: Callable[..., Any]
    options: Options
    calls: int = 1
    clocks: list[clock.Clock] = field(default_factory=list)
    samples: list[list[tuple[float, float | None]]] = field(default_factory=list)  # host and device, for each pass
    times: list[float] = field(default_factory=list)

    def forward(self) -> clock.Action:
        return functools.partial(self.function, *self.options.arguments(), **self.options.kwargs)

    def backward(self) -> clock.Action:
        """Gradients are returned and dropped, so that no `.grad` of the user's changes."""
        import torch

        outputs = [tensor for tensor in _tensors(self.forward()()) if tensor.grad_fn is not None]
        if not outputs:
            raise ValueError("backward=True needs a function that returns a tensor which requires grad.")
        leaves, seeds = tensors.walk_graph(outputs, 10**7)[1], [torch.ones_like(output) for output in outputs]
        return lambda: torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    @property
    def passes(self) -> list[Callable[[], clock.Action]]:
        return [self.forward, self.backward] if self.options.backward else [self.forward]

    def calibrate(self) -> None:
        self.clocks = [clock.Clock(self.options.cold_cache) for _ in self.passes]
        rough_s = sum(timer.calibrate(prepare) for timer, prepare in zip(self.clocks, self.passes, strict=True))
        if not (self.options.setup or self.options.cold_cache or self.options.backward):
            self.calls = min(max(int(BLOCK_S / max(rough_s, 1e-7)), 1), 30 if clock.accelerator() else 1000)

    def sample(self) -> None:
        parts = [timer.measure(prepare(), self.calls) for timer, prepare in zip(self.clocks, self.passes, strict=True)]
        self.samples.append(parts)
        self.times.append(sum(max(host, device or 0) for host, device in parts))


def compare(functions: Mapping[str, Callable[..., Any]], options: Options, same_results: bool = True) -> Comparison:
    candidates = {name: _Candidate(function, options) for name, function in functions.items()}
    firsts = {name: first_call.observe(candidate.forward()) for name, candidate in candidates.items()}
    for candidate in candidates.values():
        candidate.calibrate()
    settled = _take_samples(candidates, options)
    skip = max(find_steady(np.array(candidate.times)).warmup for candidate in candidates.values())
    shared = _gpu_warnings()
    timings = {name: _timing(name, c, skip, firsts[name], shared, settled) for name, c in candidates.items()}
    times = {name: np.array(candidate.times[skip:]) for name, candidate in candidates.items()}
    differing = _differing_outputs(functions, options) if same_results and len(functions) > 1 else []
    return Comparison(timings, statistics.winner(times) if len(times) > 1 else None, differing, times)


def _take_samples(candidates: dict[str, _Candidate], options: Options) -> bool:
    """Returns whether the result became precise before the time ran out."""
    order, shuffle = list(candidates.values()), random.Random().shuffle
    began, rounds, next_look = time.perf_counter(), 0, 20
    while True:
        shuffle(order)
        for candidate in order:
            candidate.sample()
        rounds, spent = rounds + 1, time.perf_counter() - began
        budget = options.budget_s or min(max(DEFAULT_BUDGET_S, spent / rounds * ENOUGH_ROUNDS), LONGEST_DEFAULT_S)
        if rounds >= next_look and spent > budget / 8:
            next_look = int(rounds * 1.25)
            if _precise({name: np.array(candidate.times) for name, candidate in candidates.items()}, options.precision):
                return True
        if spent > budget and rounds >= (3 if options.budget_s else MIN_ROUNDS):
            return False


def _precise(times: dict[str, np.ndarray], precision: float) -> bool:
    for values in times.values():
        steady = find_steady(values)
        low, high = statistics.median_interval(values[steady.warmup :])
        if steady.typical_s is None or steady.warmup > len(values) / 3 or high - low > 2 * precision * steady.typical_s:
            return False
    if len(times) == 1 or statistics.winner(times):
        return True
    best, second = sorted(times.values(), key=lambda values: float(np.median(values)))[:2]
    low, high = statistics.median_interval(best / second)
    return max(high - 1, 1 - low) < 2 * statistics.MARGIN


def _timing(
    name: str, candidate: _Candidate, skip: int, first: first_call.Seen, shared: list[str], settled: bool
) -> Timing:
    times, samples = np.array(candidate.times[skip:]), np.array(candidate.samples[skip:], float)
    later = first_call.observe(candidate.forward())
    steady = find_steady(np.array(candidate.times))
    warnings = [*shared, *filter(None, [first_call.hidden_casts(candidate.forward, later)])]
    if steady.typical_s is None:
        few = len(candidate.times) < MIN_ROUNDS
        warnings.append(
            "There are too few calls to tell a steady state."
            if few
            else "There is no steady state: the time kept changing."
        )
    low, high = statistics.median_interval(times)
    if not settled and high - low > 0.1 * np.median(times):
        warnings.append("The interval is wide. Allow more time with `budget_s`, or use a quieter machine.")
    passes = np.median(np.fmax(samples[..., 0], samples[..., 1]), axis=0)
    return Timing(
        name=name,
        median_s=float(np.median(times)),
        interval_s=(low, high),
        first_s=_first_in_fresh_process(candidate) if candidate.options.fresh_process else first.seconds,
        host_s=float(np.median(samples[..., 0].sum(1))),
        device_s=None if np.isnan(samples[..., 1]).all() else float(np.median(np.nansum(samples[..., 1], axis=1))),
        forward_s=float(passes[0]) if candidate.options.backward else None,
        backward_s=float(passes[1]) if candidate.options.backward else None,
        peak_bytes=later.peak_bytes,
        calls=len(times) * candidate.calls,
        warmup_calls=1 + skip * candidate.calls,
        steady=steady.typical_s is not None,
        warnings=warnings,
        _explanation=first_call.explain(first, later),
    )


def _first_in_fresh_process(candidate: _Candidate) -> float:
    from stepwatch._experiments.isolated import Job, Server

    fresh = _Candidate(candidate.function, candidate.options)
    with Server(lambda _: clock.whole_s(fresh.forward())[0], preload=False) as server:
        [outcome] = server.run(Job([None], seed=0))
    if outcome.error:
        raise RuntimeError(f"the first call failed in a fresh process: {outcome.error}")
    return outcome.value


def _gpu_warnings() -> list[str]:
    device = clock.accelerator()
    if device is None or device.__name__ != "torch.cuda":
        return []
    gpu = _nvml.gpu_with_uuid(str(getattr(device.get_device_properties(device.current_device()), "uuid", "")))
    if gpu is None:
        return []
    reasons, others = _nvml.throttle_names(gpu.read()["throttle"]), (gpu.processes() or 1) - 1
    found = [f"The GPU is throttled by {listing(reasons)}, so these times may be too long."] * bool(reasons)
    return found + ["Another process is using this GPU, and its work can count as yours."] * (others > 0)


def _tensors(value: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, (tuple, list)) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _differing_outputs(functions: Mapping[str, Callable[..., Any]], options: Options) -> list[str]:
    arguments = options.arguments()

    def output(function: Callable[..., Any]) -> Any:
        try:  # with a set-up, a function may change its arguments
            own = copy.deepcopy(arguments) if options.setup else arguments
        except (RuntimeError, TypeError):
            own = arguments
        result = function(*own, **options.kwargs)
        return [tensor.detach().clone() for tensor in _tensors(result)] or result

    first, *others = functions
    expected = output(functions[first])
    if not _same(expected, output(functions[first])):
        return []  # it draws random numbers, or keeps state
    differing = [name for name in others if not _same(expected, output(functions[name]))]
    return [f"The outputs differ: {listing(list(map(repr, differing)))} from {first!r}."] if differing else []


def _same(one: Any, other: Any) -> bool:
    left, right = _tensors(one), _tensors(other)
    if left and right:
        return len(left) == len(right) and all(map(_close, left, right))
    try:
        return one is None or other is None or bool(np.allclose(one, other, rtol=1e-4, equal_nan=True))
    except (TypeError, ValueError, RuntimeError):
        return not isinstance(one, (str, bytes)) or one == other


def _close(one: Any, other: Any) -> bool:
    if one.shape != other.shape or not one.numel():
        return one.shape == other.shape
    tolerance = 5e-2 if min(one.element_size(), other.element_size()) <= 2 and one.is_floating_point() else 2e-3
    one, other = (
        tensor.to_dense().cpu().cdouble() if tensor.is_complex() else tensor.to_dense().cpu().double()
        for tensor in (one, other)
    )
    one, other = one.nan_to_num(0, 1e30, -1e30), other.nan_to_num(0, 1e30, -1e30)
    return bool((one - other).abs().max() <= tolerance * one.abs().max())
