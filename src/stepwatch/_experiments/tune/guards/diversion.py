"""Sends Python's file functions to the shadow of the files in scratch space, and refuses changes that get past them."""

from __future__ import annotations

import builtins
import errno
import functools
import genericpath
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from stepwatch._experiments.tune.guards import libraries
from stepwatch._experiments.tune.guards.libraries import sqlite_file
from stepwatch._experiments.tune.guards.real_files import failure, real
from stepwatch._experiments.tune.guards.shadow import Shadow

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit event → the positions of the paths that it changes, each with that of its folder's descriptor.
CHANGING_EVENTS: dict[str, tuple[tuple[int, int | None], ...]] = {
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.rename": ((0, 2), (1, 3)),
    "os.truncate": ((0, None),),
    "sqlite3.connect": ((0, None),),
}

# Audit event → the position of the command that it runs.
COMMAND_EVENTS = {"subprocess.Popen": 1, "os.system": 0}
WORD = re.compile(r"""[^\s"';|&<>=]+""")


class _Entry:
    """What os.scandir gives, for a folder that has changes in the shadow."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: Any) -> None:
        return None

    close = __exit__


class Diverter:
    def __init__(self, scratch: str, unguarded: str) -> None:
        self.shadow = Shadow(scratch, unguarded)
        self.is_only_guard = not unguarded

    def install(self) -> None:
        builtins.open = io.open = self._open
        replacements: dict[str, Callable[..., Any]] = {
            **{
                name: self._reader(name)
                for name in ("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr")
            },
            **{name: self._changer(name) for name in ("truncate", "utime", "chmod", "chown", "setxattr")},
            **{name: self._maker(name) for name in ("link", "symlink")},
            **dict.fromkeys(("remove", "unlink"), self._unlink),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **{name: getattr(self, f"_{name}") for name in ("mkdir", "rmdir", "listdir", "scandir")},
            "open": self._os_open,
        }
        for name, replacement in replacements.items():
            if hasattr(os, name):
                setattr(os, name, functools.partial(replacement))  # a partial is not bound when a class keeps it
                if getattr(real, name) in os.supports_follow_symlinks:
                    os.supports_follow_symlinks.add(getattr(os, name))
        if shutil := sys.modules.get("shutil"):  # it chose, on import, to delete by descriptors
            vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])
        if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):  # Python 3.10
            for name in set(vars(accessor)) & set(replacements):
                setattr(accessor, name, io.open if name == "open" else getattr(os, name))
        # On Windows these ask the system directly from Python 3.12. The generic ones ask os.stat.
        for name in ("exists", "lexists", "isdir", "isfile", "islink"):
            setattr(os.path, name, getattr(genericpath, name, getattr(os.path, name)))
        libraries.divert(self)
        sys.addaudithook(self._audit)

    def for_replacing(self, path: Any) -> Any:
        return self._for_writing(path, keep=False)

    def for_changing(self, path: Any) -> Any:
        return self._for_writing(path, keep=True)

    def is_real(self, path: str | None) -> bool:
        return self.shadow.locate(path) is not None

    def _for_writing(self, path: Any, keep: bool, exclusive: bool = False, dir_fd: int | None = None) -> Any:
        name = self.shadow.locate(path, dir_fd=dir_fd)
        if name and exclusive and self.shadow.exists(name):
            raise failure(errno.EEXIST, name)
        return self.shadow.writable(name, keep) if name else path

    def for_reading(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
        if dir_fd is None and isinstance(path, (str, os.PathLike)) and self.shadow.is_unchanged(os.fsdecode(path)):
            return path
        name = self.shadow.locate(path, follow, dir_fd)
        if name is None:
            return path
        self.shadow.sightings.note(name)
        shown = self.shadow.shown(name)
        return shown if shown != name or self.shadow.is_touched(os.path.dirname(name)) else path

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("opener"):  # an opener calls os.open by itself
            file = (
                self._for_writing(file, "w" not in mode, "x" in mode)
                if set(mode) & set("wax+")
                else self.for_reading(file)
            )
            return real.builtin_open(file, mode, *args, **kwargs)
        descriptor = kwargs.pop("opener")(file, _flags(mode))
        return real.builtin_open(descriptor, mode, *args, **kwargs)

    def _os_open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & WRITE_FLAGS:
            path = self._for_writing(
                path, not flags & os.O_TRUNC, bool(flags & os.O_EXCL and flags & os.O_CREAT), dir_fd
            )
        else:
            path = self.for_reading(path, dir_fd=dir_fd)
        return real.open(path, flags, mode, dir_fd=dir_fd)

    def _reader(self, function: str) -> Callable[..., Any]:
        def read(path: Any, *args: Any, **kwargs: Any) -> Any:
            follow = function not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True)
            return getattr(real, function)(self.for_reading(path, follow, kwargs.get("dir_fd")), *args, **kwargs)

        return read

    def _changer(self, function: str) -> Callable[..., Any]:
        def change(path: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(real, function)(self._for_writing(path, True, dir_fd=kwargs.get("dir_fd")), *args, **kwargs)

        return change

    def _maker(self, function: str) -> Callable[..., Any]:
        def make(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
            name = self.shadow.locate(dst, False, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))
            if name and self.shadow.exists(name):
                raise failure(errno.EEXIST, name)
            # A hard link to the real file would let later writes reach it.
            source = self._for_writing(src, True) if function == "link" else src
            getattr(real, function)(source, self.shadow.writable(name, False) if name else dst, *args, **kwargs)

        return make

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        name = self.shadow.locate(path, False, dir_fd)
        if name and self.shadow.exists(name):
            raise failure(errno.EEXIST, name)
        real.mkdir(self.shadow.writable(name, False) if name else path, mode, dir_fd=dir_fd)

    def _unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        name = self.shadow.locate(path, False, dir_fd)
        if name and self.shadow.is_folder(name):
            raise failure(errno.EISDIR, name)
        if name:
            self.shadow.delete(name)
        else:
            real.unlink(path, dir_fd=dir_fd)

    def _rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        name = self.shadow.locate(path, False, dir_fd)
        if name and self.shadow.names(name):
            raise failure(errno.ENOTEMPTY, name)
        if name:
            self.shadow.delete(name)
        else:
            real.rmdir(path, dir_fd=dir_fd)

    def _rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        source, target = self.shadow.locate(src, False, src_dir_fd), self.shadow.locate(dst, False, dst_dir_fd)
        if source and target:
            self.shadow.move(source, target)
        elif source:
            raise failure(errno.EXDEV, source)  # shutil.move then copies, and deletes
        else:
            real.replace(
                src,
                self.shadow.writable(target, False) if target else dst,
                src_dir_fd=src_dir_fd,
                dst_dir_fd=dst_dir_fd,
            )

    def _listdir(self, path: Any = ".") -> list[Any]:
        name = self.shadow.locate(path)
        if not name or not self.shadow.is_touched(name):
            return real.listdir(self.for_reading(path))
        return [
            os.fsencode(entry) if isinstance(os.fspath(path), bytes) else entry for entry in self.shadow.names(name)
        ]

    def _scandir(self, path: Any = ".") -> Any:
        name = self.shadow.locate(path)
        if not name or not self.shadow.is_touched(name):
            return real.scandir(path)
        return _Entries([_Entry(os.fspath(path), entry) for entry in self._listdir(path)])

    def _note_paths_in(self, command: Any) -> None:
        for part in map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command]):
            for word in {part, *WORD.findall(part)}:
                if os.sep in word and (name := self.shadow.locate(os.path.expanduser(word))):
                    self.shadow.sightings.note_with_neighbours(name)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in COMMAND_EVENTS:
            self._note_paths_in(args[COMMAND_EVENTS[event]])
        if event != "open" and event not in CHANGING_EVENTS:
            return
        places = ((0, None),) if event == "open" and args[2] & WRITE_FLAGS else CHANGING_EVENTS.get(event, ())
        for position, folder in places:
            path = args[position]
            if isinstance(path, int) or (
                folder is not None and args[folder] not in (None, -1) and not os.path.isabs(path)
            ):
                continue
            name = os.path.abspath(os.fsdecode(path))
            if self.shadow.is_own(name) or (event == "sqlite3.connect" and sqlite_file(path) is None):
                continue
            target = self.shadow.locate(
                sqlite_file(path) if event == "sqlite3.connect" else path, follow=folder is None
            )
            if target and _is_file_or_folder(target) and not self.shadow.is_own(sqlite_file(path) or ""):
                raise PermissionError(errno.EPERM, "stepwatch tune does not let a trial run change your files", name)


def _is_file_or_folder(name: str) -> bool:
    try:
        return real.stat(name).st_mode >> 12 in (4, 8)
    except OSError:
        return True  # it would be created


def _flags(mode: str) -> int:
    access = os.O_RDWR if "+" in mode else os.O_RDONLY if "r" in mode else os.O_WRONLY
    creation = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL}
    return access | sum(flags for letter, flags in creation.items() if letter in mode) | getattr(os, "O_CLOEXEC", 0)
