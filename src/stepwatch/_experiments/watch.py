"""Reads the GPUs and one process from outside, and the recording that it may be writing."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from stepwatch import _nvml
from stepwatch._errors import InputError
from stepwatch._model import PROBLEM, Report
from stepwatch._read.smi import GpuLog, Reading
from stepwatch._report import from_log
from stepwatch._report.load import load
from stepwatch._words import duration, listing, size

MAX_READINGS = 500_000
RECENT_STEPS_S = 5


@dataclass
class Moment:
    gpus: list[list[str]] = field(default_factory=list)  # name, utilisation, memory, clock, throttling
    lines: list[str] = field(default_factory=list)


class Watcher:
    def __init__(self, pid: int | None) -> None:
        try:
            self._process = None if pid is None else psutil.Process(pid)
        except psutil.NoSuchProcess:
            raise InputError(f"there is no process {pid}.") from None
        self._gpus = _nvml.gpus()
        self._log = GpuLog("watch" if pid is None else f"process {pid}")
        self._began = time.monotonic()
        self._host: list[tuple[float, float, float]] = []  # seconds, cores, megabytes
        self._family: dict[int, psutil.Process] = {}
        self._run: Report | None = None
        self._reload_at = 0.0
        psutil.cpu_percent()

    @property
    def ended(self) -> bool:
        try:
            return self._process is not None and self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def look(self) -> Moment:
        now, moment = time.monotonic() - self._began, Moment()
        for index, gpu in self._gpus.items():
            read, name = gpu.read(), f"{index} {gpu.name}"
            used, total, clock, busy = read["used_bytes"], read["total_bytes"], read["clock_mhz"], read["utilisation"]
            self._log.readings.append(Reading(name, now, busy, used and used / 2**20))
            throttle = None if read["throttle"] is None else listing(_nvml.throttle_names(read["throttle"])) or "none"
            cells = [
                None if busy is None else f"{busy}%",
                None if used is None else f"{size(used)} of {size(total)}",
                None if clock is None else f"{clock} MHz",
                throttle,
            ]
            moment.gpus.append([name, *(str(cell or "unavailable") for cell in cells)])
        if len(self._log.readings) > MAX_READINGS:
            self._log.readings = [r for i, r in enumerate(self._log.readings) if i // len(self._gpus) % 2]
        if not self._gpus:
            moment.lines.append("GPU readings are unavailable: there is no NVIDIA GPU or driver.")
        cores, resident = self._usage()
        self._host.append((now, cores, resident / 1e6))
        subject = f"Process {self._process.pid} and its children" if self._process else "This machine"
        moment.lines.append(f"{subject}: {cores:.1f} cores, {size(resident)} of memory")
        moment.lines += self._about_the_run(now)
        return moment

    def report(self) -> Report:
        import numpy as np

        report = (
            from_log.build(self._log)
            if self._log.readings
            else Report("gpu-log", self._log.name, "GPU readings were unavailable.")
        )
        if len(self._host) > 1:
            at, cores, megabytes = np.array(self._host[1:]).T
            report.wall_s = float(at[-1])
            report._detail.series.update({"CPU in use (cores)": (at, cores), "Host memory (MB)": (at, megabytes)})
            report.notices.append(
                f"On average {cores.mean():.1f} cores were in use, and memory reached {size(megabytes.max() * 1e6)}."
            )
        return report

    def _usage(self) -> tuple[float, float]:
        if self._process is None:
            return psutil.cpu_percent() / 100 * (psutil.cpu_count() or 1), psutil.virtual_memory().used
        percent = resident = 0.0
        with contextlib.suppress(psutil.Error):
            # The same objects are kept, because each measures its CPU time since it was last asked.
            self._family = {
                p.pid: self._family.get(p.pid, p) for p in [self._process, *self._process.children(recursive=True)]
            }
        for member in self._family.values():
            with contextlib.suppress(psutil.Error):
                percent, resident = percent + member.cpu_percent(), resident + member.memory_info().rss
        return percent / 100, resident

    def _about_the_run(self, now: float) -> list[str]:
        if now >= self._reload_at and (folder := self._run_folder()):
            began = time.monotonic()
            with contextlib.suppress(InputError):  # nothing has been written yet
                self._run = load([folder])
            self._reload_at = now + max(1.5, 20 * (time.monotonic() - began))
        if self._run is None:
            return []
        lines = []
        if len(times := self._run._detail.step_times[::-1]):
            recent = times[: max(int((times.cumsum() < RECENT_STEPS_S).sum()), 1)]
            lines.append(
                f"Step {self._run.steps:,}: "
                f"{1 / max(recent.mean(), 1e-9):.3g} steps a second ({duration(recent.mean())} each)"
            )
        problems = [f for f in self._run.findings if f.severity == PROBLEM]
        return lines + (
            [f"{f.title} [{f.kind}]{f' at {f.place}' if f.place else ''}" for f in problems[:3]]
            or ["No problem found so far."]
        )

    def _run_folder(self) -> Path | None:
        for member in self._family.values():
            with contextlib.suppress(psutil.Error):
                if folder := member.environ().get("STEPWATCH_RUN"):
                    return Path(folder)
        return None
