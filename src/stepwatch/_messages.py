"""What stepwatch says on the side: progress, warnings and errors."""

from __future__ import annotations

import contextlib
import sys

from stepwatch._words import printable


def say(*lines: str) -> None:
    """Print on stderr, or not at all. Each argument stays one line of plain text, whatever of the user's it quotes."""
    if sys.stderr is None:  # it was closed, and print() would then use the job's stdout
        return
    with contextlib.suppress(OSError, ValueError):
        print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
