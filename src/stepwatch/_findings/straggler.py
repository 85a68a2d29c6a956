from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.ranks import RankSummary
from stepwatch._findings import common
from stepwatch._model import NOTE, PROBLEM, Finding, Place
from stepwatch._words import duration

KIND = "straggler"
EXPLANATION = """\
One rank is slower than the others, and they all wait for it in every step.

All ranks take the same time for a step, so step times hide this. The fast ranks show only a long `backward()` or a
long collective. stepwatch looks for the rank that waits least there, and for the line on which it spends more than
the others do. It compares durations, so the machines' clocks need not agree.

Look at what differs on that rank: its disk, its share of the data, longer samples, logging or saving that only it
does, another job on its cores, or a throttled GPU.
"""


def slowest(ranks: Sequence[RankSummary]) -> RankSummary:
    return min(ranks, key=lambda rank: rank.waiting_s / (rank.steps or 1))


def in_ranks(ranks: Sequence[RankSummary], earlier: Sequence[Finding]) -> Iterator[Finding]:
    slow = slowest(ranks)
    others = [rank for rank in ranks if rank is not slow]

    def scaled(rank: RankSummary, seconds: float) -> float:
        return seconds * (slow.steps or 1) / (rank.steps or 1)

    waited = float(np.median([scaled(rank, rank.waiting_s) for rank in others])) - slow.waiting_s
    excess = {
        where: seconds - float(np.median([scaled(rank, rank.costs.get(where, 0.0)) for rank in others]))
        for where, seconds in slow.costs.items()
    }
    where = max(excess, key=lambda key: excess[key], default=None)
    if where is None or waited < common.PROBLEM_SHARE * slow.loop_s or excess[where] < 0.25 * waited:
        return
    # The next slowest rank takes over as the limit.
    saves = min(min(scaled(rank, rank.waiting_s) for rank in others) - slow.waiting_s, sum(excess.values()))
    saves = max(saves, 0) if saves > waited / 2 else min(waited, sum(excess.values()))
    steps = slow.steps or 1
    # Two ranks on a busy machine differ a little on every line. A real straggler is far slower on one.
    stands_out = excess[where] > slow.costs[where] / 3 or excess[where] > 0.1 * slow.loop_s
    place = where if isinstance(where, Place) else None
    floor_s = common.MIN_PROBLEM_S if place else 0  # a trace is a short sample of a long run
    what = "on this line" if place else "on " + str(where).removesuffix("_s").replace("_", " ")
    host = f" (on {slow.host})" if len({rank.host for rank in ranks}) > 1 else ""
    yield Finding(
        KIND,
        PROBLEM if stands_out and saves > max(common.PROBLEM_SHARE * slow.loop_s, floor_s) else NOTE,
        f"Rank {slow.rank}{host} holds the others up",
        f"In each step, rank {slow.rank} spends {duration(excess[where] / steps)} more than the others {what}. "
        "They wait "
        f"{duration(waited / steps)} for it, which looks like a long backward() or collective.",
        f"Find what differs on rank {slow.rank}: its disk, its share of the data, or work that only it does.",
        place,
        cost_s=waited,
        saves_s=max(saves, 0.0) or None,
    )
