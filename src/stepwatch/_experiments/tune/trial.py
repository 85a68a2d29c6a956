"""One guarded, bounded run of the user's script, in a fresh process."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stepwatch._analyse.run import Run
from stepwatch._errors import InputError
from stepwatch._findings import common
from stepwatch._launch.command import Command
from stepwatch._launch.process import kill_descendants
from stepwatch._model import Finding, Place, Report
from stepwatch._read.recording import recordings_in
from stepwatch._report import from_run
from stepwatch._report.load import main_run

PLUGIN = "stepwatch._experiments.tune.inside"


@dataclass
class Measured:
    run: Run
    took_s: float  # the whole process

    @property
    def seconds(self) -> float:
        """Past start-up, with first-use costs, and without stepwatch's own."""
        run = self.run
        return max(run.past_startup_s - run.overhead_between(run.loop_span[0], run.wall_s), run.past_startup_s / 2)

    @property
    def one_off_s(self) -> float:
        return self.run.steady_in(self.run.trials[0]).excess_s if self.run.trials else 0.0

    @property
    def losses(self) -> np.ndarray:
        return np.array(self.run.recording.last("losses").get("values", []), float)

    @property
    def peak_bytes(self) -> float:
        return float(self.run.usage("peak_bytes" if self.run.on_device else "resident_bytes", False)[1].max(initial=0))


class Failed(Exception):
    """The run crashed, hung or ran out of memory. The message says which."""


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
    job: Command, changes: dict[str, Any], timeout_s: float, steps: int | None, seconds: float | None = None
) -> Measured:
    with tempfile.TemporaryDirectory(prefix="sw") as scratch:  # a short name: sockets will be made below it
        folder, output = Path(scratch, "run"), Path(scratch, "output")
        folder.mkdir()
        Path(scratch, "tmp").mkdir()
        environment = job.environment(folder, steps)
        environment.update(
            TMPDIR=str(Path(scratch, "tmp")), STEPWATCH_PLUGIN=PLUGIN, STEPWATCH_SECONDS=str(seconds or "")
        )
        environment["STEPWATCH_TUNE"] = json.dumps({"scratch": scratch, "changes": changes})
        began = time.monotonic()
        with output.open("wb") as log:
            code = _run_to_end(job.argv, environment, log, timeout_s)
        if code is None:
            raise Failed(f"hung, or was far slower: stopped after {timeout_s:.0f} s")
        if code:
            raise Failed(_cause(code, output))
        if not recordings_in(folder):
            raise Failed("ran none of your Python code")
        try:
            return Measured(main_run(folder), time.monotonic() - began)
        except InputError as error:
            raise Failed(str(error)) from None


def _run_to_end(argv: list[str], environment: dict[str, str], log: Any, timeout_s: float) -> int | None:
    process = subprocess.Popen(
        argv, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
    )
    try:
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # Killed outright: a gentler signal would run the script's clean-up.
        kill_descendants(process.pid)
        with contextlib.suppress(ProcessLookupError, PermissionError, AttributeError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()


def _cause(code: int, output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(output.stat().st_size - 4000, 0))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    last = next((line for line in reversed(lines) if "Error" in line.partition(":")[0]), lines[-1] if lines else "")
    if code == -9 or "MemoryError" in last or "out of memory" in last:
        return "ran out of memory" + (", or was killed" if code == -9 else "")
    return f"crashed ({f'signal {-code}' if code < 0 else f'exit code {code}'}): {last[:160]}"
