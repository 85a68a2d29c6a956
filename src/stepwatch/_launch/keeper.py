"""A small process that ends a family and removes its scratch folder if we die first, even of SIGKILL."""

from __future__ import annotations

import os
import shutil
import stat
import subprocess
import sys

from stepwatch._launch.family import Family

# It waits for the end of a pipe that only we hold open, and imports nothing until then.
KEEPER = """
import sys
sys.stdin.read()
sys.path[:] = {path!r}
from stepwatch._launch.keeper import clean_up
clean_up({mark!r}, {scratch!r})
"""


class Keeper:
    def __init__(self, family: Family, scratch: str | None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", KEEPER.format(path=sys.path, mark=family.mark, scratch=scratch)],
            # Without our variables it is in no family, and is not recorded. In its own session, signals miss it.
            env={name: value for name, value in os.environ.items() if not name.startswith("STEPWATCH_")},
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def clean_up(mark: str, scratch: str | None) -> None:
    Family(mark).end(None)
    if scratch is not None:
        remove_scratch(scratch)


def remove_scratch(folder: str) -> None:
    """Also the folders that were left unreadable. Links are never followed, since they may lead to the user's files."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
