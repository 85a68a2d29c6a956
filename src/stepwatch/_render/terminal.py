"""The report as text. Everything of the user's is printed as plain text, never as markup or control codes."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import IO

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stepwatch._model import PROBLEM, Finding, Report
from stepwatch._render import summary
from stepwatch._words import duration

MAX_WIDTH = 110
MAX_NOTES = 3
ROWS = 6
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def console(file: IO[str]) -> Console:
    width = min(Console(file=file).width, MAX_WIDTH) if file.isatty() else MAX_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False, force_jupyter=False)


def text(content: str, style: str = "") -> Text:
    return Text(CONTROL.sub("?", content), style)


def table(rows: Iterable[Sequence[str]], header: Sequence[str], left: Sequence[int] = ()) -> Padding:
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for index, title in enumerate(header):
        side = "left" if index in left else "right"
        longest = MAX_WIDTH - 45 if index in left else None
        grid.add_column(text(title), justify=side, no_wrap=True, overflow="ellipsis", max_width=longest)  # type: ignore[arg-type]
    for row in rows:
        grid.add_row(*map(text, row))
    return Padding(grid, (0, 0, 0, 3), expand=False)


def draw(file: IO[str], paint: Callable[[Console], None]) -> None:
    """Without trailing spaces, and in whatever encoding the file has."""
    out = console(file)
    with out.capture() as captured:
        paint(out)
    encoding = getattr(file, "encoding", None) or "utf-8"
    lines = "\n".join(line.rstrip() for line in captured.get().split("\n"))
    file.write(lines.encode(encoding, "replace").decode(encoding))
    file.flush()


def plain_table(rows: Iterable[Sequence[str]], header: Sequence[str], left: Sequence[int] = ()) -> str:
    buffer = io.StringIO()
    draw(buffer, lambda out: out.print(table(rows, header, left).renderable))
    return buffer.getvalue().rstrip("\n")


def show(report: Report, file: IO[str]) -> None:
    draw(file, lambda out: _print(report, out))


def as_html(report: Report) -> str:
    out = Console(
        file=io.StringIO(),
        record=True,
        width=MAX_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
    )
    _print(report, out)
    return out.export_html(inline_styles=True, code_format='<pre style="line-height: 1.3">{code}</pre>')


def _print(report: Report, out: Console) -> None:
    out.print(text(f"{summary.headline(report)} {report.verdict}", "bold"))
    problems = [finding for finding in report.findings if finding.severity == PROBLEM]
    for number, finding in enumerate(report.findings[: len(problems) + MAX_NOTES], 1):
        out.print()
        out.print(_finding(str(number) if finding.severity == PROBLEM else "-", finding))
    out.print()
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    for label, fact in summary.facts(report):
        facts.add_row(label, text(fact))
    out.print(facts)
    print_sections(out, summary.tables(report, ROWS), report.notices)


def print_sections(out: Console, sections: Sequence[summary.Section], notices: Sequence[str]) -> None:
    for section in sections:
        out.print()
        out.print(text(section.title, "bold"))
        out.print(table(section.rows, section.header, section.left))
        if section.remark:
            out.print(Padding(text(section.remark), (0, 0, 0, 3), expand=False))
    if notices:
        out.print()
    for notice in notices:
        out.print(text(notice, "yellow"))


def as_text(report: Report) -> str:
    buffer = io.StringIO()
    show(report, buffer)
    return buffer.getvalue()


def _finding(label: str, finding: Finding) -> Table:
    problem = finding.severity == PROBLEM
    grid = Table.grid(padding=(0, 2), expand=True)
    grid.add_column(style="bold red" if problem else "dim", width=1 if len(label) == 1 else 2)
    grid.add_column(ratio=1, overflow="fold")
    title = text(finding.title if problem else f"Note: {finding.title}", "bold" if problem else "")
    title.append(f"  [{finding.kind}]", "not bold dim")
    if finding.saves_s:
        title.append(f"  saves about {duration(finding.saves_s)}", "green")
    grid.add_row(label, title)
    if finding.place:
        grid.add_row("", text(f"{finding.place}   {(finding.place.code or '')[:200]}", "cyan"))
    grid.add_row("", text(finding.evidence))
    grid.add_row("", text(f"Fix: {finding.fix}" if problem else finding.fix))
    return grid
