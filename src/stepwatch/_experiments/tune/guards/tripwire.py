"""Notices when a trial run has changed a real file past the diversion, and makes that no worse than a plain run.

Two things could make it worse. A second run could rotate away the backup that the first had made. And a backup that
Python made is in scratch space, which is about to be deleted. So `tune` stops, and keeps the diverted files.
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
from stepwatch._experiments.tune.guards.shadow import Shadow
from stepwatch._experiments.tune.guards.sightings import FileState, state_of
from stepwatch._experiments.tune.scratch import Scratch
from stepwatch._launch.family import files_open_for_writing
from stepwatch._words import count

# Nearest first, which reaches checkpoints before a data set's files use the number up.
MOST_WATCHED = 50_000
NOT_RESULTS = {".git", ".stepwatch", "__pycache__", "site-packages"}
RESCUED_SUFFIX = ".from-tune"


class Tripwire:
    """It watches the project's folders, and every other file that the script has looked at or named to a program."""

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
        before = {**shadow.sightings.first_states(), **self._before}
        changed = {file for file, state in before.items() if self._is_users(state) and state_of(file) != state}
        if changed:
            changed -= _open_elsewhere()
        if not changed:
            return
        self._scratch.must_stay = True
        rescued = sum(_rescue(copy, place) for copy, place in shadow.diverted_files())
        others = f" and {count(len(changed) - 1, 'other file')}" if len(changed) > 1 else ""
        raise InputError(
            f"stopped, because {min(changed)}{others} changed during the run. If the script did that, it got past "
            f"tune's guard. So that no backup is lost, the {count(rescued, 'file')} that it wrote through Python went "
            f"where it meant, with {RESCUED_SUFFIX} added. Its temporary files are in {self._scratch.temporary}."
        )

    def _is_users(self, state: FileState | None) -> bool:
        return state is not None and state.modified_ns < (self._set_at_ns or 0)


def _files_in(folders: Sequence[str]) -> Iterator[str]:
    """Through links too, as checkpoints are often kept on another disk."""
    waiting = deque(folders)
    visited = set()
    while waiting:
        folder = os.path.realpath(waiting.popleft())
        if folder in visited:
            continue
        visited.add(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield from {entry.path, os.path.realpath(entry) if entry.is_symlink() else entry.path}
                elif entry.name not in NOT_RESULTS:
                    waiting.append(entry.path)


def _open_elsewhere() -> set[str]:
    """The run's own processes have ended, so these are other programs' logs, or the one that our output goes to."""
    import psutil

    return {path for path, _ in files_open_for_writing(psutil.process_iter())}


def _beside(place: str) -> str:
    """A name that the script will not take for its own, or it might resume from a short run's checkpoint."""
    below: list[str] = []
    while not os.path.isdir(os.path.dirname(place)):
        place, name = os.path.split(place)
        below.insert(0, name)
    place += RESCUED_SUFFIX
    while os.path.lexists(os.path.join(place, *below)):
        place += RESCUED_SUFFIX
    return os.path.join(place, *below)


def _rescue(copy: str, place: str) -> bool:
    try:
        if os.path.isfile(place) and os.path.isfile(copy) and filecmp.cmp(copy, place, shallow=False):
            return False
        place = _beside(place)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        shutil.move(copy, place)
    except OSError:  # it stays in scratch space, which is kept
        return False
    return True
