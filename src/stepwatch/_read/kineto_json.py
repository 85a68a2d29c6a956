"""Cuts a PyTorch Profiler file into batches of events, and mends the broken JSON that the profiler writes."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stepwatch._errors import InputError

MAX_EVENT_BYTES = 16 << 20
MAX_SKIPPED = 20_000
EVENTS_BEGIN = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[|"traceEvents"\s*:\s*\[')
BETWEEN = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"\s*:)')
EVENTS_END = re.compile(rb'\}[\s,]{0,200}\]\s*(?:,\s*"|\}\s*\Z|\Z)')
NAME = re.compile(r'("(?:name|Call stack)"\s*:\s*)"(.{0,50000}?)"(?=\s*(?:,\s*"[\w ]{1,40}"\s*:|,?\s*\}))', re.S)
NOT_A_NUMBER = re.compile(r":\s*(?:N/A|-?inf|-?nan|NaN|-?Infinity)(?=\s*[,}])")
NOTHING = msgspec.Raw(b"")


class Arguments(msgspec.Struct, gc=False):
    correlation: int | str | None = None
    device: int | str | None = None
    bytes: int | float | str | None = None
    sequence: int | str | None = msgspec.field(default=None, name="Sequence number")
    shapes: msgspec.Raw = msgspec.field(default=NOTHING, name="Input Dims")
    old_shapes: msgspec.Raw = msgspec.field(default=NOTHING, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=NOTHING, name="Input type")
    stack: str | None = msgspec.field(default=None, name="Call stack")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments | None = None


_many = msgspec.json.Decoder(list[Event], strict=False).decode
_one = msgspec.json.Decoder(Event, strict=False).decode
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError)


class EventStream:
    """Holds only a few megabytes of the file at a time. `outside` is the text around the events."""

    def __init__(self, path: Path, blocks: Iterator[bytes]) -> None:
        self.outside = b""
        self.mended = self.skipped = 0
        self.cut_off = False
        self._path, self._blocks = path, blocks

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            yield from self._batches()
        except RecursionError:
            raise InputError(f"cannot read {self._path}: its JSON is nested too deeply.") from None

    def _batches(self) -> Iterator[list[Event]]:
        pending = b""
        for block in self._blocks:
            pending += block
            if (begin := EVENTS_BEGIN.search(pending)) or len(pending) > MAX_EVENT_BYTES:
                break
        if not pending or not begin:
            raise InputError(f"cannot read {self._path}: it is JSON without traceEvents, so not a profiler trace.")
        self.outside, pending = pending[: begin.start()], pending[begin.end() :]
        # The last two blocks are kept together, so that no cut falls among the keys that follow the events.
        block = b""
        for following in self._blocks:
            if block:
                cuts = list(BETWEEN.finditer(pending, max(len(pending) - 8192, 0))) or list(BETWEEN.finditer(pending))
                if cuts:
                    yield self._decode(pending[: cuts[-1].start() + 1])
                    pending = pending[cuts[-1].end() :]
                elif len(pending) > MAX_EVENT_BYTES:
                    raise InputError(f"cannot read {self._path}: it has an event of over {MAX_EVENT_BYTES >> 20} MiB.")
            pending, block = pending + block, following
        yield self._last(pending + block)

    def _last(self, text: bytes) -> list[Event]:
        if re.match(rb"\s*\]", text):
            return []
        for end in itertools.islice(EVENTS_END.finditer(text), 3):
            try:
                events = _many(b"[" + text[: end.start() + 1] + b"]")
            except _FAULTS:
                continue
            self.outside += text[end.start() :]
            return events
        last = EVENTS_END.search(text)
        self.outside += text[last.start() :] if last else b""
        self.cut_off = last is None
        return self._decode(text[: last.start() + 1] if last else text.rstrip(b", \r\n"))

    def _decode(self, text: bytes) -> list[Event]:
        try:
            return _many(b"[" + text + b"]")
        except _FAULTS:
            pass
        *whole, last = BETWEEN.split(text)
        events = []
        for piece in [*(piece + b"}" for piece in whole), last]:
            try:
                events.append(_one(piece))
            except _FAULTS:
                events += self._mend(piece)
        return events

    def _mend(self, piece: bytes) -> list[Event]:
        text = piece[:200_000].decode(errors="replace")
        text = NAME.sub(lambda match: match[1] + json.dumps(match[2]), text, count=3)
        text = re.sub(r",\s{0,200}(?=\})", "", NOT_A_NUMBER.sub(": null", text))
        for attempt in (text, re.sub(r',\s{0,200}"args"\s*:.*', "}", text, count=1, flags=re.S)):
            try:
                event = _one(attempt)
            except _FAULTS:
                continue
            if event.ph != "X" or event.ts:
                self.mended += 1
                return [event]
        self.skipped += 1
        if self.skipped > MAX_SKIPPED:
            raise InputError(f"cannot read {self._path}: over {MAX_SKIPPED:,} of its events are broken.")
        return []
