"""The timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from typing import Any

from stepwatch._model import Report


def render(report: Report) -> str:
    spans = report._detail.all_spans()
    lanes = {lane: number for number, lane in enumerate(dict.fromkeys(span.lane for span in spans), 1)}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": report.name}}]
    events += [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": n, "args": {"name": lane}} for lane, n in lanes.items()
    ]
    for span in spans:
        start, end = round(span.start_s * 1e6, 3), round((span.start_s + span.length_s) * 1e6, 3)
        place = {"pid": 1, "tid": lanes[span.lane], "ts": start, "dur": round(end - start, 3)}
        events.append({"ph": "X", "name": span.name, "cat": span.role, **place})
    for title, (times, values) in report._detail.series.items():
        pairs = zip(times.tolist(), values.tolist(), strict=True)
        events += [
            {"ph": "C", "name": title, "pid": 1, "ts": at * 1e6, "args": {"value": value}} for at, value in pairs
        ]
    return json.dumps({"stepwatch": 1, "traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))
