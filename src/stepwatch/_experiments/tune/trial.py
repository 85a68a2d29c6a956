"""One guarded, bounded run of the user's script, in a fresh process."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stepwatch._analyse.run import Run
from stepwatch._errors import InputError
from stepwatch._experiments.tune.guards.blame import guard_caused
from stepwatch._experiments.tune.guards.choice import Guard
from stepwatch._experiments.tune.plan import Plan
from stepwatch._findings import common
from stepwatch._launch.crashes import cause_in
from stepwatch._launch.cut import POLL_S, Cut
from stepwatch._model import Finding, Place, Report
from stepwatch._read.recording import recordings_in
from stepwatch._report import from_run
from stepwatch._report.load import main_run

PLUGIN = "stepwatch._experiments.tune.inside"
OUTPUT_TAIL_BYTES = 32_000
KILLED = -9


@dataclass
class Measured:
    run: Run
    took_s: float  # the whole process
    was_cut: bool  # the limit ended it, before the script's own end

    @property
    def seconds(self) -> float:
        """Past start-up, with first-use costs, and without compiling or stepwatch's own time."""
        run = self.run
        working_s = max(run.past_startup_s - self._compiling_since(run.startup_s), 1e-6)
        return max(working_s - run.overhead_between(run.loop_span[0], run.wall_s), working_s / 2)

    @cached_property
    def compile_s(self) -> float:
        return self._compiling_since(0)

    @property
    def one_off_s(self) -> float:
        """The part of `seconds` that a longer run would not pay again."""
        excess_s = self.run.steady_in(self.run.trials[0]).excess_s if self.run.trials else 0.0
        return max(excess_s - self.compile_s, 0)

    def _compiling_since(self, since_s: float) -> float:
        """One compilation may run inside another, and then counts once."""
        total_s, counted_to_s = 0.0, since_s
        for span in sorted(self.run.recording.last("compiling").get("spans", [])):
            start_s, end_s = self.run.timeline.seconds(span).tolist()
            total_s += max(end_s - max(start_s, counted_to_s), 0)
            counted_to_s = max(counted_to_s, end_s)
        return total_s

    @property
    def losses(self) -> np.ndarray:
        return np.array(self.run.recording.last("losses").get("values", []), float)

    @property
    def peak_bytes(self) -> float:
        return float(self.run.usage("peak_bytes" if self.run.on_device else "resident_bytes", False)[1].max(initial=0))


class Failed(Exception):
    """The run crashed, hung or ran out of memory. The message says which."""


class TimedOut(Failed):
    pass


class FailedByGuard(Failed):
    """It would have worked without the guard."""


class Baseline:
    """What the changes are chosen from."""

    def __init__(self, measured: Measured) -> None:
        self.run = measured.run
        self.report: Report = from_run.build(self.run)
        self.loaders = self.run.notes["loader"]
        self.on_gpu = self.run.on_device

    def finding(self, kind: str) -> Finding | None:
        return next((finding for finding in self.report.findings if finding.kind == kind), None)

    def loader_words(self, name: str, value: object) -> str:
        return common.loader_setting(self.run, name, value) + (
            "" if common.framework(self.run) else " in the DataLoader"
        )

    def loader_places(self, iterable: bool = True) -> list[Place]:
        notes = (note for note in self.run.notes["loader_made"] if iterable or not note["iterable"])
        return list(dict.fromkeys(filter(None, (self.run.stacks.place(note["node"]) for note in notes))))

    def places_calling(self, *functions: str) -> list[Place]:
        stacks = self.run.stacks
        return [stacks.place_of_statement(s) for s in stacks.statements() if s.calls.intersection(functions)]


def measure(
    guard: Guard, changes: dict[str, Any], timeout_s: float, steps: int | None, seconds: float | None = None
) -> Measured:
    scratch = guard.scratch
    scratch.start_run()
    cut = Cut(scratch.recording, scratch.family)
    plan = Plan(changes, str(scratch.folder), str(scratch.caches), guard.warm_folders(), guard.diversion)
    environment = {
        **guard.job.environment(scratch.recording, steps),
        **guard.environment(),
        **cut.environment(),
        **plan.environment(),
        "STEPWATCH_PLUGIN": PLUGIN,
        "STEPWATCH_SECONDS": str(seconds or ""),
    }
    began = time.monotonic()
    with guard.tripwire or contextlib.nullcontext():
        code = _run_to_end(guard, environment, cut, timeout_s)
    if code and not cut.reached:
        raise _failure(guard, code)
    if not recordings_in(scratch.recording):
        raise Failed("ran none of your Python code")
    try:
        return Measured(main_run(scratch.recording), time.monotonic() - began, cut.reached)
    except InputError as error:
        raise Failed(str(error)) from None


def _run_to_end(guard: Guard, environment: dict[str, str], cut: Cut, timeout_s: float) -> int:
    deadline = time.monotonic() + timeout_s
    with guard.scratch.output.open("ab") as log:
        process = subprocess.Popen(
            guard.job.argv,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=guard.before_exec(),
        )
    try:
        while process.poll() is None and not cut.reached:
            if time.monotonic() > deadline:
                raise TimedOut(f"hung, or was far slower: stopped after {timeout_s:.0f} s")
            time.sleep(POLL_S)
        if cut.reached and guard.tripwire:  # a real file may be half written
            cut.end_job(process.pid)
    finally:
        # Killed outright: a gentler signal would run the script's clean-up.
        cut.family.end(process.pid if process.poll() is None else None)
        process.wait()
    return process.returncode


def _failure(guard: Guard, code: int) -> Failed:
    output = _tail(guard.scratch.output)
    cause = cause_in(output)
    if code == KILLED:
        return Failed("ran out of memory, or was killed")
    if "MemoryError" in cause or "out of memory" in cause:
        return Failed("ran out of memory")
    if guard_caused(guard, cause, output):
        return FailedByGuard(f"failed, and tune's guard was the cause: {cause}")
    return Failed(f"crashed ({f'signal {-code}' if code < 0 else f'exit code {code}'}): {cause}")


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(os.path.getsize(path) - OUTPUT_TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
