"""The temporary folder in which `tune` keeps what its trial runs write."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from stepwatch._launch.family import Family
from stepwatch._launch.keeper import Keeper, remove_scratch


class Scratch:
    def __init__(self, parent: str, may_hold_only_copies: bool) -> None:
        # A short name, since sockets will be made below it.
        self.folder = Path(tempfile.mkdtemp(prefix="sw", dir=parent)).resolve()
        self.caches = self.folder / "caches"  # the only part that outlasts a run
        self.recording = self.folder / "run"
        self.output = self.folder / "output"
        self.layers = self.folder / "layers"
        self.temporary = self.folder / "tmp"
        self.family = Family()
        self.must_stay = False
        self._keeper = Keeper(self.family, None if may_hold_only_copies else str(self.folder))
        self.caches.mkdir()

    def start_run(self) -> None:
        for path in self.folder.iterdir():
            if not path.is_dir() or path.is_symlink():
                os.remove(path)
            elif path != self.caches:
                remove_scratch(str(path))
        self.recording.mkdir()
        self.temporary.mkdir()

    def close(self) -> None:
        if not self.must_stay:
            remove_scratch(str(self.folder))
        self._keeper.dismiss()
