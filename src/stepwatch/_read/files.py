"""Opens an input file, compressed or not, and tells its kind from its content."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from stepwatch import _format as fmt
from stepwatch._errors import InputError

BLOCK_BYTES = 1 << 21
MAX_BYTES = 32 << 30
MAX_RATIO = 300  # real traces shrink about 30 times
RECORDING, KINETO, NSIGHT, TEXT = "recording", "kineto", "nsight", "text"
FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"NVIDIA Tegra": "an Nsight report. Export it first: nsys export --type sqlite FILE",
}
Progress = Callable[[int], None]


def blocks(path: Path, notices: list[str], progress: Progress | None = None) -> Iterator[bytes]:
    """The file's content, unpacked. A compressed file that is cut off gives what it has."""
    try:
        with path.open("rb") as raw:
            packed = raw.peek(2)[:2] == b"\x1f\x8b"
            stream, total, done, parts = gzip.GzipFile(fileobj=raw) if packed else raw, 0, 0, []
            try:
                while part := stream.read1(BLOCK_BYTES):
                    parts.append(part)
                    total += len(part)
                    if total > MAX_BYTES or (packed and total > 16 * BLOCK_BYTES and total > MAX_RATIO * raw.tell()):
                        limit = f"{MAX_BYTES >> 30} GiB" if total > MAX_BYTES else f"{MAX_RATIO} times its size"
                        raise InputError(f"cannot read {path}: it unpacks to more than {limit}.")
                    if total - done >= BLOCK_BYTES:
                        yield b"".join(parts)
                        parts, done = [], total
                        if progress:
                            progress(raw.tell())
            except (EOFError, zlib.error, gzip.BadGzipFile):
                notices.append(
                    f"{path.name} is cut off or damaged after {total:,} unpacked bytes. The rest is skipped."
                )
            if parts:
                yield b"".join(parts)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def as_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if data[1:200:2].count(0) > 20:
        return data.decode("utf-16-le", "replace")
    return data.decode("utf-8-sig", "replace")


def kind_of(path: Path) -> str:
    if path.exists() and not path.is_file():
        raise InputError(f"cannot read {path}: it is not a regular file.")
    head = next(blocks(path, []), b"")[:65536]
    if head.startswith(fmt.MAGIC) or path.suffix == fmt.SUFFIX:
        return RECORDING
    if head.startswith(b"SQLite format 3\0"):
        return NSIGHT
    for magic, what in FOREIGN.items():
        if head.startswith(magic):
            raise InputError(f"cannot read {path}: it is {what}.")
    if not head.strip():
        raise InputError(f"cannot read {path}: it is empty.")
    return KINETO if re.match(r"\s*(\{|\[\s*[\[{\]])", as_text(head)) else TEXT
