"""Makes all but a few folders read-only for this process and whatever it starts, with Linux's Landlock."""

from __future__ import annotations

import ctypes
import os
import struct
from pathlib import Path

from stepwatch._experiments.tune.guards.mounts import checked

CREATE_RULESET = 444
ADD_RULE = 445
RESTRICT_SELF = 446
ASK_VERSION = 1
RULE_PATH_BENEATH = 1
PR_SET_NO_NEW_PRIVS = 38

WRITE_FILE = 1 << 1
REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))  # of each type of file
MOVE_BETWEEN_FOLDERS = 1 << 13  # from version 2. Before it, that is always refused
TRUNCATE = 1 << 14  # from version 3 (Linux 6.2). Before it, truncate() is always allowed
VERSION_WITH_TRUNCATE = 3


def version() -> int:
    """0 where the kernel lacks Landlock, or a container forbids it."""
    return max(_call(CREATE_RULESET, None, 0, ASK_VERSION), 0)


def restrict_writing_to(scratch: Path) -> None:
    """And to devices, /proc and shared memory, which GPUs and loader workers need."""
    changes = WRITE_FILE | REMOVE_AND_MAKE
    if version() >= 2:
        changes |= MOVE_BETWEEN_FOLDERS
    if version() >= VERSION_WITH_TRUNCATE:
        changes |= TRUNCATE
    ruleset = checked(_call(CREATE_RULESET, struct.pack("=Q", changes), 8, 0), "Landlock")
    for folder in filter(os.path.isdir, (str(scratch), "/dev/shm")):
        _allow(ruleset, folder, changes)
    for folder in ("/dev", "/proc"):
        _allow(ruleset, folder, changes & (WRITE_FILE | TRUNCATE))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    checked(prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))), "Landlock")
    checked(_call(RESTRICT_SELF, ruleset, 0), "Landlock")
    os.close(ruleset)


def _allow(ruleset: int, folder: str, rights: int) -> None:
    descriptor = os.open(folder, os.O_PATH)
    try:
        checked(_call(ADD_RULE, ruleset, RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0), folder)
    finally:
        os.close(descriptor)


def _call(*arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return ctypes.CDLL(None, use_errno=True).syscall(*words)
