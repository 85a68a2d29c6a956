"""Sends Python's file functions through the overlay, and refuses changes that get past them."""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from stepwatch._experiments.tune.overlay import Overlay, failure, real
from stepwatch._record.imports import after_import

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit event → the positions of the paths that it changes, each with that of its folder's descriptor.
CHANGING_EVENTS: dict[str, tuple[tuple[int, int | None], ...]] = {
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.rename": ((0, 2), (1, 3)),
    "os.truncate": ((0, None),),
    "sqlite3.connect": ((0, None),),
}


class _Entry:
    """What os.scandir gives, for a folder that the overlay has changed."""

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


class Guard:
    def __init__(self, scratch: str) -> None:
        self.view = Overlay(scratch)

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
        after_import("torch", self._divert_torch)
        after_import("sqlite3", self._divert_sqlite)
        after_import("safetensors", self._divert_safetensors)
        sys.addaudithook(self._audit)

    def _for_writing(self, path: Any, keep: bool, exclusive: bool = False, dir_fd: int | None = None) -> Any:
        name = self.view.locate(path, dir_fd=dir_fd)
        if name and exclusive and self.view.exists(name):
            raise failure(errno.EEXIST, name)
        return self.view.writable(name, keep) if name else path

    def _for_reading(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
        if dir_fd is None and isinstance(path, (str, os.PathLike)) and self.view.is_unchanged(os.fsdecode(path)):
            return path
        name = self.view.locate(path, follow, dir_fd)
        return (
            self.view.shown(name)
            if name and (self.view.shown(name) != name or self.view.is_touched(os.path.dirname(name)))
            else path
        )

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("opener"):  # an opener calls os.open by itself
            file = (
                self._for_writing(file, "w" not in mode, "x" in mode)
                if set(mode) & set("wax+")
                else self._for_reading(file)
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
            path = self._for_reading(path, dir_fd=dir_fd)
        return real.open(path, flags, mode, dir_fd=dir_fd)

    def _reader(self, function: str) -> Callable[..., Any]:
        def read(path: Any, *args: Any, **kwargs: Any) -> Any:
            follow = function not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True)
            return getattr(real, function)(self._for_reading(path, follow, kwargs.get("dir_fd")), *args, **kwargs)

        return read

    def _changer(self, function: str) -> Callable[..., Any]:
        def change(path: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(real, function)(self._for_writing(path, True, dir_fd=kwargs.get("dir_fd")), *args, **kwargs)

        return change

    def _maker(self, function: str) -> Callable[..., Any]:
        def make(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
            name = self.view.locate(dst, False, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))
            if name and self.view.exists(name):
                raise failure(errno.EEXIST, name)
            # A hard link to the real file would let later writes reach it.
            source = self._for_writing(src, True) if function == "link" else src
            getattr(real, function)(source, self.view.writable(name, False) if name else dst, *args, **kwargs)

        return make

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        name = self.view.locate(path, False, dir_fd)
        if name and self.view.exists(name):
            raise failure(errno.EEXIST, name)
        real.mkdir(self.view.writable(name, False) if name else path, mode, dir_fd=dir_fd)

    def _unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        name = self.view.locate(path, False, dir_fd)
        if name and self.view.is_folder(name):
            raise failure(errno.EISDIR, name)
        if name:
            self.view.delete(name)
        else:
            real.unlink(path, dir_fd=dir_fd)

    def _rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        name = self.view.locate(path, False, dir_fd)
        if name and self.view.names(name):
            raise failure(errno.ENOTEMPTY, name)
        if name:
            self.view.delete(name)
        else:
            real.rmdir(path, dir_fd=dir_fd)

    def _rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        source, target = self.view.locate(src, False, src_dir_fd), self.view.locate(dst, False, dst_dir_fd)
        if source and target:
            self.view.move(source, target)
        elif source:
            raise failure(errno.EXDEV, source)  # shutil.move then copies, and deletes
        else:
            real.replace(
                src, self.view.writable(target, False) if target else dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd
            )

    def _listdir(self, path: Any = ".") -> list[Any]:
        name = self.view.locate(path)
        if not name or not self.view.is_touched(name):
            return real.listdir(self._for_reading(path))
        return [os.fsencode(entry) if isinstance(os.fspath(path), bytes) else entry for entry in self.view.names(name)]

    def _scandir(self, path: Any = ".") -> Any:
        name = self.view.locate(path)
        if not name or not self.view.is_touched(name):
            return real.scandir(path)
        return _Entries([_Entry(os.fspath(path), entry) for entry in self._listdir(path)])

    def _divert(self, owner: Any, name: str, position: int, keyword: str, keep: bool | None) -> None:
        """For a function that opens its file in native code. `keep` is None if it only reads."""
        original = getattr(owner, name, None)

        def moved(path: Any) -> Any:
            if not isinstance(path, (str, os.PathLike)) or (name == "connect" and _sqlite_file(path) is None):
                return path
            if name == "connect" and str(path).startswith("file:"):
                return f"file:{self._for_writing(_sqlite_file(path), True)}?{str(path).partition('?')[2]}"
            return self._for_reading(path) if keep is None else self._for_writing(path, keep)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            args = tuple(moved(value) if index == position else value for index, value in enumerate(args))
            return original(*args, **{key: moved(value) if key == keyword else value for key, value in kwargs.items()})  # type: ignore[misc]

        if original is not None:
            setattr(owner, name, functools.wraps(original)(wrapper))

    def _divert_torch(self, torch: Any) -> None:
        for owner in (torch, torch.serialization):
            self._divert(owner, "save", 1, "f", keep=False)
            self._divert(owner, "load", 0, "f", keep=None)
        for owner in (torch._C.ScriptModule, torch._C.ScriptFunction):
            for name in ("save", "_save_for_mobile"):
                self._divert(owner, name, 1, "filename", keep=False)
        self._divert(torch._C.PyTorchFileWriter, "__init__", 1, "file_name", keep=False)
        self._divert(torch.jit, "load", 0, "f", keep=None)

    def _divert_sqlite(self, sqlite3: Any) -> None:
        for owner in (sqlite3, sqlite3.dbapi2):
            self._divert(owner, "connect", 0, "database", keep=True)

    def _divert_safetensors(self, safetensors: Any) -> None:
        self._divert(safetensors, "serialize_file", 1, "filename", keep=False)
        self._divert(safetensors, "safe_open", 0, "filename", keep=None)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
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
            if (
                self.view.is_own(name)
                or "__pycache__" in name
                or (event == "sqlite3.connect" and _sqlite_file(path) is None)
            ):
                continue
            target = self.view.locate(_sqlite_file(path) if event == "sqlite3.connect" else path, follow=folder is None)
            if target and _is_file_or_folder(target) and not self.view.is_own(_sqlite_file(path) or ""):
                raise PermissionError(errno.EPERM, "stepwatch tune does not let a trial run change your files", name)


def _sqlite_file(database: Any) -> str | None:
    """The file that a connection can change, if there is one."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        name, _, options = re.sub(r"^file:(//[^/]*)?", "", name).partition("?")
        name = "" if re.search(r"mode=(memory|ro)\b", options) else unquote(name)
    return None if name in ("", ":memory:") else name


def _is_file_or_folder(name: str) -> bool:
    try:
        return real.stat(name).st_mode >> 12 in (4, 8)
    except OSError:
        return True  # it would be created


def _flags(mode: str) -> int:
    access = os.O_RDWR if "+" in mode else os.O_RDONLY if "r" in mode else os.O_WRONLY
    creation = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL}
    return access | sum(flags for letter, flags in creation.items() if letter in mode) | getattr(os, "O_CLOEXEC", 0)
