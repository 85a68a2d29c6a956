"""A comparison as text, and as Markdown for a pull request."""

from __future__ import annotations

import re
from typing import IO, Any

from rich.console import Console

from stepwatch._render import summary, terminal
from stepwatch._words import count, duration


def _headline(result: Any) -> str:
    low, high = result.interval_pct
    return (
        f"{result.verdict.capitalize()}: {duration(result.before_s)} → {duration(result.after_s)} a step, "
        f"{result.change_pct:+.1f}% (95% interval {low:+.1f}% to {high:+.1f}%; "
        f"{result.runs[0]} and {count(result.runs[1], 'run')})."
    )


def _sections(result: Any) -> list[summary.Section]:
    def row(change: Any) -> list[str]:
        difference = change.after_s - change.before_s
        return [duration(change.before_s), duration(change.after_s), "+" * (difference > 0) + duration(difference)]

    header = ["before", "after", "change"]
    sections = [
        summary.Section(
            "Phases, for each step", [*header, "phase"], [[*row(c), summary.label(c.name)] for c in result.phases], (3,)
        ),
        summary.Section(
            "Lines, for each step", [*header, "line", ""], [[*row(c), c.name, c.code] for c in result.lines], (3, 4)
        ),
        summary.Section(
            "Problems",
            ["", "problem"],
            [["new", text] for text in result.findings_new] + [["gone", text] for text in result.findings_gone],
            (0, 1),
        ),
        summary.Section(
            "Settings",
            ["setting", "before", "after"],
            [[name, *map(str, pair)] for name, pair in result.settings.items()],
            (0, 1, 2),
        ),
    ]
    return [section for section in sections if section.rows]


def show(result: Any, file: IO[str]) -> None:
    def paint(out: Console) -> None:
        out.print(terminal.text(_headline(result), "bold"))
        for sentence in result.unfinished:
            out.print(terminal.text(sentence, "bold yellow"))
        terminal.print_sections(out, _sections(result), result.notices)

    terminal.draw(file, paint)


def markdown(result: Any) -> str:
    def literal(text: str) -> str:
        # Numeric references cannot start a link, a mention or a table cell.
        return re.sub(r"[^\w .,:+-]|_", lambda match: f"&#{ord(match[0])};", terminal.CONTROL.sub("?", text))

    lines = [f"**{_headline(result)}**"]
    lines += [f"\n**{literal(sentence)}**" for sentence in result.unfinished]
    for section in _sections(result):
        sides = [":--" if index in section.left else "--:" for index in range(len(section.header))]
        rows = [section.header, sides, *([literal(cell) for cell in row] for row in section.rows)]
        lines += ["", f"{section.title}:", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines + [f"\n{notice}" for notice in result.notices]) + "\n"
