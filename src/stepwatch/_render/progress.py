"""A progress bar on a terminal, once work has taken a moment."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

PATIENCE_S = 0.5


@contextmanager
def bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share of the work that is done."""
    started = time.monotonic()
    shown: list[Any] = []

    def advance(share: float) -> None:
        if not shown and sys.stderr.isatty() and time.monotonic() - started > PATIENCE_S:
            from rich.console import Console
            from rich.progress import Progress

            # No thread of its own: the caller may be about to fork.
            display = Progress(
                console=Console(stderr=True),
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            shown.extend([stack.enter_context(display), display.add_task(label, total=1)])
        if shown:
            shown[0].update(shown[1], completed=share, refresh=True)

    with ExitStack() as stack:
        yield advance
