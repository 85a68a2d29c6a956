"""Finds why a program failed, in what it printed."""

from __future__ import annotations

import re

LONGEST_CAUSE = 300
RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
FRAME = re.compile(r'\s+File ".*", line \d+')
# What Python prints of an exception that it has dropped, as it often does while it shuts down after the real one.
IGNORED = ("Exception ignored", "Error in atexit")


def cause_in(output: str) -> str:
    """The first line of the last exception. torch adds lines of hints below it, so the very last line will not do."""
    lines = [RANK_PREFIX.sub("", line) for line in output.splitlines() if line.strip()]
    cause = None
    in_traceback = ignored = False
    for line in lines:
        if line.startswith(IGNORED):
            ignored = True
        elif FRAME.match(line):
            in_traceback = True
        elif in_traceback and line[:1].strip():
            cause = cause if ignored else line
            in_traceback = ignored = False
        elif "what():" in line:  # an exception of C++ that nothing caught
            cause = line.partition("what():")[2]
    return (cause or (lines[-1] if lines else "")).strip()[:LONGEST_CAUSE]
