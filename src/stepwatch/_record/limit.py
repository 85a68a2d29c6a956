"""The job's half of `--steps`: stops at the limit, saves what is buffered, and waits for the launcher to end it.

No clean-up runs, in this process or in its parents, since it could overwrite a checkpoint with a short run's.
`_launch/cut.py` is the other half.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable

from stepwatch import _format as fmt
from stepwatch._record import open_files
from stepwatch._record.session import Recording

UNTIMED_STEPS = 2  # compiling, in these, could use up all the time
MIN_TIMED_STEPS = 6
RANK_WAIT_S = 20
LAUNCHER_WAIT_S = 40  # longer than the launcher waits for files that are being written
POLL_S = 0.1


class StepLimit:
    def __init__(self, recording: Recording, folder: str) -> None:
        self._recording = recording
        self._recorder = recording.recorder
        self._folder = folder
        self._reached_file = os.path.join(folder, fmt.REACHED_FILE)
        self._unsaved_file = os.path.join(folder, f"{fmt.UNSAVED_PREFIX}{os.getpid()}")
        self._began = 0.0
        self._reached_elsewhere = False
        with contextlib.suppress(OSError):
            self._create(self._unsaved_file)
        _thread.start_new_thread(self._watch_for_others, ())

    def __call__(self, done: int) -> None:
        reached = self._reached(done)
        if not reached and not self._reached_elsewhere:
            return
        # From here on, not even an exception from one of the script's signal handlers may get out.
        try:
            self._recorder.finish(fmt.ENDED_AT_LIMIT if reached else fmt.ENDED_WITH_OTHERS)
            _despite_errors(self._save)
            if reached:
                _despite_errors(self._wait_for_other_ranks)
            self._create(self._reached_file)
            deadline = time.monotonic() + LAUNCHER_WAIT_S
            while time.monotonic() < deadline:
                _despite_errors(lambda: time.sleep(POLL_S))
        finally:
            _die()

    def _reached(self, done: int) -> bool:
        options = self._recorder.options
        if not options.seconds:
            return done >= (options.steps or 0)
        if done <= UNTIMED_STEPS or not self._began:
            self._began = time.monotonic()
        # Workers start again at an epoch's boundary, so two boundaries are worth waiting for.
        awaited = self._recording.loaders.have_workers and self._recording.loaders.passes < 3
        return done >= MIN_TIMED_STEPS and time.monotonic() - self._began > options.seconds * (2 if awaited else 1)

    def _watch_for_others(self) -> None:
        """In a thread of its own, since a parent that waits for its children takes no steps."""
        while not os.path.exists(self._reached_file):
            if self._recorder.stopped:
                return
            time.sleep(POLL_S)
        self._reached_elsewhere = True
        with contextlib.suppress(Exception):
            if not self._recorder.stopped:
                self._recorder.writer.note("end", reason=fmt.ENDED_WITH_OTHERS)
                self._recorder.writer.flush()
                self._save()

    def _save(self) -> None:
        open_files.save_own()
        os.remove(self._unsaved_file)

    def _wait_for_other_ranks(self) -> None:
        """A node that was ended early would make a collective raise on the others, and their clean-up would run."""
        from datetime import timedelta

        distributed = self._recorder.torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        # The ranks' own store needs no shared disk, and holds nothing from an earlier job.
        store = distributed.distributed_c10d._get_default_store()
        if store.add("stepwatch/stopped", 1) == distributed.get_world_size():
            store.set("stepwatch/all stopped", "")
        store.wait(["stepwatch/all stopped"], timedelta(seconds=RANK_WAIT_S))

    def _create(self, file: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        open(file, "w").close()


def _despite_errors(action: Callable[[], None]) -> None:
    with contextlib.suppress(BaseException):
        action()


def _die() -> None:
    """The launcher has gone, or could not be told. No parent takes this ending for success."""
    try:
        multiprocessing = sys.modules.get("multiprocessing")
        for child in multiprocessing.active_children() if multiprocessing else []:
            child.kill()
    finally:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
