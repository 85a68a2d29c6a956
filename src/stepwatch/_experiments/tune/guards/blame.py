"""Tells a failure that the guard has caused from one of the script's own."""

from __future__ import annotations

import os
import re

from stepwatch._experiments.tune.guards.choice import NOT_ENTERED, Guard
from stepwatch._experiments.tune.guards.shadow import Shadow

# How the system, sqlite and the diversion word a write that a guard has stopped.
REFUSED = re.compile(
    "Permission denied|Operation not permitted|Read-only file system|cross-device link|resource busy|Value too large"
    "|No space left|readonly database|unable to open database|authoriz|stepwatch tune"
)
MISSING = re.compile("No such file|No module named|does not exist|NotFound")
SHARED_MEMORY_FULL = "/torch_"  # torch names its block, and that is as full in a plain run


def guard_caused(guard: Guard, cause: str, output: str) -> bool:
    if cause.startswith(NOT_ENTERED):
        return True
    # A program that the script ran has given its reason further up.
    text = output if "CalledProcessError" in cause else cause
    if REFUSED.search(text) and SHARED_MEMORY_FULL not in text:
        return not _names_a_forbidden_file(cause)
    if guard.diversion is not None and MISSING.search(text):
        made = Shadow(str(guard.scratch.folder)).new_names()
        return not made.isdisjoint(re.findall(r"[\w-]+", text))
    return False


def _names_a_forbidden_file(cause: str) -> bool:
    """One that the user could not write to in a plain run either."""
    for quoted in re.findall(r"'([^']+)'", cause):
        path = quoted if os.path.exists(quoted) else os.path.dirname(quoted)
        if os.path.exists(path) and not os.access(path, os.W_OK):
            return True
    return False
