"""Where runs are kept."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepwatch import _format as fmt
from stepwatch._errors import InputError

HOME = Path(".stepwatch")


class Part(NamedTuple):
    """One of the tasks, nodes or ranks of a job that is started in parts."""

    name: str
    parts: str  # how many there are, as the job's own launcher was told


def new_run(out: Path | None, part: Part | None = None) -> Path:
    """A folder for one run. Where a job is started in parts, each names its own, and all get the same folder."""
    if out is not None:
        if part is None and any(out.glob(f"*{fmt.SUFFIX}")):
            raise InputError(f"{out} already holds a recording. Choose another folder, or remove that one.")
        out.mkdir(parents=True, exist_ok=True)
        return out
    HOME.mkdir(exist_ok=True)
    (HOME / ".gitignore").write_text("*\n")
    if part is not None and "SLURM_JOB_ID" in os.environ:
        step = f"slurm-{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}"
        return next(folder for folder in _numbered(_safe(step)) if _join(folder, part))
    return next(folder for folder in _numbered(time.strftime("%Y%m%d-%H%M%S")) if _make(folder))


def latest_run() -> Path:
    files = list(HOME.glob(f"*/*{fmt.SUFFIX}"))
    if not files:
        raise InputError(f"there is no recording in {HOME}. Make one with: stepwatch run train.py")
    return max(files, key=lambda file: file.stat().st_mtime).parent


def _numbered(name: str) -> Iterator[Path]:
    yield HOME / name
    for number in itertools.count(1):
        yield HOME / f"{name}-{number}"


def _make(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _join(folder: Path, part: Part) -> bool:
    """Slurm's numbers repeat, outside `srun` and after a requeue. A part that was here before is in a later run."""
    _make(folder)
    size = _safe(f"-of-{part.parts}")
    is_in_use = any(folder.glob(f"*{fmt.SUFFIX}")) or any(folder.glob("part-*"))
    if is_in_use and not any(folder.glob(f"part-*{size}")):
        return False  # by a job of another size, or by a release that named no parts
    return _make(folder / f"part-{_safe(part.name)}{size}")


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)
