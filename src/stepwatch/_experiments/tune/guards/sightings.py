"""The real files that a trial run has looked at, as they were then, for the tripwire.

What the script has read, it may have backed up, and may then overwrite in native code.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
from typing import NamedTuple

from stepwatch._experiments.tune.guards.real_files import is_real_folder, real, status_of

MOST_NEIGHBOURS = 1000


class FileState(NamedTuple):
    size: int
    modified_ns: int
    inode: int


def state_of(path: str) -> FileState | None:
    """None for a folder, and for what does not exist."""
    status = status_of(path)
    if status is None or stat.S_ISDIR(status.st_mode):
        return None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ino)


class Sightings:
    def __init__(self, scratch: str, unguarded: str = "") -> None:
        self._log = os.path.join(scratch, "seen")  # all the run's processes append to it
        self._unguarded = unguarded
        self._noted: set[str] = set()
        self._listed: set[str] = set()

    def note(self, name: str) -> None:
        if name in self._noted or not name.startswith(self._unguarded) or "site-packages" in name:
            return
        self._noted.add(name)
        if state := state_of(name):
            with real.builtin_open(self._log, "ab") as file:
                file.write(json.dumps([name, *state]).encode() + b"\n")

    def note_with_neighbours(self, name: str) -> None:
        """Another program has been given this path, and may change it or the files beside it."""
        self.note(name)
        folder = name if is_real_folder(name) else os.path.dirname(name)
        if folder not in self._listed:
            self._listed.add(folder)
            with contextlib.suppress(OSError):
                for entry in real.listdir(folder)[:MOST_NEIGHBOURS]:
                    self.note(os.path.join(folder, entry))

    def first_states(self) -> dict[str, FileState]:
        found: dict[str, FileState] = {}
        # There may be none, and a kill may have cut the last line.
        with contextlib.suppress(FileNotFoundError, ValueError), real.builtin_open(self._log) as file:
            for name, *state in map(json.loads, file):
                found.setdefault(name, FileState(*state))
        return found
