"""Notices when a trial run has changed a real file past the diversion, and makes that no worse than a plain run.

Two things could make it worse. A second run could rotate away the backup that the first had made. And a backup that
Python made is in scratch space, which is about to be deleted. So `tune` stops, and puts the diverted files in place.
"""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence

from stepwatch._errors import InputError
from stepwatch._experiments.tune.guards.shadow import FileState, Shadow, state_of
from stepwatch._experiments.tune.scratch import Scratch
from stepwatch._words import count

# Nearest first, which reaches checkpoints before a data set's files use the number up.
MOST_WATCHED = 50_000
NOT_RESULTS = {".git", ".stepwatch", "__pycache__", "site-packages"}
RESCUED_SUFFIX = ".from-tune"


class Tripwire:
    """It watches the project's folders, and every other file that the script has looked at through Python."""

    def __init__(self, scratch: Scratch, unguarded: str, folders: Sequence[str]) -> None:
        self._scratch = scratch
        self._folders = [folder for folder in folders if os.path.join(folder, "").startswith(unguarded)]
        self._set_at_ns: int | None = None
        self._before: dict[str, FileState | None] = {}

    def __enter__(self) -> None:
        """Around a run. What an earlier run has made is not the user's work, and may be overwritten."""
        self._set_at_ns = self._set_at_ns or time.time_ns()
        files = (file for file in _files_in(self._folders) if not file.startswith(str(self._scratch.folder)))
        self._before = {file: state_of(file) for file in itertools.islice(files, MOST_WATCHED)}

    def __exit__(self, *_: object) -> None:
        shadow = Shadow(str(self._scratch.folder))
        before = {**shadow.files_seen(), **self._before}
        changed = {file for file, state in before.items() if self._is_users(state) and state_of(file) != state}
        if changed:
            changed -= _open_elsewhere()
        if not changed:
            return
        self._scratch.must_stay = True
        rescued = sum(_rescue(copy, place) for copy, place in shadow.diverted_files())
        others = f" and {count(len(changed) - 1, 'other file')}" if len(changed) > 1 else ""
        raise InputError(
            f"stopped, because {min(changed)}{others} changed during the run, past tune's guard. So that no backup is "
            f"lost, the {count(rescued, 'file')} that the script wrote through Python went where a plain run puts them "
            f"(ending in {RESCUED_SUFFIX} if the name was taken). Its temporary files are in {self._scratch.temporary}."
        )

    def _is_users(self, state: FileState | None) -> bool:
        return state is not None and state.modified_ns < (self._set_at_ns or 0)


def _files_in(folders: Sequence[str]) -> Iterator[str]:
    waiting = deque(dict.fromkeys(folders))
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield entry.path
                elif entry.name not in NOT_RESULTS:
                    waiting.append(entry.path)


def _open_elsewhere() -> set[str]:
    """The run's own processes have ended, so these are other programs' logs, or the one that our output goes to."""
    import psutil

    found: set[str] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            found.update(file.path for file in process.open_files() if getattr(file, "mode", "w") != "r")
    return found


def _rescue(copy: str, place: str) -> bool:
    """Never over another file."""
    try:
        if os.path.isfile(place) and os.path.isfile(copy) and filecmp.cmp(copy, place, shallow=False):
            return False
        while os.path.lexists(place):
            place += RESCUED_SUFFIX
        os.makedirs(os.path.dirname(place), exist_ok=True)
        shutil.move(copy, place)
    except OSError:  # it stays in scratch space, which is kept
        return False
    return True
