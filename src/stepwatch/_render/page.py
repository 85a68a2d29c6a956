"""The report as one HTML file that works offline."""

from __future__ import annotations

import html
import re
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from stepwatch._model import PROBLEM, Report, plain
from stepwatch._render import summary
from stepwatch._words import duration, percent

ASSETS = Path(__file__).with_name("assets")
MAX_POINTS = 6000
MAX_FILES = 8
WHOLE_FILE_LINES = 120
CONTEXT_LINES = 3


def render(report: Report) -> str:
    environment = Environment(loader=FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(duration=duration, percent=percent, label=summary.label, with_code=_with_code)
    sources = _sources(report)
    return environment.get_template("page.html").render(
        report=report,
        headline=summary.headline(report),
        problem=PROBLEM,
        facts=[fact for fact in summary.facts(report) if fact[0] not in ("Time", "Idle")],
        tables=[table for table in summary.tables(report, 25) if not (sources and table.title == "Costliest lines")],
        sources=sources,
        anchors={(file["name"], row["number"]): row["id"] for file in sources for row in file["rows"] if row},
        data=_data(report),
        # Inside a script element, only these two sequences can end it or change how it is parsed.
        plotly=Markup(get_plotlyjs().replace("</script", "<\\/script").replace("<!--", "\\x3c!--")),
    )


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest point of each stretch, so that every spike stays."""
    if len(y) <= MAX_POINTS:
        return x, y
    width = -(-2 * len(y) // MAX_POINTS)
    blocks = np.pad(y, (0, -len(y) % width), "edge").reshape(-1, width)
    starts = np.arange(len(blocks)) * width
    kept = np.unique(np.minimum(np.append(starts + blocks.argmin(1), starts + blocks.argmax(1)), len(y) - 1))
    return x[kept], y[kept]


def _with_code(text: str) -> Markup:
    parts = re.split(r"`([^`]+)`", text)
    return Markup("").join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part) for index, part in enumerate(parts)
    )


def _data(report: Report) -> dict[str, Any]:
    """plotly reads a few HTML tags in its labels, so all text is escaped for it."""
    detail = report._detail

    def curve(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        x, y = thinned(np.asarray(x), np.asarray(y, float))
        return {"x": np.round(x, 4).tolist(), "y": [float(f"{value:.5g}") for value in y]}

    data: dict[str, Any] = {
        "series": [{"title": html.escape(title, False), **curve(*pair)} for title, pair in detail.series.items()]
    }
    if detail.step_times is not None and len(detail.step_times) > 1:
        data["steps"] = curve(np.arange(1, len(detail.step_times) + 1), detail.step_times * 1e3)
        data["steps"].update(
            marks=detail.step_marks, warmup=report.step_time.warmup_steps or 0, steady=report.step_time.steady_s
        )
    if detail.typical_step:
        spans = [
            {**plain(span), "name": html.escape(span.name[:140], False), "took": duration(span.length_s)}
            for span in detail.typical_step
        ]
        data["lanes"] = {"spans": spans, "arrows": detail.arrows}
    data["timed"] = report.wall_s is not None
    return data


def _sources(report: Report) -> list[dict[str, Any]]:
    costs = {(line.file, line.line): line for line in report.lines}
    blamed = {(p.file, p.line) for f in report.findings if f.severity == PROBLEM for p in (f.place, f.cause) if p}
    mentioned = {(p.file, p.line) for f in report.findings for p in (f.place, f.cause) if p}
    # Bars are scaled to the loop, or imports would dwarf it.
    looping = [
        max(line.true_s or 0, line.host_s or 0)
        for line in report.lines
        if (line.startup_s or 0) < 0.8 * (line.true_s or 0) or not line.startup_s
    ]
    longest = max(looping, default=0) or 1
    files: list[dict[str, Any]] = []
    for name in list(dict.fromkeys(line.file for line in report.lines if line.file in report._detail.sources))[
        :MAX_FILES
    ]:
        texts = report._detail.sources[name]
        hot = {
            n
            for (file, n), line in costs.items()
            if file == name and max(line.true_s or 0, line.host_s or 0) > longest / 200
        }
        hot |= {number for file, number in mentioned if file == name}
        rows: list[dict[str, Any] | None] = []
        for number, text in enumerate(texts[:-1] if texts[-1] == "" else texts, 1):
            if len(texts) <= WHOLE_FILE_LINES or not hot.isdisjoint(
                range(number - CONTEXT_LINES, number + CONTEXT_LINES + 1)
            ):
                line = costs.get((name, number)) if number in hot else None
                startup = bool(line and (line.startup_s or 0) > 0.8 * (line.true_s or 0))
                widths = (
                    [0 if startup else min(100 * (s or 0) / longest, 100) for s in (line.true_s, line.host_s)]
                    if line
                    else [0, 0]
                )
                rows.append(
                    {
                        "id": f"line-{len(files)}-{number}",
                        "number": number,
                        "text": text[:400],
                        "cost": line,
                        "widths": widths,
                        "startup": startup,
                        "blamed": (name, number) in blamed,
                    }
                )
            elif rows and rows[-1] is not None:
                rows.append(None)
        if hot:
            files.append({"name": name, "rows": rows})
    return files
