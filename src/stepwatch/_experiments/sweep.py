"""`stepwatch.sweep`: one process for each trial, so that no state can leak from one to the next."""

from __future__ import annotations

import hashlib
import os
import pickle
import random
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from stepwatch._experiments.isolated import Job, Outcome, Server, packed
from stepwatch._words import duration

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
    payload, folder = packed(fn, setup), Path(resume or tempfile.mkdtemp(prefix="stepwatch-sweep-"))
    folder.mkdir(parents=True, exist_ok=True)
    files = {key: folder / f"{name}.trial" for key, name in _names(fn, configs, repeats, seed)}
    done = {key: pickle.loads(file.read_bytes()) for key, file in files.items() if file.exists()}
    keys = [key for key in files if key not in done]
    random.Random(seed).shuffle(keys)
    jobs = {(index, repeat): Job([configs[index]], seed + repeat, timeout_s) for index, repeat in keys}
    try:
        with Server(payload) as server:
            for key, outcome in (
                _submitted(executor, payload, jobs) if executor else ((k, server.run(j)[0]) for k, j in jobs.items())
            ):
                done[key] = outcome
                if outcome.error is None:  # a failed trial is tried again on resuming
                    files[key].with_suffix(".part").write_bytes(cloudpickle.dumps(outcome))
                    files[key].with_suffix(".part").replace(files[key])
                if show:
                    ending = f"failed: {outcome.error.splitlines()[0]}" if outcome.error else duration(outcome.wall_s)
                    print(
                        f"[{len(done)}/{len(files)}] {_short(configs[key[0]])}  {_printable(ending)}", file=sys.stderr
                    )
            trials = Trials(
                _trial(config, [done[index, r] for r in range(repeats)]) for index, config in enumerate(configs)
            )
            if check_order and configs:
                run = (lambda job: executor.submit(_run_job, payload, cloudpickle.dumps(job))) if executor else None
                trials.order = _check_order(
                    lambda job: pickle.loads(run(job).result()) if run else server.run(job), configs, seed, timeout_s
                )
    except KeyboardInterrupt:
        print(f"Interrupted. The finished trials are kept: go on with resume={str(folder)!r}.", file=sys.stderr)
        raise
    if resume is None:
        shutil.rmtree(folder, ignore_errors=True)
    if show:
        print(trials, file=sys.stderr)
    return trials


def _names(
    fn: Callable[..., Any], configs: list[Any], repeats: int, seed: int
) -> Iterator[tuple[tuple[int, int], str]]:
    """A name for each run that survives a new process, and configs added to the list."""
    seen: list[str] = []
    for index, config in enumerate(configs):
        text = re.sub(
            r" at 0x[0-9a-fA-F]+", "", repr(sorted(config.items(), key=repr) if isinstance(config, dict) else config)
        )
        for repeat in range(repeats):
            identity = f"{getattr(fn, '__qualname__', '')} {text} {seen.count(text)} {seed + repeat}"
            yield (index, repeat), hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:24]
        seen.append(text)


def _run_job(payload: bytes, job: bytes) -> bytes:
    """What an executor runs. It may reuse its processes, so the trial still gets one of its own."""
    with Server(payload) as server:
        return cloudpickle.dumps(server.run(pickle.loads(job)))


def _submitted(
    executor: Any, payload: bytes, jobs: dict[tuple[int, int], Job]
) -> Iterator[tuple[tuple[int, int], Outcome]]:
    waiting = {key: executor.submit(_run_job, payload, cloudpickle.dumps(job)) for key, job in jobs.items()}
    while waiting:
        key = next((key for key, future in waiting.items() if getattr(future, "done", bool)()), next(iter(waiting)))
        try:
            outcome = pickle.loads(waiting.pop(key).result())[0]
        except Exception as error:  # whatever the engine raises for a job that was lost or cancelled
            outcome = Outcome(error=f"{type(error).__name__}: {error}")
        yield key, outcome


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


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _short(value: Any) -> str:
    text = _printable(f"{value:.4g}" if isinstance(value, float) else repr(value))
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
