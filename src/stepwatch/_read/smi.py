"""Reads nvidia-smi logs: CSV, dmon and the repeated table, also after a spreadsheet has saved them again."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from stepwatch._errors import InputError
from stepwatch._read import files

MAX_BYTES = 512 << 20
TIME_FORMATS = ("%a %b %d %H:%M:%S %Y", "%Y%m%d %H:%M:%S", "%H:%M:%S")
TABLE_GPU = re.compile(r"\|\s+(\d+)\s+(\S.{0,60}?)\s+(?:On|Off|WDDM|TCC)\s*\|")
TABLE_USE = re.compile(r"\|\s*(?:(\d+)MiB\s*/\s*\d+MiB|N/A)\s*\|\s*(?:(\d+)%|N/A|ERR!)\s+\w")
NUMBER = re.compile(r"(\d{1,12}(?:[.,]\d{1,20})?)\s*(?:%|MiB)?")


@dataclass
class Reading:
    gpu: str
    seconds: float | None
    percent: float | None
    megabytes: float | None = None


@dataclass
class GpuLog:
    name: str
    readings: list[Reading] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def read_log(path: Path) -> GpuLog:
    log = GpuLog(path.name)
    parts: list[bytes] = []
    for block in files.blocks(path, log.notices):
        if not parts and not re.search(r"%|utili[sz]ation|\bsm\b|NVIDIA-SMI", files.as_text(block[:65536]), re.I):
            break
        parts.append(block)
        if len(parts) * files.BLOCK_BYTES > MAX_BYTES:
            raise InputError(f"cannot read {path}: a log may have {MAX_BYTES >> 20} MiB at most.")
    lines = [line[:2000].replace("\0", "").replace("\xa0", " ") for line in files.as_text(b"".join(parts)).splitlines()]
    if any("NVIDIA-SMI" in line for line in lines[:50]):
        _table(lines, log)
    elif any(re.match(r'"?#.*\bgpu\b.*\bsm\b', line) for line in lines[:50]):
        _dmon(lines, log)
    else:
        try:
            _csv(path, lines, log)
        except csv.Error as error:
            raise InputError(f"cannot read {path}: {error}.") from None
    if not log.readings:
        raise InputError(
            f"cannot read {path}: it is no recording, profiler trace, Nsight export, "
            "or nvidia-smi log with utilization.gpu."
        )
    return log


def _number(text: str) -> float | None:
    match = NUMBER.fullmatch(text.strip(" '\t"))
    return float(match[1].replace(",", ".")) if match else None


def _time(text: str) -> float | None:
    """Only forms that cannot be misread. Without times, readings are shown in their order."""
    text = text.strip(' "')
    if match := re.match(r"(\d{4})[/-](\d\d?)[/-](\d\d?)[ T](\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)", text):
        try:
            minute = datetime(*map(int, match.groups()[:5]))  # type: ignore[arg-type]
        except ValueError:
            return None
        return (minute - datetime(2000, 1, 1)).total_seconds() + float(match[6].replace(",", "."))
    for layout in TIME_FORMATS if ":" in text[:20] else ():
        try:
            return (datetime.strptime(text, layout) - datetime(2000, 1, 1)).total_seconds()
        except ValueError:
            continue
    return None


def _table(lines: list[str], log: GpuLog) -> None:
    seconds, gpu = None, None
    for line in lines:
        if match := TABLE_GPU.search(line):
            gpu = f"{match[1]} {match[2]}"
        elif gpu and (match := TABLE_USE.search(line)):
            log.readings.append(Reading(gpu, seconds, _number(match[2] or ""), _number(match[1] or "")))
            gpu = None
        elif line.lstrip('"')[:1].isalpha():
            seconds = _time(line)


def _dmon(lines: list[str], log: GpuLog) -> None:
    names: list[str] = []
    for line in lines:
        words = re.sub(r'[#",;]', " ", line).split()
        if "#" in line:
            names = [word.lower() for word in words] if "sm" in words and "gpu" in words else names
        elif names and len(words) == len(names):
            row = dict(zip(names, words, strict=True))
            seconds = _time(f"{row.get('date', '')} {row.get('time', '')}")
            log.readings.append(Reading(row["gpu"], seconds, _number(row["sm"]), _number(row.get("fb", ""))))


def _csv(path: Path, lines: list[str], log: GpuLog) -> None:
    # A spreadsheet that did not split the columns saves each line as one quoted cell.
    lines = [line[1:-1] if line.count('"') == 2 and line[0] == line[-1] == '"' else line for line in lines]
    sample = "\n".join(lines[:200])
    delimiter = next((mark for mark in "\t;|" if sample.count(mark) > sample.count("\n") / 2), ",")
    numbered = enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1)
    rows = [(number, [cell.strip() for cell in row]) for number, row in numbered if any(map(str.strip, row))]
    titles = [[re.sub(r"[ _]", ".", cell.partition("[")[0].strip().lower()) for cell in row] for _, row in rows[:50]]
    start = next((index for index, row in enumerate(titles) if "utilization.gpu" in row), None)
    if start is None:
        columns = _guess_columns([row for _, row in rows], log)
    else:
        columns = {name: index for index, name in reversed(list(enumerate(titles[start])))}
        rows = [(number, row) for number, row in rows[start + 1 :] if row != rows[start][1]]
    if "utilization.gpu" not in columns:
        return
    if not rows:
        raise InputError(f"cannot read {path}: it has a header, but no readings.")
    skipped, fractions = [], False
    for number, row in rows:
        cells = {name: row[index] for name, index in columns.items() if index < len(row)}
        text = cells.get("utilization.gpu")
        percent = _number(text or "")
        if text is None or (percent is None and not re.search(r"N/A|Not Supported|^$", text)) or (percent or 0) > 100:
            skipped.append(number)
            continue
        fractions |= bool(percent and percent % 1 and "%" not in text)
        name = " ".join(cells[key] for key in ("index", "name") if cells.get(key))
        gpu = name if "index" in cells else f"{name} {cells.get('uuid') or cells.get('pci.bus.id') or ''}".strip()
        log.readings.append(
            Reading(gpu or "0", _time(cells.get("timestamp", "")), percent, _number(cells.get("memory.used", "")))
        )
    # nvidia-smi writes whole percents, so fractions of 1 are a spreadsheet's way of storing them.
    if fractions and all((reading.percent or 0) <= 1 for reading in log.readings):
        for reading in log.readings:
            reading.percent = reading.percent and round(reading.percent * 100, 6)
    if skipped:
        log.notices.append(
            f"{path.name}: skipped {len(skipped):,} rows with no utilisation, first at line {skipped[0]}."
        )


def _guess_columns(rows: list[list[str]], log: GpuLog) -> dict[str, int]:
    sample = [row for row in rows[:200] if any(cell.endswith("%") and _number(cell) is not None for cell in row)]
    if len(sample) <= len(rows[:200]) / 2:
        return {}
    first = sample[0]
    columns = {
        "utilization.gpu": next(i for i, cell in enumerate(first) if cell.endswith("%") and _number(cell) is not None)
    }
    for index, cell in enumerate(first):
        values = [row[index] for row in sample if index < len(row)]
        if _time(cell) is not None:
            columns.setdefault("timestamp", index)
        elif (
            len(values) > 3
            and values == [str(n % len(set(values))) for n in range(len(values))]
            and len(set(values)) < len(values)
        ):
            columns.setdefault("index", index)
    log.notices.append(
        f"The log has no header. Column {columns['utilization.gpu'] + 1}, its first percentage, "
        "is taken as utilization.gpu."
    )
    return columns
