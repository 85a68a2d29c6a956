"""Linux's namespaces and mounts."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
MS_RDONLY = 1
MS_REMOUNT = 32
MS_BIND = 4096
MS_REC = 16384
MS_PRIVATE = 1 << 18
# nosuid, nodev and noexec, which have the same bits in statvfs(). A user namespace may not drop them.
RESTRICTIONS = 2 | 4 | 8


def checked(result: int, subject: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), subject)
    return result


def new_namespace() -> None:
    """Give this process mounts of its own, in a user namespace if it lacks the right."""
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    user, group = os.geteuid(), os.getegid()
    if unshare(CLONE_NEWNS) != 0:
        checked(unshare(CLONE_NEWUSER | CLONE_NEWNS), "a user namespace")
        # The user stays who they are, and loses the namespace's rights on starting the script.
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # Without this, our mounts would appear on the whole machine.
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def in_user_namespace() -> bool:
    """Ours, or that of a container in which root is not the machine's."""
    users = Path("/proc/self/uid_map")
    return users.exists() and users.read_text().split() != ["0", "0", str(2**32 - 1)]


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    call = ctypes.CDLL(None, use_errno=True).mount
    words = [os.fsencode(word) for word in (source, target, kind)]
    checked(call(*words, ctypes.c_ulong(flags), os.fsencode(options) or None), target)


def bind(source: str, target: str, with_mounts_below: bool = False) -> None:
    mount(source, target, flags=MS_BIND | (MS_REC if with_mounts_below else 0))


def bind_read_only(source: str, target: str) -> None:
    bind(source, target)
    restrictions = os.statvfs(source).f_flag & RESTRICTIONS
    mount("none", target, flags=MS_REMOUNT | MS_BIND | MS_RDONLY | restrictions)


def overlay(lower: str, upper: str, work: str, target: str, options: str) -> None:
    # By descriptor, since a comma or a colon in a folder's name would be read as a separator.
    folders = {"lowerdir": lower, "upperdir": upper, "workdir": work}
    opened = {role: os.open(folder, os.O_PATH) for role, folder in folders.items()}
    try:
        layers = ",".join(f"{role}=/proc/self/fd/{descriptor}" for role, descriptor in opened.items())
        mount("overlay", target, "overlay", options=f"{layers},{options}")
    finally:
        for descriptor in opened.values():
            os.close(descriptor)


def table() -> dict[str, str]:
    """Each mount point, with the type of the file system that is on top there."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
        found[os.fsdecode(point)] = os.fsdecode(fields[fields.index(b"-") + 1])
    return found


def socket_files() -> set[str]:
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    return {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
