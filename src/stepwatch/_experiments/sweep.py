"""`stepwatch.sweep`: one process for each trial, so that no state can leak from one to the next."""

from __future__ import annotations

import contextlib
import os
import pickle
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from stepwatch._experiments.isolated import Job, Outcome, Server, packed, unpacked
from stepwatch._experiments.trials.resume import Key, Resume
from stepwatch._messages import say
from stepwatch._words import duration, printable

SLOWER = 1.5


@dataclass
class Trial:
    """With repeats, `value` is the first one's, `wall_s` the median, and `error` the first that any had."""

    config: Any
    value: Any
    error: str | None
    wall_s: float | None
    values: list[Any] = field(default_factory=list)
    wall_times_s: list[float] = field(default_factory=list)


@dataclass
class OrderCheck:
    result_depends: bool | None  # None where two fresh runs already disagree, or a run failed
    time_depends: bool | None
    text: str


class Trials(list[Trial]):
    order: OrderCheck | None = None

    def __repr__(self) -> str:
        from stepwatch._render.terminal import plain_table

        rows = [[_short(t.config), _spread(t.wall_times_s, duration), _result(t)] for t in self]
        return "\n".join(
            [plain_table(rows, ["config", "time", "result"], left=(0, 2)), *([self.order.text] if self.order else [])]
        )


def sweep(
    fn: Callable[..., Any],
    configs: Iterable[Any],
    *,
    setup: Callable[[], Any] | None = None,
    repeats: int = 1,
    seed: int = 0,
    timeout_s: float | None = None,
    resume: str | os.PathLike[str] | None = None,
    check_order: bool = False,
    executor: Any = None,
    show: bool = True,
) -> Trials:
    """Call `fn(config)` for each config, in a process of its own. Returns the trials in the order given.

    With `setup`, the call is `fn(config, setup())`, and the set-up is paid once where that is safe. Finished trials
    are kept in the folder `resume`, and are not run again. docs/api.md has the rest.
    """
    configs = list(configs)
    if not callable(fn) or repeats < 1:
        raise ValueError("sweep needs a function, and `repeats` of at least 1.")
    payload = packed(fn, setup)
    seeds = [seed + repeat for repeat in range(repeats)]
    kept = Resume(Path(resume or tempfile.mkdtemp(prefix="stepwatch-sweep-")), fn, setup, configs, seeds)
    done = kept.finished()
    keys = [Key(index, repeat) for index in range(len(configs)) for repeat in range(repeats)]
    waiting = [key for key in keys if key not in done]
    random.Random(seed).shuffle(waiting)
    jobs = {key: Job([configs[key.config]], seeds[key.repeat], timeout_s) for key in waiting}
    try:
        with Server(payload) as server:
            results = _submitted(executor, payload, jobs) if executor else _in_turn(server, jobs, show)
            with contextlib.closing(results):
                for key, outcome in results:
                    done[key] = outcome
                    if outcome.error is None:  # a failed trial is tried again on resuming
                        kept.keep(key, outcome)
                    if show:
                        say(f"[{len(done)}/{len(keys)}] {_short(configs[key.config])}  {_ending(outcome)}")
            trials = Trials(
                _trial(config, [done[Key(index, repeat)] for repeat in range(repeats)])
                for index, config in enumerate(configs)
            )
            if check_order and configs:
                run = (lambda job: unpacked(_submit(executor, payload, job).result())) if executor else server.run
                trials.order = _check_order(run, configs, seed, timeout_s)
    except KeyboardInterrupt:
        say(f"Interrupted. The finished trials are kept: go on with resume={str(kept.folder)!r}.")
        raise
    if resume is None:
        shutil.rmtree(kept.folder, ignore_errors=True)
    if show:
        say(*repr(trials).splitlines())
    return trials


def _in_turn(server: Server, jobs: dict[Key, Job], show: bool) -> Generator[tuple[Key, Outcome]]:
    for number, (key, job) in enumerate(jobs.items()):
        yield key, server.run(job)[0]
        if show and number == 0 and server.why_alone:
            say(f"The set-up is run again for each trial: it leaves {server.why_alone}, which a fork would break.")


def _submitted(executor: Any, payload: bytes, jobs: dict[Key, Job]) -> Generator[tuple[Key, Outcome]]:
    waiting = {}
    try:
        for key, job in jobs.items():
            try:
                waiting[key] = _submit(executor, payload, job)
            except (pickle.PicklingError, TypeError) as error:
                yield key, Outcome(error=f"its config cannot be sent to another process: {error}")
        while waiting:
            ready = (key for key, future in waiting.items() if hasattr(future, "done") and future.done())
            key = next(ready, next(iter(waiting)))
            try:
                outcome = unpacked(waiting[key].result())[0]
            except Exception as error:  # whatever the engine raises for a job that was lost or cancelled
                outcome = Outcome(error=f"{type(error).__name__}: {error}")
            del waiting[key]
            yield key, outcome
    finally:
        for future in waiting.values():  # nobody is left to take their results
            with contextlib.suppress(Exception):
                future.cancel()


def _submit(executor: Any, payload: bytes, job: Job) -> Any:
    return executor.submit(_run_job, payload, cloudpickle.dumps(job))


def _run_job(payload: bytes, job: bytes) -> bytes:
    """What an executor runs. It may reuse its processes, so the trial still gets one of its own."""
    with Server(payload) as server:
        return cloudpickle.dumps(server.run(pickle.loads(job)))


def _ending(outcome: Outcome) -> str:
    return f"failed: {outcome.error.splitlines()[0]}" if outcome.error else duration(outcome.wall_s)


def _trial(config: Any, outcomes: list[Outcome]) -> Trial:
    good = [outcome for outcome in outcomes if outcome.error is None]
    times = [outcome.wall_s for outcome in good or outcomes if outcome.wall_s is not None]
    error = next((outcome.error for outcome in outcomes if outcome.error), None)
    values = [outcome.value for outcome in good]
    return Trial(
        config, values[0] if values else None, error, statistics.median(times) if times else None, values, times
    )


def _check_order(
    run: Callable[[Job], list[Outcome]], configs: list[Any], seed: int, timeout_s: float | None
) -> OrderCheck:
    first, second = configs[0], configs[min(1, len(configs) - 1)]
    fresh = [run(Job([second], seed, timeout_s))[-1] for _ in range(2)]
    after = run(Job([first, second], seed, timeout_s and 2 * timeout_s))[-1]
    if failed := next((outcome.error for outcome in fresh if outcome.error), None):
        return OrderCheck(None, None, f"The order check could not run: {failed.splitlines()[0]}")
    text = f"Order check, {_short(second)} after {_short(first)} in one process: "
    if after.error:
        return OrderCheck(
            True, None, f"{text}it fails there, and not when it runs alone ({after.error.splitlines()[0]})."
        )
    result = not _equal(fresh[0].value, after.value) if _equal(fresh[0].value, fresh[1].value) else None
    low, high = sorted(outcome.wall_s or 0 for outcome in fresh)
    time = not low / SLOWER - 0.05 < (after.wall_s or 0) < high * SLOWER + 0.05
    text += {
        True: (
            f"the result depends on position ({_short(fresh[0].value)} alone, {_short(after.value)} second), "
            "so state leaks. "
        ),
        False: "the result is the same. ",
        None: "two fresh runs already give different results, so results cannot be compared. ",
    }[result]
    text += (
        f"The time {'depends' if time else 'does not depend'} on position ({duration(low)} alone, "
        f"{duration(after.wall_s)} second)."
    )
    return OrderCheck(result, time, text)


def _equal(one: Any, other: Any) -> bool:
    if hasattr(one, "tolist") and hasattr(other, "tolist"):
        one, other = one.tolist(), other.tolist()
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) <= 1e-6 * abs(one) or repr(one) == repr(other)
    return (one == other) is True


def _short(value: Any) -> str:
    try:
        text = printable(" ".join((f"{value:.4g}" if isinstance(value, float) else repr(value)).splitlines()))
    except Exception:  # one result's broken __repr__ must not cost all the results
        text = f"<{type(value).__name__}>"
    return text if len(text) <= 44 else text[:43] + "…"


def _spread(values: list[float], show: Callable[[float], str]) -> str:
    if len(values) < 2:
        return show(values[0]) if values else "-"
    return f"{show(statistics.mean(values))} ± {show(statistics.stdev(values))}"


def _result(trial: Trial) -> str:
    if trial.error:
        return "failed: " + trial.error.splitlines()[0]
    numbers = all(isinstance(value, (int, float)) and abs(value) < float("inf") for value in trial.values)
    return _spread(trial.values, "{:.4g}".format) if numbers else _short(trial.value)
