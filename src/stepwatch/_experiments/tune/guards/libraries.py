"""Diverts the common functions that open their files in native code, past Python's own."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from stepwatch._record.imports import after_import

if TYPE_CHECKING:
    from stepwatch._experiments.tune.guards.diversion import Diverter


def divert(diverter: Diverter) -> None:
    after_import("torch", functools.partial(_torch, diverter))
    after_import("safetensors", functools.partial(_safetensors, diverter))
    after_import("tokenizers", functools.partial(_tokenizers, diverter))
    after_import("sqlite3", functools.partial(_sqlite, diverter))
    after_import("subprocess", lambda subprocess: _wrap(subprocess.Popen, "__init__", 10, "cwd", diverter.for_reading))
    after_import("_winapi", functools.partial(_windows_copy, diverter))


def sqlite_file(database: Any) -> str | None:
    """The file that a connection can change, if there is one."""
    name, options = _split_database(database)
    return None if name in ("", ":memory:") or re.search(r"mode=(memory|ro)\b", options or "") else name


def _split_database(database: Any) -> tuple[str, str | None]:
    """Its path, and its options if it is a URI."""
    name = os.fsdecode(database)
    if not name.startswith("file:"):
        return name, None
    name, _, options = re.sub(r"^file:(//[^/]*)?", "", name).partition("?")
    return unquote(name), options


def _wrap(owner: Any, name: str, position: int, keyword: str, move: Callable[[Any], Any]) -> None:
    """Pass one argument through `move`, if it is a path."""
    original = getattr(owner, name, None)
    if original is None:
        return

    def moved(value: Any) -> Any:
        return move(value) if isinstance(value, (str, os.PathLike)) else value

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if position < len(args):
            args = (*args[:position], moved(args[position]), *args[position + 1 :])
        if keyword in kwargs:
            kwargs[keyword] = moved(kwargs[keyword])
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def _windows_copy(diverter: Diverter, winapi: Any) -> None:
    """From Python 3.12, shutil.copy2 and copytree call this."""
    _wrap(winapi, "CopyFile2", 0, "existing_file_name", diverter.for_reading)
    _wrap(winapi, "CopyFile2", 1, "new_file_name", diverter.for_replacing)


def _torch(diverter: Diverter, torch: Any) -> None:
    for owner in (torch, torch.serialization):
        _wrap(owner, "save", 1, "f", diverter.for_replacing)
        _wrap(owner, "load", 0, "f", diverter.for_reading)
    for owner in (torch._C.ScriptModule, torch._C.ScriptFunction):
        for name in ("save", "_save_for_mobile"):
            _wrap(owner, name, 1, "filename", diverter.for_replacing)
    _wrap(torch._C.PyTorchFileWriter, "__init__", 1, "file_name", diverter.for_replacing)
    _wrap(torch._C.PyTorchFileReader, "__init__", 1, "file_name", diverter.for_reading)
    _wrap(torch.autograd.profiler.profile, "export_chrome_trace", 1, "path", diverter.for_replacing)
    _wrap(torch.jit, "load", 0, "f", diverter.for_reading)


def _safetensors(diverter: Diverter, safetensors: Any) -> None:
    _wrap(safetensors, "serialize_file", 1, "filename", diverter.for_replacing)
    _wrap(safetensors, "safe_open", 0, "filename", diverter.for_reading)


def _tokenizers(diverter: Diverter, tokenizers: Any) -> None:
    """Hugging Face's Trainer saves the tokenizer with each checkpoint."""
    tokenizer = tokenizers.Tokenizer
    with contextlib.suppress(TypeError):  # in a version whose classes cannot be changed, it is any native writer
        _wrap(tokenizer, "save", 1, "path", diverter.for_replacing)
        _wrap(tokenizer, "from_file", 0, "path", diverter.for_reading)
        tokenizer.from_file = staticmethod(tokenizer.from_file)
        _wrap(tokenizers.models.Model, "save", 1, "folder", diverter.for_replacing)


def _sqlite(diverter: Diverter, sqlite3: Any) -> None:
    def moved(database: Any) -> Any:
        file, options = _split_database(database)
        if sqlite_file(database) is None:
            if not os.path.isfile(file):  # it is in memory
                return database
            place = diverter.for_reading(file)
        else:
            # Rows that were committed a moment ago may still be in the log beside it.
            if os.path.exists(f"{file}-wal"):
                diverter.for_changing(f"{file}-wal")
            place = diverter.for_changing(file)
        return place if options is None else f"file:{quote(place)}?{options}"

    def refuse_real_files(action: int, name: str | None, *_: Any) -> int:
        """ATTACH and VACUUM INTO name their file in SQL, where it cannot be diverted. A parameter's name is None."""
        if action != sqlite3.SQLITE_ATTACH:
            return sqlite3.SQLITE_OK
        is_safe = name is not None and not diverter.is_real(sqlite_file(name))
        return sqlite3.SQLITE_OK if is_safe else sqlite3.SQLITE_DENY

    def with_authorizer(connect: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(connect)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            connection = connect(*args, **kwargs)
            connection.set_authorizer(refuse_real_files)
            return connection

        return wrapper

    for owner in (sqlite3, sqlite3.dbapi2):
        _wrap(owner, "connect", 0, "database", moved)
        if diverter.is_only_guard:
            owner.connect = with_authorizer(owner.connect)
