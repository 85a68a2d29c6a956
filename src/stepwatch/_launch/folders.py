"""Where runs are kept."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from stepwatch import _format as fmt
from stepwatch._errors import InputError

HOME = Path(".stepwatch")


def new_run(out: Path | None, part: str | None = None) -> Path:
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
        return next(folder for folder in _numbered(_safe(step)) if _join(folder, _safe(part)))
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


def _join(folder: Path, part: str) -> bool:
    """Slurm's numbers repeat, outside `srun` and after a requeue. A part that was here before is in a later run."""
    is_new = _make(folder)
    if not is_new and any(folder.glob(f"*{fmt.SUFFIX}")) and not any(folder.glob("part-*")):
        return False  # the first release's folders name no parts
    return _make(folder / f"part-{part}")


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)
