"""Where runs are kept."""

from __future__ import annotations

import itertools
import os
import re
import time
from pathlib import Path

from stepwatch import _format as fmt
from stepwatch._errors import InputError

HOME = Path(".stepwatch")


def new_run(out: Path | None, shared: bool = False) -> Path:
    """A folder for one run. The nodes of one job all get the same one."""
    job = _job_name() if shared else None
    if out is not None:
        if not shared and any(out.glob(f"*{fmt.SUFFIX}")):
            raise InputError(f"{out} already holds a recording. Choose another folder, or remove that one.")
        out.mkdir(parents=True, exist_ok=True)
        return out
    HOME.mkdir(exist_ok=True)
    (HOME / ".gitignore").write_text("*\n")
    if job:
        (HOME / job).mkdir(exist_ok=True)
        return HOME / job
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count():
        folder = HOME / (f"{stamp}-{attempt}" if attempt else stamp)
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def latest_run() -> Path:
    files = list(HOME.glob(f"*/*{fmt.SUFFIX}"))
    if not files:
        raise InputError(f"there is no recording in {HOME}. Make one with: stepwatch run train.py")
    return max(files, key=lambda file: file.stat().st_mtime).parent


def _job_name() -> str | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return re.sub(r"[^\w.-]", "_", f"slurm-{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}")
