"""The launcher's half of `--steps`: ends the whole job once one of its processes has reached the limit.

That process only says so, and waits (`_record/limit.py`). If it exited, its parent would go on to evaluate, save or
upload the results of a short run.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

from stepwatch import _format as fmt
from stepwatch._launch.family import Family, files_open_for_writing

POLL_S = 0.05
SAVE_WAIT_S = 3
# A checkpoint grows by more than this in this time, even on a slow network disk. A log does not, and is never done.
BULK_BYTES = 64_000
BULK_S = 0.25
WRITE_WAIT_S = 15


class Cut:
    def __init__(self, run_folder: Path, family: Family | None = None) -> None:
        self.family = family or Family()
        # New for each launch, since a run's folder may be shared with other nodes and with an earlier job.
        self._folder = run_folder.resolve() / f"limit-{os.urandom(6).hex()}"

    def environment(self) -> dict[str, str]:
        return {"STEPWATCH_CUT": str(self._folder), **self.family.environment()}

    @property
    def reached(self) -> bool:
        return os.path.exists(self._folder / fmt.REACHED_FILE)

    def end_job(self, root: int) -> None:
        try:
            self._wait_for_buffers(root)
            self._wait_for_writers(root)
        finally:
            self.family.end(root)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _wait_for_buffers(self, root: int) -> None:
        """Each recorded process flushes its files when it sees the cut, and then removes its sign."""
        signs = [self._folder / f"{fmt.UNSAVED_PREFIX}{process.pid}" for process in self.family.members(root)]
        deadline = time.monotonic() + SAVE_WAIT_S
        while any(map(os.path.exists, signs)) and time.monotonic() < deadline:
            time.sleep(POLL_S)

    def _wait_for_writers(self, root: int) -> None:
        """Another process or thread may be half way through a checkpoint."""
        deadline = time.monotonic() + WRITE_WAIT_S
        sizes = self._open_files(root)
        while sizes and time.monotonic() < deadline:
            time.sleep(BULK_S)
            before, sizes = sizes, self._open_files(root)
            if all(size - before.get(path, 0) < BULK_BYTES for path, size in sizes.items()):
                return

    def _open_files(self, root: int) -> dict[str, int]:
        """The files that the job has open for writing, with their sizes."""
        found = {}
        for path, descriptor in files_open_for_writing(self.family.members(root)):
            is_output = descriptor in (1, 2) or Path(path).suffix == fmt.SUFFIX
            if not is_output:
                with contextlib.suppress(OSError):
                    found[path] = os.stat(path).st_size
        return found
