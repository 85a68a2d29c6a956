"""Recording from inside a program, and reading reports."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from stepwatch._errors import InputError
from stepwatch._format import STEP
from stepwatch._record import boot
from stepwatch._record.brief import BRIEF
from stepwatch._record.options import Options
from stepwatch._record.writer import warn

if TYPE_CHECKING:
    from stepwatch._model import Report


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Report:
    """The report of a recording, of profiler traces or of an nvidia-smi log. Bad input raises ValueError."""
    from stepwatch._report.load import load as load_paths

    return load_paths([Path(each) for each in (path, *more)])


def step() -> None:
    """Mark the end of a step, where stepwatch cannot find steps by itself. Does nothing unless it is recording."""
    if (code := BRIEF.codes.get(STEP)) and (now := perf_counter_ns()) < BRIEF.until:
        BRIEF.append((now, code, 0))
    elif recording := boot.active():
        recording.step(sys._getframe(1))


class record:
    """Record a block of code, as `stepwatch run` does a script. Afterwards `.report` has the result.

    `out` is the folder for the recording, `ops` is `--ops`, and `show=False` keeps the report from being printed.
    """

    def __init__(self, out: str | os.PathLike[str] | None = None, *, ops: bool = False, show: bool = True) -> None:
        self.path = None if out is None else Path(out)
        self.report: Report | None = None
        self._ops, self._show = ops, show
        self._started = False

    def __enter__(self) -> record:
        from stepwatch._launch.folders import Part, new_run

        if boot.active():
            warn("this process is already being recorded, so this block gets no report of its own.")
            return self
        rank = os.environ.get("RANK")
        part = None if rank is None else Part(rank, os.environ.get("WORLD_SIZE", ""))
        try:
            self.path = new_run(self.path, part).resolve()
        except OSError as error:
            warn(f"cannot make a folder for the recording ({error.strerror}). The block runs without it.")
            return self
        self._started = True
        boot.start(Options(str(self.path), ops=self._ops), sys._getframe(1))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if not self._started or self.path is None:
            return
        self._started = False
        boot.stop(kind.__name__ if kind else "exit")
        try:
            self.report = load(self.path)
            if self._show:
                _display(self.report)
        except InputError as error:
            warn(str(error))
        except Exception as error:  # the block's own result matters more than its report
            warn(f"cannot make the report ({type(error).__name__}: {error}). The recording is in {self.path}.")


def _display(report: Report) -> None:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        from IPython.display import display

        display(report)
    elif sys.stderr is not None:
        from stepwatch._render import terminal

        terminal.show(report, sys.stderr)
