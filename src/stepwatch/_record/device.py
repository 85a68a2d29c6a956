"""The device's clock: records timing events on one stream and reads them once they are done. Never synchronises."""

from __future__ import annotations

import ctypes
import time
from collections import deque
from typing import Any

from stepwatch._record.writer import Writer

POLL_EVERY = 48
POLL_AFTER_NS = 300_000_000
MOVE_AFTER = 100
MAX_PENDING = 4096
# Elapsed times are float32 milliseconds, so they are measured from an event that is never much older than this.
ANCHOR_NS = 1_000_000_000
GENERIC_BACKENDS = ("xpu", "mtia", "npu", "mlu", "musa")

# Freeing a recorded event in a forked child aborts it, and so can freeing one while CUDA shuts down.
_never_freed: list[object] = []


def keep_forever(thing: object) -> None:
    _never_freed.append(thing)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def started_backend(torch: Any) -> str | None:
    """The accelerator that the script has started. ROCm answers as "cuda"."""
    if torch.cuda._initialized:
        return "cuda"
    for name in GENERIC_BACKENDS:
        if getattr(vars(torch).get(name), "_initialized", False):
            return name
    return None


class DeviceClock:
    def __init__(self, torch: Any, writer: Writer) -> None:
        self.capturing = 0  # graph captures under way, in any thread
        self.index: int | None = None
        self.backend: str | None = None
        self.behind = False  # whether the device had work left at the last look
        self.uuid: str | None = None
        self._torch, self._writer = torch, writer
        self._stream: Any = None
        self._raw_stream: int | None = None
        self._pending: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self._anchor: tuple[Any, int] | None = None
        self._unread = 0
        self._read_at = 0
        self._look_at = 0
        self._side_streams = False
        self._elsewhere = 0  # marks in a row that found another stream current
        self._kept = False

    def stamp(self, now: int) -> None:
        """Record an event for the mark that read `now` from the host's clock."""
        if self.capturing or (self._stream is None and not self._attach(now)):
            return
        if self._raw_stream is not None:
            current = self._torch._C._cuda_getCurrentRawStream(self.index)
            # Capture never runs on the default stream, which is 0, and other libraries can start one unannounced.
            if current and self._torch.cuda.is_current_stream_capturing():
                return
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
            self.read()

    def _on_another_stream(self, current: int) -> None:
        if not self._side_streams:
            self._side_streams = True
            self._writer.note("side_stream")
        if not current or self._elsewhere > MOVE_AFTER:
            self.follow(self._stream.device)

    def follow(self, device: Any) -> None:
        """Go where the training is: to this device, and to the stream that is current on it."""
        if self.capturing or self._stream is None or device.type != self.backend:
            return
        stream = getattr(self._torch, device.type).current_stream(device)
        if stream != self._stream:
            self.read()
            self._use(device.type, device.index or 0, stream)

    def read(self) -> None:
        pending, rows = self._pending, self._writer.events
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

    def drain(self, limit_s: float) -> None:
        """For the end of the run: give the queued work time to finish, so that it is charged to its lines."""
        deadline = time.monotonic() + limit_s
        while self._pending and not self.capturing:
            self.read()
            if time.monotonic() > deadline:
                return
            time.sleep(0.001 if self._pending else 0)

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

    def _attach(self, now: int) -> bool:
        if now < self._look_at:
            return False
        torch = self._torch
        backend = started_backend(torch)
        if backend is None:
            return False
        module = getattr(torch, backend)
        index = module.current_device()
        if backend == "cuda":
            # An event on a device that the script has not used would create a context there.
            used = [i for i in (index, *range(module.device_count())) if torch._C._cuda_hasPrimaryContext(i)]
            if not used:
                return False
            index = used[0]
        try:
            self._use(backend, index, module.default_stream(index) if backend == "cuda" else module.current_stream())
            self._spare.append(self._new_event())
        except (RuntimeError, TypeError, AttributeError):
            self._stream, self._look_at = None, 2**63
            self._writer.note("no_events", backend=backend)
        return self._stream is not None

    def _use(self, backend: str, index: int, stream: Any) -> None:
        if not self._kept:
            self._kept = True
            keep_forever(self)
        if index != self.index:
            # An event is tied to the device of its first record, and two devices share no clock.
            self._pending.clear()
            self._spare.clear()
            self._anchor = None
            properties = getattr(self._torch, backend).get_device_properties(index)
            uuid = getattr(properties, "uuid", None)
            self._writer.note(
                "device",
                backend=backend,
                index=index,
                name=properties.name,
                uuid=uuid and str(uuid),
                memory_bytes=properties.total_memory,
                capability=getattr(properties, "major", None),
            )
            self.uuid = uuid and str(uuid)
        self.backend, self.index, self._stream = backend, index, stream
        self._raw_stream = stream.cuda_stream if backend == "cuda" else None
