"""Finds the steps, and which parts of the run are start-up, training and evaluation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.source import Statement
from stepwatch._analyse.stacks import Stacks
from stepwatch._analyse.timeline import Timeline

STARTUP, LOOP, EVALUATION, AFTER = ZONES = range(4)
LOADER_KINDS = (fmt.PASS, fmt.PASS_READY, fmt.FETCH, fmt.FETCHED, fmt.EXHAUSTED)
MIN_ITERATION_S = 100e-6  # a faster loop with no hook in it is a detail of a step, not a step


@dataclass
class Steps:
    """Step k runs from mark `begins[k]` to mark `ends[k]`."""

    signal: str | None  # "hand", "optimizer", "backward", "loader", "loop", or None without a loop
    begins: np.ndarray
    ends: np.ndarray
    zone: np.ndarray  # of each interval
    loop_node: int = 0  # with the signal "loop": its header. Only some of its rounds may have been seen
    loop_exits: int = 0  # the visits to the header that began no round

    def __len__(self) -> int:
        return len(self.ends)


def find_steps(timeline: Timeline, stacks: Stacks) -> Steps:
    zone = np.full(len(timeline.host), LOOP, np.uint8)
    signal, ends = _step_ends(timeline)
    if signal is None:
        return _steps_of_a_plain_loop(timeline, stacks, zone)
    if signal != "loader":
        _mark_evaluation(timeline, zone)
    first = _first_step_begins(timeline, ends, zone)
    zone[:first] = STARTUP
    zone[ends[-1] :][zone[ends[-1] :] == LOOP] = AFTER
    return Steps(signal, np.concatenate([[first], ends[:-1]]), ends, zone)


def _step_ends(timeline: Timeline) -> tuple[str | None, np.ndarray]:
    if len(by_hand := timeline.of_kind(fmt.STEP)):
        return "hand", by_hand
    if len(updates := timeline.of_kind(fmt.UPDATE_END)):
        return "optimizer", updates[_last_of_each_round(timeline.owner[updates])]
    for signal, kind in (("backward", fmt.BACKWARD_END), ("loader", fmt.FETCH)):
        marks = timeline.of_kind(kind)
        if len(marks) < 2:
            continue
        if signal == "backward":  # a gradient penalty adds a second backward pass to each step
            sites = timeline.site[marks]
            counts = np.bincount(sites)
            usual = marks[counts[sites] >= counts.max() * 0.9]
            return signal, usual[_last_of_each_round(timeline.site[usual])]
        # A batch's step ends when the next one is asked for.
        marks = marks[~_came_to_nothing(timeline, marks)]
        if len(marks) >= 2:
            marks = marks[_last_of_each_round(timeline.owner[marks])]
            asked = timeline.of_kind(fmt.FETCH, fmt.END)
            return signal, asked[np.minimum(np.searchsorted(asked, marks, "right"), len(asked) - 1)]
    return None, np.array([], int)


def _came_to_nothing(timeline: Timeline, fetches: np.ndarray) -> np.ndarray:
    ended = np.zeros(len(fetches), bool)
    last = np.searchsorted(fetches, timeline.of_kind(fmt.EXHAUSTED)) - 1
    ended[last[last >= 0]] = True
    return ended


def _last_of_each_round(owners: np.ndarray) -> np.ndarray:
    """Optimizers that take turns, as a GAN's do, make one step. One that replaces another starts a new step."""
    last = np.ones(len(owners), bool)
    changes = np.flatnonzero(owners[1:] != owners[:-1])
    final = {int(owners[index]): int(index) for index in [*changes, len(owners) - 1]}
    if len(changes) < len(final):
        return last
    numbers = owners.tolist()
    seen: set[int] = set()
    turn: set[int] = set()
    for index, owner in enumerate(numbers):
        replaces = owner not in seen and all(final[other] < index for other in turn)
        if owner in turn or replaces:
            turn = set()
        elif index:
            last[index - 1] = False
        turn.add(owner)
        seen.add(owner)
    return last


def _mark_evaluation(timeline: Timeline, zone: np.ndarray) -> None:
    """A pass over a loader evaluates if nothing is trained between its first batch and its last."""
    marks = timeline.of_kind(*LOADER_KINDS)
    training = timeline.of_kind(fmt.BACKWARD, fmt.BACKWARD_END, fmt.UPDATE_END, fmt.STEP)
    owners = timeline.owner[marks]
    for owner in np.flatnonzero(np.bincount(owners)):
        own = marks[owners == owner]
        starts = np.flatnonzero(timeline.kind[own] == fmt.PASS)
        if not len(starts):
            continue
        stops = np.append(starts[1:], len(own)) - 1
        first, last = own[starts], own[stops]
        # `next(iter(loader))` fetches one batch, and trains on it after its last mark.
        whole = (timeline.kind[last] == fmt.EXHAUSTED) | (stops - starts > 3)
        idle = whole & (np.searchsorted(training, first) == np.searchsorted(training, last))
        for begin, end in zip(first[idle], last[idle], strict=True):
            zone[begin:end] = EVALUATION


def _first_step_begins(timeline: Timeline, ends: np.ndarray, zone: np.ndarray) -> int:
    """The first visit to any line, or any loader, that later steps come back to."""
    kind, site = timeline.kind, timeline.site
    before = np.arange(ends[0])
    later = np.arange(ends[0], ends[min(2, len(ends) - 1)])
    later = later[zone[later] == LOOP]
    again = np.isin(site[before], site[later[kind[later] == fmt.LINE]]) & (kind[before] == fmt.LINE)
    fetches = before[(kind[before] == fmt.FETCH) & (zone[before] == LOOP)]
    candidates = [*before[again & (zone[before] == LOOP)][:1], *before[kind[before] > fmt.EXHAUSTED][:1]]
    if len(fetches):
        own = before[(timeline.owner[before] == timeline.owner[fetches[-1]]) & (kind[before] == fmt.PASS)]
        candidates.append(own[-1] if len(own) else fetches[0])
    return int(min(candidates, default=0))


def _steps_of_a_plain_loop(timeline: Timeline, stacks: Stacks, zone: np.ndarray) -> Steps:
    """With no hook to go by, the steps are the rounds of the loop that holds most of the time."""
    imports = stacks.tagged(fmt.IMPORT_TAG) | stacks.running(_imports)
    lines = timeline.of_kind(fmt.LINE)
    known = timeline.known
    spent = np.bincount(timeline.node[known], timeline.true[known], len(stacks))
    spent = np.maximum(spent, np.bincount(timeline.sample_node, np.diff(timeline.sample_at, prepend=0), len(stacks)))
    spent[imports] = 0
    node = _main_loop(stacks, spent, timeline, lines)
    if not node:
        after_imports = np.flatnonzero(~imports[timeline.node[:-1]] & (timeline.node[:-1] > 0) & (timeline.host > 1e-4))
        zone[: after_imports[0] if len(after_imports) else 0] = STARTUP
        zone[imports[timeline.node[:-1]]] = STARTUP
        return Steps(None, np.array([], int), np.array([], int), zone)
    visits = lines[timeline.site[lines] == node]
    header, parent = stacks.statement(node), stacks.nodes[node].parent
    body = set(header.inside()) if header else set()
    in_body = stacks.where(lambda n: stacks.nodes[n].parent == parent and stacks.statement(n) in body)
    # The last visit to a header, which finds the loop at its end, is followed by some line outside the body.
    level = lines[stacks.where(lambda n: stacks.nodes[n].parent == parent)[timeline.site[lines]]]
    following = level[np.minimum(np.searchsorted(level, visits[:-1], "right"), len(level) - 1)]
    gaps = np.cumsum(~(timeline.traced | (timeline.kind == fmt.PAUSE)))
    whole = in_body[timeline.site[following]] & (gaps[visits[1:] - 1] == gaps[visits[:-1]])
    zone[: visits[0]] = STARTUP
    unseen_ends = int((in_body[timeline.site[following]] & ~whole).sum())
    return Steps(
        "loop", visits[:-1][whole], visits[1:][whole], zone, node, len(visits) - int(whole.sum()) - unseen_ends
    )


def _main_loop(stacks: Stacks, spent: np.ndarray, timeline: Timeline, lines: np.ndarray) -> int:
    totals: dict[tuple[int, Statement], float] = {}
    for node in np.flatnonzero(spent).tolist():
        for line in stacks.nodes[node].lines:
            statement = stacks.statement(line)
            for loop in [statement, *statement.loops] if statement else []:
                if loop.is_loop:
                    key = (stacks.nodes[line].parent, loop)
                    totals[key] = totals.get(key, 0.0) + spent[node]
    largest = max(totals.values(), default=0.0)
    best, most = 0, 3
    for (parent, loop), total in totals.items():
        if total < 0.7 * largest or total < 0.2 * spent.sum():
            continue
        for node in stacks.nodes[parent].children:
            if stacks.nodes[node].line == loop.line and stacks.statement(node) is loop:
                rounds = timeline.true_at[lines[timeline.site[lines] == node]]
                if len(rounds) > most and (np.median(np.diff(rounds)) > MIN_ITERATION_S or not loop.loops):
                    best, most = node, len(rounds)
    return best


def _imports(statement: Statement) -> bool:
    return type(statement.node).__name__ in ("Import", "ImportFrom")
