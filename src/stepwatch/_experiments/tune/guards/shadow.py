"""A shadow of the file system, kept by Python: changes go to scratch space, and are read back from there."""

from __future__ import annotations

import builtins
import contextlib
import errno
import json
import os
import stat
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

# Taken before any of them is replaced.
real = SimpleNamespace(**vars(os), builtin_open=builtins.open)
GONE = ".stepwatch-gone"
HALF_COPIED = ".stepwatch-copying"
MOST_NEIGHBOURS = 1000
SYSTEM = ("/dev/", "/proc/", "/sys/")


class FileState(NamedTuple):
    size: int
    modified_ns: int
    inode: int


def state_of(path: str) -> FileState | None:
    """None for a folder, and for what does not exist."""
    status = _status(path)
    if status is None or stat.S_ISDIR(status.st_mode):
        return None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ino)


def _status(path: str) -> os.stat_result | None:
    try:
        return real.lstat(path)
    except (OSError, ValueError):
        return None


def _is_folder(path: str) -> bool:
    status = _status(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def _is_link(path: str) -> bool:
    status = _status(path)
    return status is not None and stat.S_ISLNK(status.st_mode)


def failure(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _make_folders(path: str) -> None:
    if _status(path) is None:
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):  # another of the job's processes was quicker
            real.mkdir(path)


def _copy(source: str, target: str, keep: bool = True) -> None:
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


def _replace(source: str, target: str) -> None:
    try:
        real.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # the first version of Landlock refuses a move between folders
            raise
        with contextlib.suppress(FileNotFoundError):
            real.unlink(target)
        _copy(source, target)
        real.unlink(source)


class Shadow:
    """Its state is all in files, so that the job's processes share it."""

    def __init__(self, scratch: str, unguarded: str = "") -> None:
        self.scratch = os.path.join(os.path.realpath(scratch), "")
        self._upper, self._gone = self.scratch + "files", self.scratch + "gone"
        self._journal = self.scratch + "journal"  # grows with each change, which empties every process's cache
        self._seen_file = self.scratch + "seen"  # for the tripwire
        self._unguarded = unguarded
        self._seen: set[str] = set()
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
        if _is_link(found):  # what it leads to may have changed
            return False
        self.note_seen(found)
        if state[1]:  # another process may be about to write here, so the answer is not kept
            return _status(self.upper(found)) is None and _status(self._marker(found)) is None
        if key is folder:
            self._unchanged.add(path)
        return True

    def note_seen(self, name: str) -> None:
        """What the script has read, it may have backed up, and may then overwrite in native code."""
        if name in self._seen or not name.startswith(self._unguarded) or "site-packages" in name:
            return
        self._seen.add(name)
        if state := state_of(name):
            with real.builtin_open(self._seen_file, "ab") as file:
                file.write(json.dumps([name, *state]).encode() + b"\n")

    def note_named(self, path: str) -> None:
        """Another program has been given this path, and may change it or the files beside it."""
        name = self.locate(path)
        if name is None:
            return
        folder = name if _is_folder(name) else os.path.dirname(name)
        if folder not in self._seen:
            self._seen.add(folder)
            with contextlib.suppress(OSError):
                for entry in real.listdir(folder)[:MOST_NEIGHBOURS]:
                    self.note_seen(os.path.join(folder, entry))
        self.note_seen(name)

    def files_seen(self) -> dict[str, FileState]:
        """Each as it was when the run first saw it."""
        found: dict[str, FileState] = {}
        # There may be none, and a kill may have cut the last line.
        with contextlib.suppress(FileNotFoundError, ValueError), real.builtin_open(self._seen_file) as file:
            for name, *state in map(json.loads, file):
                found.setdefault(name, FileState(*state))
        return found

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
            if _status(self._virtual(os.path.join(folder, name))) is None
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
            status = _status(shown) if follow or index < len(parts) - 1 else None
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
        if _status(self._gone) is None:
            return False
        while (parent := os.path.dirname(name)) != name:
            if _status(self._marker(name)) is not None:
                return True
            name = parent
        return False

    def shown(self, name: str) -> str:
        """Where to read it from."""
        status, gone = _status(self.upper(name)), self.is_gone(name)
        if status is None:
            return self.upper(name) if gone else name
        return name if stat.S_ISDIR(status.st_mode) and not gone and _is_folder(name) else self.upper(name)

    def exists(self, name: str) -> bool:
        return _status(self.shown(name)) is not None

    def is_folder(self, name: str) -> bool:
        return _is_folder(self.shown(name))

    def writable(self, name: str, keep: bool) -> str:
        """Where to write it. With `keep`, what it holds is copied there first."""
        source, status = self.shown(name), _status(self.shown(name))
        if status is not None and not stat.S_ISREG(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            if not stat.S_ISDIR(status.st_mode):
                return source  # a pipe or a socket holds nothing to lose
            _make_folders(self.upper(name))
            self._note_change()
            return self.upper(name)
        if not self.is_folder(os.path.dirname(name)):
            raise failure(errno.ENOENT, name)
        self.note_seen(name)
        if _status(self.upper(name)) is None:
            _make_folders(os.path.dirname(self.upper(name)))
            self._note_change()
        if status is not None and source == name:
            _copy(name, self.upper(name), keep)
        return self.upper(name)

    def names(self, name: str) -> list[str]:
        found = set(real.listdir(self.shown(name)))
        found.update(real.listdir(self.upper(name)) if _is_folder(self.upper(name)) else [])
        whole = (entry for entry in found if not entry.endswith(HALF_COPIED))
        return sorted(entry for entry in whole if self.exists(os.path.join(name, entry)))

    def is_touched(self, name: str) -> bool:
        return (
            _status(self.upper(name)) is not None
            or _status(self._marker(name).removesuffix(GONE)) is not None
            or self.is_gone(name)
        )

    def delete(self, name: str) -> None:
        if not self.exists(name):
            raise failure(errno.ENOENT, name)
        self._refuse_to_unlink(name)
        if _status(self.upper(name)) is not None:
            (real.rmdir if _is_folder(self.upper(name)) else real.unlink)(self.upper(name))
        _make_folders(os.path.dirname(self._marker(name)))
        real.close(real.open(self._marker(name), os.O_CREAT | os.O_WRONLY))
        self._note_change()

    def _refuse_to_unlink(self, name: str) -> None:
        """A real link would stay, and a native write to its name would then destroy the file that it leads to."""
        status = _status(name)
        if status is None or not name.startswith(self._unguarded):
            return
        if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1):
            raise PermissionError(errno.EPERM, "stepwatch tune cannot safely let a trial run replace a link", name)

    def move(self, source: str, target: str) -> None:
        if source == target:
            return
        self._refuse_to_unlink(target)
        if self.is_folder(source):
            _make_folders(self.writable(target, False))
            for entry in self.names(source):
                self.move(os.path.join(source, entry), os.path.join(target, entry))
        elif self.exists(source):
            _replace(self.writable(source, True), self.writable(target, False))
            if not self.exists(source):
                return
        self.delete(source)
