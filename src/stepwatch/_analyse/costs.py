"""Charges every interval to call stacks, so that the charges add up to the run.

An interval whose line was marked is charged exactly. The others run from one hook to the next: they are split as
the marked ones between the same two hooks were, and by the stack samples when they are unusually long.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.stacks import Stacks
from stepwatch._analyse.steps import STARTUP, ZONES
from stepwatch._analyse.timeline import NO_LAG_S, Timeline

HOST, TRUE, HITS = range(3)
ENOUGH_SAMPLES = 3


@dataclass
class Costs:
    """Each array is indexed by zone, then node, and leaves out what the node calls of the user's own code."""

    host: np.ndarray
    true: np.ndarray
    hits: np.ndarray  # how often the line began; estimated where lines were not marked


def attribute(timeline: Timeline, stacks: Stacks, zone: np.ndarray) -> Costs:
    return _Attribution(timeline, stacks, zone).run()


class _Attribution:
    def __init__(self, timeline: Timeline, stacks: Stacks, zone: np.ndarray) -> None:
        self.timeline, self.stacks, self.zone = timeline, stacks, zone
        self.size = len(stacks)
        self.totals = np.zeros((len(ZONES), 3, self.size))
        self.borrowed = np.zeros((len(ZONES), self.size))  # true time taken from other steps, before scaling
        self.borrowed_total = np.zeros(len(ZONES))
        self.sample_in = np.searchsorted(timeline.at, timeline.sample_at, "right") - 1
        # A call that holds the interpreter lock delays the next sample, which then stands for the whole wait.
        since = np.maximum(np.append(0, timeline.sample_at[:-1]), timeline.at[self.sample_in])
        self.sample_weight = np.maximum(timeline.sample_at - since, 1e-9)

    def run(self) -> Costs:
        timeline = self.timeline
        self._marked_rows()
        for zone in ZONES:
            self.totals[zone] += self._sum(self.zone[self.row_interval] == zone)
        unknown = np.ones(len(timeline.host), bool)
        unknown[timeline.known] = False
        todo, brief = unknown.copy(), timeline.brief[:-1]
        # Brief intervals run from one step's end to the next, and so must the marked stretches that stand for them.
        brief_kinds = np.flatnonzero(np.bincount(timeline.kind[:-1][brief]))
        for kinds, wanted in ((brief_kinds, brief), (range(fmt.PASS, fmt.END), ~brief)):
            cuts = timeline.of_kind(*kinds, fmt.END)
            cuts = cuts if cuts[0] == 0 else np.append(0, cuts)
            whole = (todo & wanted)[cuts[:-1]] & (np.diff(cuts) == 1)
            if whole.any():
                self._between_hooks(cuts, whole, ~np.logical_or.reduceat(unknown, cuts[:-1]))
                todo[cuts[:-1][whole]] = False
        # What is left of the brief ones was cut short by some other hook.
        cut_short = np.flatnonzero(todo & brief)
        for zone in np.unique(self.zone[cut_short]):
            self._pooled(cut_short[self.zone[cut_short] == zone])
        for interval in np.flatnonzero(todo & ~brief):
            self._after_marking_stopped(int(interval))
        for zone in ZONES:
            if (weight := self.borrowed[zone].sum()) > 0:
                self.totals[zone, TRUE] += self.borrowed[zone] * self.borrowed_total[zone] / weight
        return Costs(self.totals[:, HOST], self.totals[:, TRUE], self.totals[:, HITS])

    def _marked_rows(self) -> None:
        """One row for each marked interval, or several where a deep library call may have run the user's code."""
        timeline, known = self.timeline, self.timeline.known
        paused = known[timeline.kind[known] == fmt.PAUSE]
        samples = np.flatnonzero(np.isin(self.sample_in, paused))
        sampled, position = np.unique(self.sample_in[samples], return_inverse=True)
        share = self.sample_weight[samples] / np.bincount(position, self.sample_weight[samples])[position]
        parts = [(self.sample_in[samples], timeline.sample_node[samples], share)]
        # One that no sample fell in is split like those of the same line, and of a like length, that have samples.
        missed = paused[~np.isin(paused, sampled)]
        for node in np.unique(timeline.node[missed]):
            own = missed[timeline.node[missed] == node]
            within = self.sample_in[samples]
            alike = samples[(timeline.node[within] == node) & (timeline.host[within] < 3 * timeline.host[own].max())]
            nodes, counts = np.unique(timeline.sample_node[alike], return_counts=True)
            if len(alike):
                parts.append((own.repeat(len(nodes)), np.tile(nodes, len(own)), np.tile(counts / len(alike), len(own))))
        plain = known[~np.isin(known, np.concatenate([part[0] for part in parts]))]
        parts.append((plain, timeline.node[plain], np.ones(len(plain))))
        self.row_interval, self.row_node, shares = (np.concatenate(column) for column in zip(*parts, strict=True))
        hidden = self.stacks.line_node[self.row_node] != self.stacks.line_node[timeline.node[self.row_interval]]
        self.rows = (
            timeline.host[self.row_interval] * shares,
            timeline.true[self.row_interval] * shares,
            np.where(hidden, shares, timeline.kind[self.row_interval] == fmt.LINE),
        )

    def _sum(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.array([np.bincount(self.row_node[rows], column[rows], self.size) for column in self.rows])

    def _between_hooks(self, cuts: np.ndarray, unmarked: np.ndarray, marked: np.ndarray) -> None:
        timeline, starts = self.timeline, cuts[:-1]
        kinds, count = _dense(self._span_keys(cuts))
        length = np.add.reduceat(timeline.host, starts)
        row_span = np.searchsorted(cuts, self.row_interval, "right") - 1
        sample_span = np.clip(np.searchsorted(cuts, self.sample_in, "right") - 1, 0, len(starts) - 1)
        for spans, rows, samples in zip(
            _groups(kinds, count), _groups(kinds[row_span], count), _groups(kinds[sample_span], count), strict=True
        ):
            todo = spans[unmarked[spans]]
            if not len(todo):
                continue
            limit = 2 * np.median(length[spans[:: len(spans) // 2000 + 1]]) + 300e-6
            models = spans[marked[spans] & (length[spans] <= limit)]
            models = models[len(models) // 8 + (len(models) > 1) :]  # the first rounds pay one-off costs
            samples = samples[unmarked[sample_span[samples]]]
            long_samples = samples[length[sample_span[samples]] > limit]
            if len(long_samples) >= ENOUGH_SAMPLES or (len(long_samples) and length[todo].max() > 0.03):
                self._by_samples(starts[todo[length[todo] > limit]], long_samples)
                todo, samples = todo[length[todo] <= limit], samples[length[sample_span[samples]] <= limit]
            if len(todo) and len(models):
                self._by_model(starts[todo], self._sum(rows[np.isin(row_span[rows], models)]) / len(models))
            elif len(todo):
                self._by_samples(starts[todo], samples)

    def _pooled(self, intervals: np.ndarray) -> None:
        self._by_samples(intervals, np.flatnonzero(np.isin(self.sample_in, intervals)))

    def _span_keys(self, cuts: np.ndarray) -> np.ndarray:
        sites, count = _dense(
            self.timeline.site[cuts].astype(np.int64) * (fmt.KIND_MASK + 1) + self.timeline.kind[cuts]
        )
        return (sites[:-1].astype(np.int64) * count + sites[1:]) * len(ZONES) + self.zone[cuts[:-1]]

    def _by_model(self, intervals: np.ndarray, model: np.ndarray) -> None:
        timeline, zone = self.timeline, self.zone[intervals[0]]
        if model[HOST].sum() <= 0:
            self._by_samples(intervals, np.array([], int))
            return
        host = model[HOST] * timeline.host[intervals].sum() / model[HOST].sum()
        self.totals[zone, HOST] += host
        self.totals[zone, HITS] += model[HITS] * len(intervals)
        if not timeline.has_device:
            self.totals[zone, TRUE] += host
            return
        true = timeline.true[intervals].sum()
        if model[TRUE].sum() > 0 and timeline.stamped[intervals].all() and timeline.stamped[intervals + 1].all():
            self.totals[zone, TRUE] += model[TRUE] * true / model[TRUE].sum()
        else:
            # Events were too sparse to tell these intervals from their neighbours. Only their total is known.
            self.borrowed[zone] += (model[TRUE] + 1e-9 * model[HOST]) * len(intervals)
            self.borrowed_total[zone] += true

    def _by_samples(self, intervals: np.ndarray, samples: np.ndarray, share: float = 1.0) -> None:
        timeline, zone = self.timeline, self.zone[intervals[0]]
        mix = np.bincount(timeline.sample_node[samples], self.sample_weight[samples], self.size)
        if not len(samples):
            mix = np.bincount(timeline.node[intervals], minlength=self.size)
        self.totals[zone, HOST] += mix * (share * timeline.host[intervals].sum() / mix.sum())
        if timeline.has_device and zone != STARTUP and self._queued_work.any():
            waited = mix * self._waiting_share
            mix = mix - waited + waited.sum() * self._queued_work / self._queued_work.sum()
        self.totals[zone, TRUE] += mix * (share * timeline.true[intervals].sum() / mix.sum())
        # A line that was sampled in an interval ran at least once in it.
        visits = np.unique(self.sample_in[samples] * self.size + self.stacks.line_node[timeline.sample_node[samples]])
        self.totals[zone, HITS] += np.bincount(visits % self.size, minlength=self.size)

    @cached_property
    def _waiting_share(self) -> np.ndarray:
        """For each node. A sample that finds the host waiting stands for the device's work on other lines."""
        host, true, _ = self._sum(slice(None))
        only_waits = self.stacks.running(lambda statement: statement.methods & {"item", "synchronize"})
        return self.stacks.blocking * np.where(host > 0, np.clip(1 - true / np.maximum(host, 1e-12), 0, 1), only_waits)

    @cached_property
    def _queued_work(self) -> np.ndarray:
        intervals = self.row_interval
        queued = (self.timeline.lag[intervals + 1] > NO_LAG_S) & (self.zone[intervals] != STARTUP)
        return self._sum(queued)[TRUE]

    def _after_marking_stopped(self, interval: int) -> None:
        """The budget ran out inside a loop. Time sampled in that loop is split as its last marked rounds were."""
        timeline, line_node = self.timeline, self.stacks.line_node
        samples = np.arange(*np.searchsorted(self.sample_in, [interval, interval + 1]))
        recent = np.arange(max(interval - 600, 0), interval)
        breaks = np.flatnonzero(~timeline.traced[recent] | (timeline.kind[recent] > fmt.PAUSE))
        recent = recent[breaks[-1] + 1 :] if len(breaks) else recent
        nodes, begun = timeline.node[recent], timeline.kind[recent] == fmt.LINE
        visits = np.bincount(nodes[begun], minlength=self.size)
        repeated = recent[begun & (visits[nodes] >= 3)]
        intervals = np.array([interval])
        if not len(repeated):
            self._by_samples(intervals, samples)
            return
        # Whole rounds of the outermost loop that repeats, without its first.
        rounds = repeated[
            timeline.node[repeated] == timeline.node[repeated[np.argmin(visits[timeline.node[repeated]])]]
        ]
        cycle = np.arange(rounds[1], rounds[-1])
        columns = (timeline.host[cycle], timeline.true[cycle], timeline.kind[cycle] == fmt.LINE)
        model = np.array([np.bincount(timeline.node[cycle], column, self.size) for column in columns])
        inside = np.isin(line_node[timeline.sample_node[samples]], line_node[timeline.node[cycle]])
        weight = self.sample_weight[samples]
        share = weight[inside].sum() / weight.sum() if len(samples) else 1.0
        if min(model[HOST].sum(), model[TRUE].sum()) <= 0:
            self._by_samples(intervals, samples)
            return
        totals = self.totals[self.zone[interval]]
        totals[HOST] += model[HOST] * share * timeline.host[interval] / model[HOST].sum()
        totals[TRUE:] += model[TRUE:] * share * timeline.true[interval] / model[TRUE].sum()
        if share < 1:
            self._by_samples(intervals, samples[~inside], 1 - share)


def _dense(keys: np.ndarray) -> tuple[np.ndarray, int]:
    """Renumbers the keys from 0, without sorting where they are small."""
    if keys.max(initial=0) > 10_000_000:
        distinct, numbers = np.unique(keys, return_inverse=True)
        return numbers, len(distinct)
    present = np.bincount(keys) > 0
    count = int(present.sum())
    return (np.cumsum(present) - 1).astype(np.min_scalar_type(count))[keys], count


def _groups(numbers: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers, minlength=count))[:-1])
