"""Reads one process's recording, up to its last whole chunk."""

from __future__ import annotations

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepwatch import _format as fmt
from stepwatch._errors import InputError

MAX_CHUNK_BYTES = 1 << 28
Note = dict[str, Any]


@dataclass(eq=False)
class Recording:
    path: Path
    marks: np.ndarray  # one row for each column of the table
    events: np.ndarray
    samples: np.ndarray
    notes: defaultdict[str, list[Note]]
    notices: list[str] = field(default_factory=list)

    def last(self, kind: str) -> Note:
        return self.notes[kind][-1] if self.notes[kind] else {}


def recordings_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{fmt.SUFFIX}"))


def exit_code_in(folder: Path) -> int | None:
    """The job's exit code, or minus its signal, if the launcher saw it fail."""
    try:
        return int((folder / fmt.EXIT_CODE_FILE).read_text())
    except (OSError, ValueError):
        return None


def read_recording(path: Path) -> Recording:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot read {path}: it is not a regular file.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    _check_header(path, data)
    notes: defaultdict[str, list[Note]] = defaultdict(list)
    tables: dict[bytes, list[np.ndarray]] = {table: [] for table in fmt.COLUMNS}
    notices, position = [], fmt.FILE_HEADER.size
    while position < len(data):
        try:
            table, raw, end = _chunk(data, position)
            if table == fmt.NOTES:
                for note in _notes(raw):
                    notes[note["note"]].append(note)
            else:
                tables[table].append(np.frombuffer(raw, np.uint8).reshape(fmt.COLUMNS[table], 8, -1))
        except (ValueError, KeyError, zlib.error, msgspec.DecodeError):
            notices.append(f"The last {len(data) - position:,} bytes of {path.name} are cut off or damaged: skipped.")
            break
        position = end
    if not notes["process"] or not tables[fmt.MARKS]:
        raise InputError(f"cannot read {path}: it is damaged, or was cut off before anything had been recorded.")
    marks, events, samples = (_columns(tables[table], fmt.COLUMNS[table]) for table in fmt.COLUMNS)
    return Recording(path, marks, events, samples, notes, notices)


def _check_header(path: Path, data: bytes) -> None:
    if len(data) < fmt.FILE_HEADER.size or not data.startswith(fmt.MAGIC):
        raise InputError(f"cannot read {path}: it is not a stepwatch recording, or its start is damaged.")
    version = fmt.FILE_HEADER.unpack_from(data)[1]
    if version > fmt.VERSION:
        raise InputError(
            f"cannot read {path}: it uses format {version}, and this release reads up to {fmt.VERSION}. "
            "Upgrade stepwatch."
        )


def _chunk(data: bytes, position: int) -> tuple[bytes, bytes, int]:
    start = position + fmt.CHUNK_HEADER.size
    if start > len(data):
        raise ValueError
    table, length, checksum = fmt.CHUNK_HEADER.unpack_from(data, position)
    payload = data[start : start + length]
    if len(payload) < length or zlib.crc32(payload) != checksum:
        raise ValueError
    inflater = zlib.decompressobj()
    raw = inflater.decompress(payload, MAX_CHUNK_BYTES)
    if not inflater.eof:
        raise ValueError
    return table, raw, start + length


def _notes(raw: bytes) -> list[Note]:
    try:
        return msgspec.json.decode(raw, type=list[Note])
    except msgspec.DecodeError:
        import json  # it also takes the lone surrogates that stand for a path's undecodable bytes

        return list(json.loads(raw))


def _columns(chunks: list[np.ndarray], count: int) -> np.ndarray:
    rows = np.empty((count, sum(chunk.shape[2] for chunk in chunks), 8), np.uint8)
    position = 0
    for chunk in chunks:
        for byte in range(8):
            rows[:, position : position + chunk.shape[2], byte] = chunk[:, byte]
        position += chunk.shape[2]
    columns = rows.view("<i8")[..., 0]
    if np.any(columns[0, 1:] < columns[0, :-1]):  # a line can be marked from inside a hook
        columns = columns[:, np.argsort(columns[0], kind="stable")]
    return columns
