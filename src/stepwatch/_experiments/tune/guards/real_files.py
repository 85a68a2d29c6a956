"""The files as they really are, in a process whose file functions have been diverted."""

from __future__ import annotations

import builtins
import contextlib
import errno
import os
import stat
from types import SimpleNamespace

# Taken before any of them is replaced.
real = SimpleNamespace(**vars(os), builtin_open=builtins.open)
HALF_COPIED = ".stepwatch-copying"


def status_of(path: str) -> os.stat_result | None:
    try:
        return real.lstat(path)
    except (OSError, ValueError):
        return None


def is_real_folder(path: str) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_link(path: str) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISLNK(status.st_mode)


def failure(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def make_folders(path: str) -> None:
    if status_of(path) is None:
        make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):  # another of the job's processes was quicker
            real.mkdir(path)


def copy_whole(source: str, target: str, keep: bool = True) -> None:
    """Other processes never see it half made. If one of them is quicker, its copy stands, since it may be in use."""
    status = real.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        with contextlib.suppress(FileExistsError):
            real.symlink(real.readlink(source), target)
        return
    partial = os.path.join(os.path.dirname(target), os.urandom(8).hex() + HALF_COPIED)
    try:
        with real.builtin_open(source, "rb") as old, real.builtin_open(partial, "wb") as new:
            while keep and (block := old.read(1 << 20)):
                new.write(block)
        real.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        real.chmod(partial, stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
        with contextlib.suppress(FileExistsError):
            real.link(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            real.unlink(partial)


def replace(source: str, target: str) -> None:
    try:
        real.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # the first version of Landlock refuses a move between folders
            raise
        with contextlib.suppress(FileNotFoundError):
            real.unlink(target)
        copy_whole(source, target)
        real.unlink(source)
