"""Everything that is measured about one process's trace, worked out when it is first asked for."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property

import numpy as np

from stepwatch._analyse.trace.origins import Origins
from stepwatch._analyse.trace.spans import Nest, Spans
from stepwatch._model import Place
from stepwatch._read.trace import COPY, KERNEL, Trace

SYNCHRONISE = r"(cuda|cu|hip)(Device|Stream|Event|Ctx)Synchronize"
ALLOCATE = r"(cuda|hip)(Malloc|Free|HostAlloc|MallocHost|HostMalloc|FreeHost|HostFree)$"
FETCH = r"enumerate\(DataLoader\)#.*__next__"
STEP = r"ProfilerStep#\d+$"
LAUNCH_LATENCY_NS = 25_000
LONG_GAP_NS = 2_000_000  # longer than any run of small operations leaves between two kernels
FIRST_USE_NS = 5_000_000


def launches(trace: Trace) -> np.ndarray:
    """For each piece of device work, the call that launched it, or -1."""
    calls, work = trace.calls, trace.work
    if not len(calls):
        return np.full(len(work), -1)
    order = np.argsort(calls["link"], kind="stable")
    links = calls["link"][order]
    first, last = np.searchsorted(links, work["link"]), np.searchsorted(links, work["link"], "right") - 1
    # Ranks that were merged into one file repeat their numbers. The launch is then the last that came before.
    while len(late := np.flatnonzero((last > first) & (calls["start"][order[last]] > work["start"]))):
        last[late] = np.where(last[late] - first[late] > 1024, first[late], last[late] - 1)
    return np.where((last >= first) & (work["link"] > 0), order[last], -1)


class Profile:
    def __init__(self, trace: Trace, locate: Callable[[int], Place | None] | None = None) -> None:
        self.trace = trace
        self.work, self.calls, self.operators = trace.work, trace.calls, trace.operators
        self.busy = Spans.of_rows(self.work)
        self._locate = locate
        self._matches: dict[str, np.ndarray] = {}

    def named(self, rows: np.ndarray, pattern: str) -> np.ndarray:
        if pattern not in self._matches:
            match = re.compile(pattern).match
            self._matches[pattern] = np.array([match(text[:300]) is not None for text in self.trace.texts])
        return self._matches[pattern][rows["name"]]

    def name(self, row: np.ndarray) -> str:
        return self.trace.texts[row["name"]]

    @cached_property
    def nest(self) -> Nest:
        return Nest(self.operators)

    @cached_property
    def launch(self) -> np.ndarray:
        return launches(self.trace)

    @cached_property
    def call_operator(self) -> np.ndarray:
        """For each call, the operator that the user's code asked for: the outermost of torch's own."""
        inner = self.nest.innermost(self.calls["thread"], self.calls["start"])
        return np.append(
            np.where(self.top >= 0, self.top, np.where(self.annotation, -1, np.arange(len(self.top)))), -1
        )[inner]

    @cached_property
    def top(self) -> np.ndarray:
        return self.nest.outermost(self.named(self.operators, "aten::"))

    @cached_property
    def annotation(self) -> np.ndarray:
        return self.named(self.operators, rf"{STEP}|{FETCH}|Optimizer\.|stepwatch|\[")

    @cached_property
    def work_operator(self) -> np.ndarray:
        return np.append(self.call_operator, -1)[self.launch]

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.trace, self.nest, self._locate)

    @cached_property
    def steps(self) -> np.ndarray:
        rows = self.operators[self.named(self.operators, STEP)]
        return rows[np.sort(np.unique(rows["name"], return_index=True)[1])]

    @cached_property
    def fetches(self) -> np.ndarray:
        return self.operators[self.named(self.operators, FETCH)]

    @cached_property
    def window(self) -> tuple[int, int]:
        host = self.steps if len(self.steps) else self.operators
        rows = [part for part in (host, self.work) if len(part)]
        return min(int(part["start"].min()) for part in rows), max(int(part["end"].max()) for part in rows)

    @property
    def wall_s(self) -> float:
        return max(self.window[1] - self.window[0], 1) * 1e-9

    @property
    def past_startup_s(self) -> float:
        return max(self.wall_s - self.first_use.seconds, self.wall_s / 1000)

    @cached_property
    def fetch_s(self) -> float:
        return sum(
            Spans.of_rows(self.fetches[self.fetches["thread"] == t]).seconds for t in np.unique(self.fetches["thread"])
        )

    @cached_property
    def exposed_fetch_s(self) -> float:
        fetching = Spans.of_rows(self.fetches)
        return fetching.seconds - self.busy.shared_s(fetching)

    @cached_property
    def collectives(self) -> np.ndarray:
        return (self.work["kind"] == KERNEL) & self.named(self.work, "(?i).*(nccl|rccl)")

    @cached_property
    def transfers(self) -> np.ndarray:
        return (self.work["kind"] == COPY) & self.named(self.work, ".*(HtoD|DtoH)")

    def exposed_s(self, chosen: np.ndarray) -> float:
        """The time in which this work runs and no other kernel does, summed over devices."""
        total = 0.0
        for device in np.unique(self.work["device"][chosen]):
            here = self.work["device"] == device
            own = Spans.of_rows(self.work[here & chosen])
            total += own.seconds - Spans.of_rows(self.work[here & ~chosen & (self.work["kind"] == KERNEL)]).shared_s(
                own
            )
        return total

    @cached_property
    def devices(self) -> int:
        return max(len(np.unique(self.work["device"])), 1)

    @cached_property
    def blocking(self) -> np.ndarray:
        """The calls that wait for the device, without the profiler's own at its start and end."""
        copies = self.named(self.calls, "(cuda|cu|hip)Memcpy") & ~self.named(self.calls, ".*Async")
        pageable = self.launch[self.named(self.work, ".*Pageable") & (self.launch >= 0)]
        copies[pageable] = True
        last = self.calls["end"] >= self.work["end"].max(initial=0)
        return np.flatnonzero((copies | self.named(self.calls, SYNCHRONISE)) & ~(last & (self.call_operator < 0)))

    @cached_property
    def call_own_ns(self) -> np.ndarray:
        """Each call's time while the device was idle. The rest was hidden, or a wait for work."""
        start, end = self.calls["start"], self.calls["end"]
        return end - start - self.busy.within(start, end)

    @cached_property
    def waited_ns(self) -> np.ndarray:
        """For each blocking call, the time in which the device ran other operators' kernels. The rest is its own."""
        calls = self.calls[self.blocking]
        return Spans.of_rows(self.work[self.work["kind"] == KERNEL]).within(calls["start"], calls["end"])

    @cached_property
    def first_of_kind(self) -> np.ndarray:
        """Whether each operator is the first with its name and shapes."""
        first = np.zeros(len(self.operators), bool)
        first[np.unique(self.kinds, return_index=True)[1]] = True
        return first

    @cached_property
    def kinds(self) -> np.ndarray:
        return self.operators["name"].astype(np.int64) * len(self.trace.texts) + self.operators["shapes"]

    @cached_property
    def first_use_calls(self) -> np.ndarray:
        """Long calls in an operator's first run, unless later runs have calls as long."""
        long = np.flatnonzero((self.call_own_ns > FIRST_USE_NS) & ~self.named(self.calls, f"{SYNCHRONISE}|.*Memcpy"))
        first = np.append(self.first_of_kind, False)[self.call_operator[long]]
        first |= (self.call_operator[long] < 0) & (
            self.calls["start"][long] < self.work["start"].min(initial=2**62) + 1
        )
        found = []
        for name in np.unique(self.calls["name"][long[first]]):
            same = self.calls["name"][long] == name
            usual = self.call_own_ns[long[same & ~first]]
            found += [c for c in long[same & first] if len(usual) < 3 or self.call_own_ns[c] > 10 * np.median(usual)]
        return np.array(found, int)

    @cached_property
    def first_use(self) -> Spans:
        return Spans.of_rows(self.calls[self.first_use_calls])

    @cached_property
    def gaps(self) -> tuple[Spans, Spans]:
        """The device's idle stretches, and the part of each before the next operation had been launched."""
        start, end = np.append(self.window[0], self.busy.end), np.append(self.busy.start, self.window[1])
        call = self.launch[np.searchsorted(self.work["start"], self.busy.start)]
        launched = np.where(call < 0, start[:-1], np.append(self.calls["end"], 0)[call])
        # An operation that starts soon after its launch was waiting for nothing else.
        prompt = (call >= 0) & (launched > start[:-1]) & (end[:-1] - launched < LAUNCH_LATENCY_NS)
        launched = np.append(np.where(prompt, end[:-1], launched), end[-1])
        return Spans(start, end), Spans(start, np.clip(launched, start, end))

    @cached_property
    def idle(self) -> dict[str, np.ndarray]:
        """For each idle stretch, its nanoseconds by what the host was doing."""
        gaps, late = self.gaps
        allocating = Spans.of_rows(self.calls[self.named(self.calls, ALLOCATE)])
        activities = {
            "first_use_s": self.first_use,
            "loading_s": Spans.of_rows(self.fetches),
            "allocating_s": allocating,
            "copying_and_waiting_s": Spans.of_rows(self.calls[self.blocking]),
        }
        found, so_far, counted = {}, Spans.of_rows(self.calls[:0]), np.zeros(len(gaps.start), np.int64)
        for name, spans in activities.items():
            so_far = so_far | spans
            total = so_far.within(late.start, late.end)
            found[name], counted = total - counted, total
        rest = late.end - late.start - counted
        found["launching_s"] = np.where(rest < LONG_GAP_NS, rest, 0)
        found["other_host_work_s"] = rest - found["launching_s"]
        found["already_launched_s"] = gaps.end - late.end
        return found

    def idle_s(self, name: str) -> float:
        return float(self.idle[name].sum()) * 1e-9 if len(self.work) else 0.0

    def costliest(self, operators: np.ndarray, weights: np.ndarray) -> int:
        """One operator of the kind that carries most weight, or -1."""
        known = operators >= 0
        if not known.any():
            return -1
        kind = np.unique(self.operators["name"][operators[known]], return_inverse=True)[1]
        heaviest = np.bincount(kind, weights[known]).argmax()
        return int(operators[known][np.where(kind == heaviest, weights[known], -1).argmax()])

    def describe(self, operator: int) -> str:
        if operator < 0:
            return "code outside any operator"
        module = self.origins.module(operator)
        return self.name(self.operators[operator])[:80] + (f" in {module}" if module else "")
