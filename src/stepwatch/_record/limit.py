"""`--steps N`: ends the job without running its clean-up, which could overwrite a checkpoint with a short run's."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
import time

from stepwatch import _format as fmt
from stepwatch._record.session import Recording

MIN_TIMED_STEPS = 6
RANK_WAIT_S = 20


class StepLimit:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._recorder = recording, recording.recorder
        self._began = 0.0

    def _reached(self, done: int) -> bool:
        options = self._recorder.options
        if not options.seconds:
            return done >= (options.steps or 0)
        self._began = self._began or time.monotonic()
        # Workers start again at an epoch's boundary, so two boundaries are worth waiting for.
        awaited = self._recording.loaders.have_workers and self._recording.loaders.passes < 3
        return done >= MIN_TIMED_STEPS and time.monotonic() - self._began > options.seconds * (2 if awaited else 1)

    def __call__(self, done: int) -> None:
        if not self._reached(done):
            return
        self._recorder.finish("steps")
        try:
            _flush_open_files()
            self._wait_for_other_ranks()
            _end_children()
            self._let_the_launcher_end_the_rest()
        finally:
            os._exit(0)

    def _let_the_launcher_end_the_rest(self) -> None:
        """A shell script must not go on to its next command with the results of a short run."""
        if "STEPWATCH_CUT" in os.environ:
            open(os.path.join(self._recorder.options.folder, fmt.CUT_FILE), "w").close()
            time.sleep(2)

    def _wait_for_other_ranks(self) -> None:
        """A rank that left early would make a collective raise in the others, and their clean-up would run."""
        distributed = self._recorder.torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        folder = self._recorder.options.folder
        open(os.path.join(folder, f"stopped-{distributed.get_rank()}"), "w").close()
        deadline = time.monotonic() + RANK_WAIT_S
        while time.monotonic() < deadline:
            if sum(name.startswith("stopped-") for name in os.listdir(folder)) >= distributed.get_world_size():
                return
            time.sleep(0.02)


def _flush_open_files() -> None:
    """What the script has already written, to its logs for one, is not lost."""
    everything = gc.get_objects()
    for kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
        for file in everything:
            if type(file) is kind:
                with contextlib.suppress(OSError, ValueError, RuntimeError):
                    file.flush()


def _end_children() -> None:
    multiprocessing = sys.modules.get("multiprocessing")
    handlers = sys.modules.get("torch.utils.data._utils.signal_handling")
    if handlers is not None:
        handlers._error_if_any_worker_fails = lambda: None  # type: ignore[attr-defined]
    for child in multiprocessing.active_children() if multiprocessing else []:
        child.kill()
