"""Intervals and tests for timings, which assume nothing about their distribution."""

from __future__ import annotations

import math

import numpy as np

ALPHA = 0.05
# Copies of one function differ by up to this much, through where their data lies in memory.
MARGIN = 0.01


def median_interval(values: np.ndarray) -> tuple[float, float]:
    """A 95% interval for the median, from order statistics. With under six values it is their range."""
    ordered, size = np.sort(values), len(values)
    outside = max(math.floor((size - 1.96 * math.sqrt(size)) / 2) - 1, 0)
    return float(ordered[outside]), float(ordered[size - 1 - outside])


def beats(times: np.ndarray, others: np.ndarray, alpha: float) -> bool:
    """Whether `times` is established as smaller, pair by pair, however often this has been asked before.

    Each pair ran in random order, so without a real difference a win is a coin toss, whatever the machine does. The
    likelihood ratio of the wins, averaged over all better coins, passes 1/alpha with a chance of at most alpha, ever.
    """
    wins = int((times < others * (1 - MARGIN)).sum())
    if wins <= len(times) / 2:
        return False
    chance = np.linspace(0.52, 0.99, 48)
    evidence = wins * np.log(2 * chance) + (len(times) - wins) * np.log(2 * (1 - chance))
    return bool(np.logaddexp.reduce(evidence) - math.log(len(chance)) > -math.log(alpha))


def winner(times: dict[str, np.ndarray]) -> str | None:
    best = min(times, key=lambda name: float(np.median(times[name])))
    established = all(beats(times[best], times[name], ALPHA / len(times)) for name in times if name != best)
    return best if established else None


def mean_interval(values: np.ndarray) -> tuple[float, float] | None:
    """Student's 95% interval, for a few independent runs."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    half = float(stdtrit(len(values) - 1, 1 - ALPHA / 2) * values.std(ddof=1) / math.sqrt(len(values)))
    return float(values.mean()) - half, float(values.mean()) + half
