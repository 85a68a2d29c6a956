"""Appends chunks to one process's recording."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import struct
import sys
import time
import zlib
from operator import sub
from typing import Any

from stepwatch import _format as fmt
from stepwatch._words import printable


def warn(message: str) -> None:
    if sys.__stderr__ is None:  # the job began without stderr, so descriptor 2 may be one of its own files
        return
    # Straight to the descriptor: the script may have replaced or closed sys.stderr.
    with contextlib.suppress(OSError):
        os.write(2, f"stepwatch: {printable(message)}\n".encode(errors="replace"))


def encode(table: bytes, rows: list[Any]) -> bytes:
    if table == fmt.NOTES:
        raw = json.dumps(rows, separators=(",", ":"), default=lambda _: None).encode()
    else:
        data, width = struct.pack(f"<{len(rows)}q", *rows), 8 * fmt.COLUMNS[table]
        # The same byte of every row goes together, so the slowly changing ones compress to nothing.
        raw = b"".join(data[offset::width] for offset in range(width))
    payload = zlib.compress(raw, 1)
    return fmt.CHUNK_HEADER.pack(table, len(payload), zlib.crc32(payload)) + payload


class Writer:
    """Rows are added to plain lists, which is atomic and cheap; `flush` moves them to the disk."""

    def __init__(self, folder: str, stem: str) -> None:
        self.marks: list[int] = []
        self.events: list[int] = []
        self.samples: list[int] = []
        self.notes: list[dict[str, Any]] = []
        self.wanted = False  # launchers and helpers that run none of the user's code leave no file
        self.folder = folder
        self.stem = stem
        self._broken = False
        self._path: str | None = None
        self._marks_taken = 0
        # Two locks, so that the script never waits for a slow disk.
        self._taking, self._writing = _thread.RLock(), _thread.RLock()

    def note(self, note: str, /, **fields: Any) -> None:
        self.notes.append({"note": note, "t": time.perf_counter_ns(), **fields})

    def mark_count(self) -> int:
        with self._taking:
            return (self._marks_taken + len(self.marks)) // fmt.COLUMNS[fmt.MARKS]

    def amend_last_mark(self, flag: int) -> bool:
        with self._taking:
            if self.marks:
                self.marks[-2] |= flag
            return bool(self.marks)

    def last_brief_mark_at(self) -> int:
        """The time of the latest mark if that is a brief one, else 0."""
        last = self.marks[-3:]
        return last[0] if last and last[1] & fmt.BRIEF else 0

    def longest_gap_ns(self, marks: int) -> int | None:
        """Among the latest marks that are not yet written."""
        times = self.marks[-3 * marks :: 3]
        return max(map(sub, times[1:], times), default=None)

    def flush(self) -> None:
        if not self.wanted:
            self.samples.clear()
            del self.notes[100:]
            return
        with self._writing:
            with self._taking:
                marks = _take(self.marks)
                self._marks_taken += len(marks)
            # Notes are taken last and written first, so that no row refers to a node that a cut has lost.
            tables: dict[bytes, list[Any]] = {fmt.EVENTS: self.events, fmt.SAMPLES: self.samples, fmt.NOTES: self.notes}
            taken = [(fmt.MARKS, marks), *((table, _take(rows)) for table, rows in tables.items())]
            if not self._broken:
                self._append(b"".join(encode(table, rows) for table, rows in reversed(taken) if rows))

    def _append(self, data: bytes) -> None:
        try:
            if self._path is None:
                self._path = self._create()
            # Opened each time: scripts close descriptors that they do not know, and a close publishes data on NFS.
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)), "wb") as file:
                file.write(data)
        except OSError as error:
            self._broken = True
            warn(f"cannot write the recording in {self.folder} ({error.strerror}). The job goes on without it.")

    def _create(self) -> str:
        attempt = 0
        while True:
            path = os.path.join(self.folder, f"{self.stem}{f'-{attempt}' if attempt else ''}{fmt.SUFFIX}")
            try:
                with open(path, "xb") as file:
                    file.write(fmt.FILE_HEADER.pack(fmt.MAGIC, fmt.VERSION))
                return path
            except FileExistsError:
                attempt += 1


def _take(rows: list[Any]) -> list[Any]:
    taken = rows[:]
    del rows[: len(taken)]
    return taken
