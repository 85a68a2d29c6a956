"""A shadow of the file system, kept by Python: changes go to scratch space, and are read back from there."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from typing import Any

from stepwatch._experiments.tune.guards.real_files import (
    HALF_COPIED,
    copy_whole,
    failure,
    is_link,
    is_real_folder,
    make_folders,
    real,
    replace,
    status_of,
)
from stepwatch._experiments.tune.guards.sightings import Sightings

GONE = ".stepwatch-gone"
SYSTEM = ("/dev/", "/proc/", "/sys/")


class Shadow:
    """Its state is all in files, so that the job's processes share it."""

    def __init__(self, scratch: str, unguarded: str = "") -> None:
        self.scratch = os.path.join(os.path.realpath(scratch), "")
        self._upper, self._gone = self.scratch + "files", self.scratch + "gone"
        self._journal = self.scratch + "journal"  # grows with each change, which empties every process's cache
        self._unguarded = unguarded
        self.sightings = Sightings(self.scratch, unguarded)
        self._version = -1
        self._unchanged: set[str] = set()
        self._folders: dict[str, tuple[str, bool] | None] = {}
        self._note_change()

    def is_unchanged(self, path: str) -> bool:
        """A quick yes for most reads. Resolving every path in full would slow a script enough to skew its timings."""
        version = real.stat(self._journal).st_size
        if version != self._version or len(self._unchanged) + len(self._folders) > 100_000:
            self._version, self._folders, self._unchanged = version, {}, set()
        if path in self._unchanged:
            return True
        folder, name = os.path.split(path)
        key = folder if folder.startswith(os.sep) else os.path.join(real.getcwd(), folder)
        if key not in self._folders:
            found = self.locate(key)
            moved = found is None or self.shown(found) != found or self.is_own(key) or self.is_gone(found)
            self._folders[key] = None if found is None or moved else (found, self.is_touched(found))
        state = self._folders[key]
        if state is None or name in ("", ".", ".."):
            return False
        found = os.path.join(state[0], name)
        if is_link(found):  # what it leads to may have changed
            return False
        self.sightings.note(found)
        if state[1]:  # another process may be about to write here, so the answer is not kept
            return status_of(self.upper(found)) is None and status_of(self._marker(found)) is None
        if key is folder:
            self._unchanged.add(path)
        return True

    def diverted_files(self) -> Iterator[tuple[str, str]]:
        """Where each one is, and where the script meant it to be."""
        for folder, _, names in os.walk(self._upper):
            for copy in (os.path.join(folder, name) for name in names if not name.endswith(HALF_COPIED)):
                yield copy, self._virtual(copy)

    def new_names(self) -> set[str]:
        """Of the files and folders that exist only here, without their extensions."""
        return {
            name.partition(".")[0]
            for folder, folders, files in os.walk(self._upper)
            for name in folders + files
            if status_of(self._virtual(os.path.join(folder, name))) is None
        }

    def _note_change(self) -> None:
        with real.builtin_open(self._journal, "ab") as journal:
            journal.write(b".")

    def locate(self, path: Any, follow: bool = True, dir_fd: int | None = None, depth: int = 0) -> str | None:
        """The absolute name without links, or None for what needs no diverting."""
        if path is None or isinstance(path, int):
            return None
        name = os.fsdecode(path)
        if not name or depth > 40:
            return None
        base = (
            real.readlink(f"/proc/self/fd/{dir_fd}")
            if dir_fd is not None and not os.path.isabs(name)
            else real.getcwd()
        )
        name = os.path.join(base, name)
        if name.startswith(self._upper + os.sep):
            name = self._virtual(name)
        if self.is_free(os.path.normpath(name)) and not name.startswith(self.scratch):
            return None
        drive, rest = os.path.splitdrive(name)
        current, parts = (
            drive + os.sep,
            [part for part in rest.replace(os.altsep or os.sep, os.sep).split(os.sep) if part not in ("", ".")],
        )
        for index, part in enumerate(parts):
            current = os.path.dirname(current) if part == ".." else os.path.join(current, part)
            shown = current if self.is_free(current) else self.shown(current)
            status = status_of(shown) if follow or index < len(parts) - 1 else None
            if status is not None and stat.S_ISLNK(status.st_mode):
                target = os.path.join(os.path.dirname(current), real.readlink(shown), *parts[index + 1 :])
                return self.locate(target, follow, None, depth + 1)
        return None if self.is_free(current) else current

    def is_own(self, name: str) -> bool:
        return (name + os.sep).startswith((self._upper + os.sep, self._gone))

    def is_free(self, name: str) -> bool:
        """Devices, shared memory and the scratch space itself. Files that users keep in /dev/shm are not free."""
        kept = name.startswith("/dev/shm/") and not name.startswith(
            ("/dev/shm/torch_", "/dev/shm/pym", "/dev/shm/sem.", "/dev/shm/nccl")
        )
        return (name + os.sep).startswith((self.scratch, *SYSTEM)) and not kept or name == os.devnull

    def upper(self, name: str) -> str:
        drive, rest = os.path.splitdrive(name)
        return (self._upper + (os.sep + drive[:1] if drive else "") + rest).rstrip(os.sep)

    def _virtual(self, upper: str) -> str:
        rest = upper[len(self._upper) :]
        return rest if os.name == "posix" else f"{rest[1]}:{rest[2:]}"

    def _marker(self, name: str) -> str:
        return self._gone + self.upper(name)[len(self._upper) :] + GONE

    def is_gone(self, name: str) -> bool:
        """Whether the real file, or a folder above it, has been deleted in this view."""
        if status_of(self._gone) is None:
            return False
        while (parent := os.path.dirname(name)) != name:
            if status_of(self._marker(name)) is not None:
                return True
            name = parent
        return False

    def shown(self, name: str) -> str:
        """Where to read it from."""
        status, gone = status_of(self.upper(name)), self.is_gone(name)
        if status is None:
            return self.upper(name) if gone else name
        return name if stat.S_ISDIR(status.st_mode) and not gone and is_real_folder(name) else self.upper(name)

    def exists(self, name: str) -> bool:
        return status_of(self.shown(name)) is not None

    def is_folder(self, name: str) -> bool:
        return is_real_folder(self.shown(name))

    def writable(self, name: str, keep: bool) -> str:
        """Where to write it. With `keep`, what it holds is copied there first."""
        source, status = self.shown(name), status_of(self.shown(name))
        if status is not None and not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            if not stat.S_ISDIR(status.st_mode):
                return source  # a pipe or a socket holds nothing to lose
            make_folders(self.upper(name))
            self._note_change()
            return self.upper(name)
        if not self.is_folder(os.path.dirname(name)):
            raise failure(errno.ENOENT, name)
        self.sightings.note(name)
        if status_of(self.upper(name)) is None:
            make_folders(os.path.dirname(self.upper(name)))
            self._note_change()
        if status is not None and source == name:
            copy_whole(name, self.upper(name), keep)
        return self.upper(name)

    def names(self, name: str) -> list[str]:
        found = set(real.listdir(self.shown(name)))
        found.update(real.listdir(self.upper(name)) if is_real_folder(self.upper(name)) else [])
        whole = (entry for entry in found if not entry.endswith(HALF_COPIED))
        return sorted(entry for entry in whole if self.exists(os.path.join(name, entry)))

    def is_touched(self, name: str) -> bool:
        return (
            status_of(self.upper(name)) is not None
            or status_of(self._marker(name).removesuffix(GONE)) is not None
            or self.is_gone(name)
        )

    def delete(self, name: str) -> None:
        if not self.exists(name):
            raise failure(errno.ENOENT, name)
        self._refuse_to_unlink(name)
        if status_of(self.upper(name)) is not None:
            (real.rmdir if is_real_folder(self.upper(name)) else real.unlink)(self.upper(name))
        make_folders(os.path.dirname(self._marker(name)))
        real.close(real.open(self._marker(name), os.O_CREAT | os.O_WRONLY))
        self._note_change()

    def _refuse_to_unlink(self, name: str) -> None:
        """A real link would stay, and a native write to its name would then destroy the file that it leads to."""
        status = status_of(name)
        if status is None or not name.startswith(self._unguarded):
            return
        if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1):
            raise PermissionError(errno.EPERM, "stepwatch tune cannot safely let a trial run replace a link", name)

    def move(self, source: str, target: str) -> None:
        if source == target:
            return
        self._refuse_to_unlink(target)
        if self.is_folder(source):
            make_folders(self.writable(target, False))
            for entry in self.names(source):
                self.move(os.path.join(source, entry), os.path.join(target, entry))
        elif self.exists(source):
            replace(self.writable(source, True), self.writable(target, False))
            if not self.exists(source):
                return
        self.delete(source)
