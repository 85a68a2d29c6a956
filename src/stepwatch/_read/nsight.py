"""Reads an Nsight Systems SQLite export. Its tables of environment variables are never opened."""

from __future__ import annotations

import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from stepwatch._errors import InputError
from stepwatch._read import files
from stepwatch._read.trace import CALL, COPY, FILL, FRAME, KERNEL, OPERATOR, WORK, Numbering, Trace, joined

DIRECTIONS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 10: "PtoP"}
MEMORY = {0: "Pageable", 1: "Pinned"}
ACTIVITY = "CUPTI_ACTIVITY_KIND_"


def read_nsight(path: Path, progress: files.Progress | None = None) -> Trace:
    notices: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        database = path
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        if packed:
            database = Path(folder, "export.sqlite")
            with database.open("wb") as unpacked:
                unpacked.writelines(files.blocks(path, notices, progress))
        try:
            with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
                trace = _Export(connection).read(path.name)
        except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"cannot read {path}: the database is damaged, or no Nsight export ({error}).") from None
    if not len(trace.work):
        raise InputError(f"cannot read {path}: it holds no CUDA activity. Record with: nsys profile --trace=cuda,nvtx")
    trace.notices += notices
    return trace


class _Export:
    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.text_factory = lambda data: data.decode(errors="replace")
        self._connection = connection
        # Only plain tables: a view could make a query run for ever.
        self._tables = {name for (name,) in connection.execute("select name from sqlite_master where type = 'table'")}
        self._strings = dict(self._rows("StringIds", "id", "value"))
        self._texts, self._threads, self._processes, self._devices = (Numbering() for _ in range(4))
        self._texts[""] = 0

    def read(self, name: str) -> Trace:
        work, calls, operators = self._work(), self._calls(), self._operators()
        origin = int(work["start"].min()) if len(work) else 0
        for rows in (work, calls, operators):
            rows["start"] -= origin
            rows["end"] -= origin
            if len(rows) and max(np.abs(rows["start"]).max(), np.abs(rows["end"]).max()) > 1e15:
                raise ValueError("impossible times")
        processes = np.array([self._processes[int(thread) >> 24] for thread in self._threads], int)
        device = next((row[0] for row in self._rows("TARGET_INFO_GPU", "name")), "a GPU")
        return Trace(
            name,
            list(map(str, self._texts)),
            processes,
            work,
            calls,
            operators,
            joined(FRAME, []),
            device_name=str(device),
        )

    def _rows(self, table: str, *columns: str) -> list[Any]:
        if table not in self._tables:
            return []
        present = {row[1] for row in self._connection.execute(f"pragma table_info({table})")}
        chosen = ", ".join(f'"{column}"' if column in present else "null" for column in columns)
        return self._connection.execute(f"select {chosen} from {table}").fetchall()

    def _link(self, global_id: int | None, correlation: int | None) -> int:
        """Correlation numbers are unique only within a process."""
        return -1 if correlation is None else self._processes[int(global_id or 0) >> 24] << 40 | correlation

    def _work(self) -> np.ndarray:
        shared, rows = ("start", "end", "deviceId", "globalPid", "correlationId"), []
        named: list[Any] = [
            (KERNEL, self._strings.get(name, "kernel"), 0, *rest)
            for name, *rest in self._rows(ACTIVITY + "KERNEL", "shortName", *shared)
        ]
        for direction, source, target, size, *rest in self._rows(
            ACTIVITY + "MEMCPY", "copyKind", "srcKind", "dstKind", "bytes", *shared
        ):
            ends = " -> ".join(MEMORY.get(memory, "Device") for memory in (source, target))
            named.append((COPY, f"Memcpy {DIRECTIONS.get(direction, '')} ({ends})", size or 0, *rest))
        named += [(FILL, "Memset", 0, *rest) for rest in self._rows(ACTIVITY + "MEMSET", *shared)]
        for kind, name, size, start, end, device, process, correlation in named:
            rows.append(
                (start, end, self._texts[name], kind, self._devices[device], self._link(process, correlation), size)
            )
        return joined(WORK, [np.array(rows, WORK)])

    def _calls(self) -> np.ndarray:
        names = {number: re.sub(r"_v\d+$", "", str(name)) for number, name in self._strings.items()}
        found = self._rows(ACTIVITY + "RUNTIME", "start", "end", "nameId", "globalTid", "correlationId")
        rows = [
            (a, b, self._texts[names.get(name, "")], self._threads[thread], self._link(thread, link))
            for a, b, name, thread, link in found
        ]
        return joined(CALL, [np.array(rows, CALL)])

    def _operators(self) -> np.ndarray:
        rows = []
        for start, end, text, text_id, thread in self._rows(
            "NVTX_EVENTS", "start", "end", "text", "textId", "globalTid"
        ):
            if end is not None and thread is not None:
                label = str(text or self._strings.get(text_id, ""))
                sequence, shapes = (
                    re.search(r", seq = (\d{1,18})", label),
                    re.search(r", sizes = (\[.*?\]\]|\[\])", label),
                )
                name = self._texts[re.split(r", (?:seq|op_id|sizes) = ", label)[0]]
                rows.append(
                    (
                        start,
                        end,
                        name,
                        self._threads[thread],
                        self._texts[shapes[1] if shapes else ""],
                        0,
                        0,
                        int(sequence[1]) if sequence else -1,
                    )
                )
        return joined(OPERATOR, [np.array(rows, OPERATOR)])
