"""From paths to a report, whatever they hold."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from stepwatch._analyse.run import Run
from stepwatch._errors import InputError
from stepwatch._model import Report
from stepwatch._read.recording import read_recording, recordings_in
from stepwatch._report import from_run


def load(paths: Sequence[Path]) -> Report:
    files = [file for path in paths for file in (recordings_in(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"there is no recording in {paths[0]}.")
    recordings = [read_recording(file) for file in files]
    workers = [r for r in recordings if r.last("process")["role"] == "worker"]
    main = max((r for r in recordings if r not in workers), key=lambda r: r.marks.shape[1])
    return from_run.build(Run(main, workers))
