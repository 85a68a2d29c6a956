"""One module for each kind of finding, with its rule, its wording and its explanation."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import Any

from stepwatch._model import PROBLEM, Finding

# A rule sees what the ones before it found, and leaves alone the time that they have explained.
KINDS = (
    "carried-state",
    "memory-growth",
    "debug-mode",
    "recompile",
    "denormals",
    "oversubscribed",
    "unused-device",
    "slowdown",
    "cleanup",
    "worker-restart",
    "straggler",
    "communication",
    "allocator",
    "slow-transfer",
    "sync-stall",
    "input-wait",
    "host-work",
    "launch-bound",
    "autocast-cast",
    "misleading-timer",
    "misplaced-wait",
    "warm-up",
)


def rule(kind: str) -> ModuleType:
    return import_module(f"{__name__}.{kind.replace('-', '_')}")


def find(entry: str, subject: Any, limit_s: float, earlier: list[Finding] | None = None) -> list[Finding]:
    """Apply each rule's `in_run`, `in_trace` or `in_ranks`. `limit_s` is the time that there is to save."""
    found = list(earlier or [])
    for kind in KINDS:
        if check := getattr(rule(kind), entry, None):
            found += list(check(subject, found))
    return settle(found, limit_s)


def settle(findings: list[Finding], limit_s: float) -> list[Finding]:
    """Problems first, each kind by importance, with savings that together fit inside the run."""

    def importance(finding: Finding) -> tuple[bool, bool, bool, float]:
        problem = finding.severity == PROBLEM
        seconds = finding.saves_s or finding.cost_s or 0.0
        return (
            not problem,
            not (problem and finding._spoils_result),
            finding.kind == "warm-up" and seconds < limit_s / 3,
            -seconds,
        )

    ordered = sorted(findings, key=importance)
    for finding in ordered:
        if finding.saves_s is not None:
            finding.saves_s = float(min(finding.saves_s, limit_s))
            limit_s -= finding.saves_s
    return ordered
