"""A child process. It is recorded only once it turns out to train, or to be a loader's first worker."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from stepwatch import _format as fmt
from stepwatch._record.listener import Session
from stepwatch._record.options import Options
from stepwatch._record.patches import hide_frame, unseen
from stepwatch._record.session import Recording

MAX_WORKER_FILES = 3


class Dormant(Session):
    def __init__(self, options: Options, wake: Callable[[Options, FrameType | None], Session]) -> None:
        self._options, self._wake = options, wake

    def begin_pass(self, loader: Any, frame: FrameType | None) -> tuple[int, int]:
        return (0, -1) if _worker() else self._wake(self._options, frame).begin_pass(loader, frame)

    def begin_backward(self, outputs: Any, frame: FrameType | None) -> int:
        if not _worker():
            self._wake(self._options, frame)
        return -1

    def fetcher_made(self, fetcher: Any) -> None:
        if getattr(_worker(), "id", None) != 0 or _worker_files(self._options.folder) >= MAX_WORKER_FILES:
            return
        session, fetch = self._wake(self._options._replace(role="worker"), None), fetcher.fetch
        if not isinstance(session, Recording):
            return

        @unseen
        def timed(indexes: Any) -> Any:
            session.mark_in_worker(fmt.FETCH)
            try:
                return fetch(indexes)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                session.mark_in_worker(fmt.FETCHED)

        fetcher.fetch = timed


def _worker() -> Any:
    return sys.modules["torch"].utils.data.get_worker_info()


def _worker_files(folder: str) -> int:
    try:
        return sum(name.startswith(fmt.WORKER_PREFIX) for name in os.listdir(folder))
    except OSError:
        return MAX_WORKER_FILES
