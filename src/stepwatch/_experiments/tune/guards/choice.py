"""The three guards, and the choice of the strongest that works on this machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import ClassVar

from stepwatch._experiments.tune import caches
from stepwatch._experiments.tune.guards import landlock, view
from stepwatch._experiments.tune.guards.tripwire import Tripwire
from stepwatch._experiments.tune.plan import Diversion
from stepwatch._experiments.tune.scratch import Scratch
from stepwatch._launch import linux
from stepwatch._launch.command import Command

ENTRY_WAIT_S = 30  # a network disk that does not answer would hold the view up for ever
NOT_ENTERED = "stepwatch: cannot put the guard in place"
NETWORK = "  - uploads, database servers, and network loggers such as wandb or MLflow."
# In the view, this leaves nothing behind. If any of these cannot be written, neither could the script write there.
WRITE_IN_EACH = "import os, sys\nfor folder in sys.argv[1:]: os.mkdir(os.path.join(folder, os.urandom(8).hex()))"


class Guard:
    name: ClassVar[str]  # in the JSON
    title: ClassVar[str]
    weakness: ClassVar[str]  # how it can make a working script fail
    diversion: Diversion | None = None
    tripwire: Tripwire | None = None

    def __init__(self, job: Command, scratch: Scratch) -> None:
        self.job = job
        self.scratch = scratch

    def description(self) -> list[str]:
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        raise NotImplementedError

    def before_exec(self) -> Callable[[], None] | None:
        """What a trial's process must call before it starts the script."""
        return self._enter_or_exit if sys.platform == "linux" else None

    def warm_folders(self) -> list[str]:
        return []

    def _enter(self) -> None:
        pass

    def _enter_or_exit(self) -> None:
        try:
            signal.alarm(ENTRY_WAIT_S)
            self._enter()
            signal.alarm(0)
        except Exception as error:
            os.write(2, f"{NOT_ENTERED} ({error})\n".encode(errors="replace"))
            os._exit(2)
        linux.die_with_parent()

    def _can_run(self, *words: str) -> bool:
        self.scratch.start_run()
        done = subprocess.run([sys.executable, "-I", "-S", *words], preexec_fn=self.before_exec(), capture_output=True)
        return done.returncode == 0

    def _project_folders(self) -> list[str]:
        """Where the script is, and where its arguments point."""
        words = (word.rpartition("=")[2] for word in self.job.argv[1:])
        paths = [os.path.realpath(word) for word in words if word and os.path.exists(word)]
        return [os.getcwd(), *(path if os.path.isdir(path) else os.path.dirname(path) for path in paths)]


class ViewGuard(Guard):
    name = "copy-on-write"
    title = "a copy-on-write view of the files"
    weakness = "It cannot copy other users' or groups' files, or more than fits in the temporary folder."

    def description(self) -> list[str]:
        return [
            f"Guard: {self.title}. Whatever the script and the programs",
            "that it starts write or delete goes to scratch space, and your files stay as",
            "they are. It cannot guard:",
            NETWORK,
        ]

    def environment(self) -> dict[str, str]:
        return {}

    def warm_folders(self) -> list[str]:
        return caches.users_own()

    def works(self) -> bool:
        needed = [os.getcwd(), tempfile.gettempdir(), view.SHARED_MEMORY]
        return self._can_run("-c", WRITE_IN_EACH, *(folder for folder in needed if os.access(folder, os.W_OK)))

    def _enter(self) -> None:
        scratch = self.scratch
        warm = self.warm_folders()
        usual = [os.path.expanduser("~"), tempfile.gettempdir(), "/var/tmp"]
        view.enter(
            scratch.layers,
            likely_written=[*self._project_folders(), *usual, *warm],
            passed_through=[scratch.recording, scratch.caches],
            kept={folder: scratch.caches / f"kept-{number}" for number, folder in enumerate(warm)},
        )


class DiversionGuard(Guard):
    name = "python-only"
    title = "Python's file functions alone"
    weakness = "Native code, other programs and imports do not see the files and folders that the script has made."
    diversion = Diversion(unguarded="")

    def __init__(self, job: Command, scratch: Scratch) -> None:
        super().__init__(job, scratch)
        assert self.diversion is not None
        self.tripwire = Tripwire(scratch, self.diversion.unguarded, self._project_folders())

    def description(self) -> list[str]:
        return [
            f"Guard: {self.title}, since this system offers no better one.",
            "What the script writes or deletes through them, torch, save_pretrained or",
            "sqlite3 goes to scratch space. It cannot guard:",
            "  - native writers, such as h5py, OpenCV, Arrow or LMDB, and other programs that",
            "    the script starts. THESE CHANGE YOUR REAL FILES, with a short run's results.",
            "    If tune sees that happen, it stops;",
            NETWORK,
        ]

    def environment(self) -> dict[str, str]:
        """Native code cannot be diverted, so it is told where it may write."""
        kept = self.scratch.caches / caches.inductors_name()
        kept.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):  # Windows may refuse a link
            (self.scratch.temporary / kept.name).symlink_to(kept, target_is_directory=True)
        return {
            "TMPDIR": str(self.scratch.temporary),
            "PYTHONDONTWRITEBYTECODE": "1",
            **caches.variables(str(self.scratch.caches)),
        }


class LandlockGuard(DiversionGuard):
    name = "landlock"
    title = "Landlock, which makes your files read-only"
    weakness = (
        "It refuses writes by native code (such as h5py, OpenCV or Arrow) and by other programs, "
        "and those do not see what the script has made. Switch that output off while you tune."
    )
    diversion = Diversion(unguarded="/dev/shm/")

    def description(self) -> list[str]:
        gaps = "permissions and times" if landlock.version() >= landlock.VERSION_WITH_TRUNCATE else "truncate()"
        return [
            f"Guard: {self.title}. What the script writes",
            "through Python, torch, save_pretrained or sqlite3 goes to scratch space, and",
            "any other write fails. It cannot guard:",
            f"  - files in /dev/shm, or {gaps}, from native code;",
            NETWORK,
        ]

    def works(self) -> bool:
        return landlock.version() > 0 and self._can_run("-c", "")

    def _enter(self) -> None:
        landlock.restrict_writing_to(self.scratch.folder)


def from_the_system(job: Command, scratches: contextlib.ExitStack) -> Iterator[Guard]:
    """The guards that the operating system enforces, strongest first. `scratches` removes their folders."""
    if sys.platform != "linux":
        return
    # An overlay's changes cannot be kept on a network disk or on another overlay, as a container's /tmp is.
    places = dict.fromkeys([tempfile.gettempdir(), "/var/tmp", view.SHARED_MEMORY])
    for place in (place for place in places if os.access(place, os.W_OK)):
        guard = ViewGuard(job, _new_scratch(place, scratches))
        if guard.works():
            yield guard
            break
    weaker = LandlockGuard(job, _new_scratch(tempfile.gettempdir(), scratches))
    if weaker.works():
        yield weaker


def last_resort(job: Command, scratches: contextlib.ExitStack) -> Guard:
    return DiversionGuard(job, _new_scratch(tempfile.gettempdir(), scratches, may_hold_only_copies=True))


def _new_scratch(parent: str, scratches: contextlib.ExitStack, may_hold_only_copies: bool = False) -> Scratch:
    return scratches.enter_context(contextlib.closing(Scratch(parent, may_hold_only_copies)))
