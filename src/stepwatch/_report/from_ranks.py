"""One report for many ranks: the slowest rank's own, with a row for each of the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from stepwatch import _findings
from stepwatch import _model as model
from stepwatch._analyse.ranks import RankSummary
from stepwatch._findings import straggler
from stepwatch._report import verdict
from stepwatch._words import count

Build = Callable[[RankSummary, list[model.Finding]], model.Report]


def build(summaries: Sequence[RankSummary], report_of: Build) -> model.Report:
    latest = {s.rank: s for s in sorted(summaries, key=lambda s: (s.attempt, s.steps or 0))}
    ranks = sorted(latest.values(), key=lambda summary: summary.rank or 0)
    most = max(rank.steps or 0 for rank in ranks)
    comparable = [rank for rank in ranks if (rank.steps or 0) >= most / 2]
    found = _findings.find("in_ranks", comparable, comparable[0].loop_s) if len(comparable) > 1 else []
    shown = straggler.slowest(comparable) if found else comparable[0]
    predicted = sum(finding.saves_s or 0 for finding in found)
    report = report_of(shown, found)
    _drop_repeats(report, predicted)
    report.verdict = verdict.of_problems(report) or report.verdict
    report.ranks = [model.Rank(r.rank or 0, r.steps, r.wall_s, r.step_s, r.waiting_s, r.ended) for r in ranks]
    gaps = _gaps(summaries, ranks)
    report.notices += [f"Apart from the table of ranks, the figures are those of rank {shown.rank}.", *gaps]
    report._detail.unfinished += gaps
    return report


def _drop_repeats(report: model.Report, predicted: float) -> None:
    """The slow rank's own finding for the straggler's line is the same cause. It stays, for its fix."""
    for cause in [f for f in report.findings if f.kind == straggler.KIND and f.severity == model.PROBLEM]:
        for finding in report.findings:
            if finding is not cause and cause.place in (finding.place, finding.cause) and finding.saves_s is not None:
                cause.saves_s = min((cause.saves_s or 0) + finding.saves_s, predicted)
                finding.severity, finding.saves_s = model.NOTE, None
    report.findings = _findings.settle(report.findings, report.wall_s or 0)


def _gaps(summaries: Sequence[RankSummary], ranks: Sequence[RankSummary]) -> list[str]:
    expected = min(max(rank.ranks or 0 for rank in ranks), 1_000_000)
    missing = sorted(set(range(expected)) - {rank.rank for rank in ranks})
    killed = [rank.rank for rank in ranks if rank.ended == "killed"]
    restarted = sorted(rank or 0 for rank, times in Counter(s.rank for s in summaries).items() if times > 1)
    found = []
    for numbers, text in (
        (missing, "Missing"),
        (killed, "Killed, or still running"),
        (restarted, "Restarted, and only the last attempt is shown"),
    ):
        if numbers:
            listed = ", ".join(map(str, numbers[:8])) + (", …" if len(numbers) > 8 else "")
            found.append(f"{text}: {count(len(numbers), 'rank')} of {max(expected, len(ranks))} ({listed}).")
    return found
