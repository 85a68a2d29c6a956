"""The device's clock: records timing events on one stream and reads them once they are done. Never synchronises."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from stepwatch._record import cuda
from stepwatch._record.interruptions import from_a_signal_handler
from stepwatch._record.writer import Writer

POLL_EVERY = 48
POLL_AFTER_NS = 300_000_000
MOVE_AFTER = 100
MAX_PENDING = 4096
# Elapsed times are float32 milliseconds, so they are measured from an event that is never much older than this.
ANCHOR_NS = 1_000_000_000


class DeviceClock:
    def __init__(self, torch: Any, writer: Writer, captures: list[int]) -> None:
        self.backend: str | None = None  # None until the script starts a device, and after an error there
        self.behind = False  # whether the device had work left at the last look
        self.uuid: str | None = None
        self._torch, self._writer, self._captures = torch, writer, captures
        self._index: int | None = None
        self._stream: Any = None
        self._raw_stream: int | None = None
        self._pending: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self._anchor: tuple[Any, int] | None = None
        self._unread = self._read_at = 0
        self._lost = self._side_streams = False
        self._elsewhere = 0  # marks in a row that found another stream current

    def stamp(self, now: int) -> None:
        """Record an event for the mark that read `now` from the host's clock."""
        if self._captures:
            return
        try:
            if self.backend is None and not self._attach():
                return
            if self._raw_stream is not None:
                if cuda.capturing(self._torch):
                    return
                current = self._torch._C._cuda_getCurrentRawStream(self._index)
                self._elsewhere = self._elsewhere + 1 if current != self._raw_stream else 0
                if self._elsewhere:
                    self._on_another_stream(current)
            if len(self._pending) < MAX_PENDING:
                event = self._spare.pop() if self._spare else self._new_event()
                event.record(self._stream)
                self._pending.append((now, event))
            self._unread += 1
            if self._unread >= POLL_EVERY or now - self._read_at > POLL_AFTER_NS:
                self._unread, self._read_at = 0, now
                self._read()
        except RuntimeError as error:
            self._lose(error)

    def keeps_up(self) -> bool:
        """Whether it has reached the event before the latest one."""
        if self.backend is None or self._captures or len(self._pending) < 2:
            return True
        try:
            with cuda.queries_allowed():
                self.behind |= not (reached := self._pending[-2][1].query())
        except RuntimeError as error:
            self._lose(error)
            return True
        return reached

    def follow(self, device: Any) -> None:
        """Go where the training is: to this device, and to the stream that is current on it."""
        if self._captures or device.type != self.backend:
            return
        try:
            stream = getattr(self._torch, device.type).current_stream(device)
            if stream != self._stream:
                self._read()
                self._use(device.type, device.index or 0, stream)
        except RuntimeError as error:
            self._lose(error)

    def drain(self, limit_s: float) -> None:
        """For the end of the run: give the queued work time to finish, so that it is charged to its lines."""
        deadline = time.monotonic() + limit_s
        try:
            while self.backend and self._pending and not self._captures and time.monotonic() < deadline:
                self._read()
                time.sleep(0.001 if self._pending else 0)
        except RuntimeError as error:
            self._lose(error)

    def memory(self) -> dict[str, int]:
        """From any thread. Only torch's own caching allocators count: a plugged-in one refuses, and none says 0."""
        if self.backend != "cuda" or self._captures:
            return {}
        try:
            allocated = self._torch._C._cuda_memoryStats(self._index)["allocated_bytes"]["all"]
        except RuntimeError:
            return {}
        return {"allocated_bytes": allocated["current"], "peak_bytes": allocated["peak"]} if allocated["peak"] else {}

    def _lose(self, error: Exception) -> None:
        """A kernel's error, such as a failed assertion, comes out of every later call. The script will meet it too."""
        if from_a_signal_handler(error):
            raise error
        self.backend, self.behind, self._lost = None, False, True
        self._writer.note("device_error", error=str(error).partition("\n")[0])

    def _on_another_stream(self, current: int) -> None:
        if not self._side_streams:
            self._side_streams = True
            self._writer.note("side_stream")
        if not current or self._elsewhere > MOVE_AFTER:
            self.follow(self._stream.device)

    def _read(self) -> None:
        pending, rows = self._pending, self._writer.events
        with cuda.queries_allowed():
            done = self._count_done()
            self.behind = len(pending) - done > 2
            for _ in range(done):
                host, event = pending.popleft()
                if self._anchor is None:
                    self._anchor = (event, 0)
                    rows += (host, 0)
                    continue
                anchor, base = self._anchor
                elapsed = round(anchor.elapsed_time(event) * 1e6)
                rows += (host, base + elapsed)
                if elapsed > ANCHOR_NS:
                    self._anchor, event = (event, base + elapsed), anchor
                self._spare.append(event)

    def _count_done(self) -> int:
        # A stream finishes in order, so a few queries find the last finished event.
        pending = self._pending
        low, high = 0, len(pending)
        if high > 1 and pending[high - 2][1].query():
            low = high - 1
        while low < high:
            middle = (low + high) // 2
            if pending[middle][1].query():
                low = middle + 1
            else:
                high = middle
        return low

    def _new_event(self) -> Any:
        if self.backend == "cuda":
            return self._torch.cuda.Event(enable_timing=True)
        return self._torch.Event(self._stream.device, enable_timing=True)

    def _attach(self) -> bool:
        backend = None if self._lost else cuda.started_backend(self._torch)
        if backend is None or not (used := cuda.devices_in_use(self._torch, backend)):
            return False
        cuda.keep_forever(self)
        module = getattr(self._torch, backend)
        try:
            self._use(
                backend, used[0], module.default_stream(used[0]) if backend == "cuda" else module.current_stream()
            )
            self._spare.append(self._new_event())
        except (TypeError, AttributeError) as error:  # an accelerator without timing events
            self._lose(error)
        return not self._lost

    def _use(self, backend: str, index: int, stream: Any) -> None:
        if index != self._index:
            # An event is tied to the device of its first record, and two devices share no clock.
            self._pending.clear()
            self._spare.clear()
            self._anchor = None
            properties = getattr(self._torch, backend).get_device_properties(index)
            self.uuid = str(getattr(properties, "uuid", "")) or None
            self._writer.note(
                "device",
                backend=backend,
                index=index,
                name=properties.name,
                memory_bytes=properties.total_memory,
                capability=getattr(properties, "major", None),
            )
        self._index, self._stream, self.backend = index, stream, backend
        self._raw_stream = stream.cuda_stream if backend == "cuda" else None
