"""Finds where a series of times settles, if it does."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MIN_VALUES = 5
BLOCKS = 8
DRIFT = 1.3


@dataclass
class Steady:
    warmup: int  # how many values come before the steady ones
    typical_s: float | None  # their median, or None if there is no steady state
    excess_s: float  # what the first values cost beyond that


def block_medians(values: np.ndarray, blocks: int = BLOCKS) -> np.ndarray:
    return np.array([np.median(block) for block in np.array_split(values, min(blocks, len(values)))])


def trend(levels: np.ndarray) -> float:
    """Kendall's tau against time: 1 if each level is above all earlier ones, -1 if below."""
    signs = np.sign(levels[None, :] - levels[:, None])[np.triu_indices(len(levels), 1)]
    return float(signs.mean()) if len(signs) else 0.0


def find_steady(times: np.ndarray) -> Steady:
    if len(times) < MIN_VALUES:
        settled = len(times) > 1 and times[0] > 1.5 * np.median(times[1:])
        return Steady(int(settled), None, float(times[0] - np.median(times[1:])) if settled else 0.0)
    late = times[len(times) // 2 :]
    low, level, high = np.percentile(late[:: len(late) // 50_000 + 1], [25, 50, 75])
    limit = level * 1.15 + 1.5 * (high - low)
    # Warm-up ends at the first value that is usual and is followed mostly by usual ones.
    usual = (times[: len(times) // 2 + 3] <= limit).astype(int)
    settled_at = np.flatnonzero(usual & (np.convolve(usual, np.ones(5, int))[4:] >= 3))
    warmup = int(settled_at[0]) if len(settled_at) else len(times) // 2
    rest = times[warmup:]
    levels = block_medians(rest)
    drifts = len(rest) >= 2 * BLOCKS and abs(trend(levels)) > 0.7 and levels.max() > DRIFT * levels.min()
    baseline = levels[0] if drifts else float(np.median(rest))
    excess = float(np.maximum(times[:warmup] - baseline, 0).sum())
    return Steady(warmup, None if drifts else float(baseline), excess)
