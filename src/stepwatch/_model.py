"""The report: what `--json` writes, what `stepwatch.load` returns, and what every renderer draws from."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, is_dataclass
from importlib import import_module
from typing import Any

# 1: the first schema. Fields may be added without a new number.
SCHEMA = 1
PROBLEM, NOTE = "problem", "note"


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    code: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Finding:
    kind: str
    severity: str
    title: str
    evidence: str
    fix: str
    place: Place | None = None
    cause: Place | None = None
    cost_s: float | None = None
    saves_s: float | None = None
    _nodes: Any = field(default=None, repr=False, compare=False)  # the call stacks whose time it explains
    _spoils_result: bool = field(default=False, repr=False, compare=False)


@dataclass
class Input:
    fetch_s: float | None = None
    exposed_s: float | None = None


@dataclass
class Device:
    name: str | None = None
    span_s: float | None = None
    busy_s: float | None = None
    kernels: int | None = None
    exposed_comm_s: float | None = None
    utilisation_pct: float | None = None
    peak_bytes: int | None = None


@dataclass
class StepTime:
    first_s: float | None = None
    steady_s: float | None = None
    warmup_steps: int | None = None


@dataclass
class Line:
    file: str
    line: int
    host_s: float | None
    true_s: float | None
    code: str | None = None
    startup_s: float | None = None  # the part of its true time that came before the first step


@dataclass
class Trial:
    steps: int
    wall_s: float
    epochs: int | None = None
    samples: int | None = None
    step_s: float | None = None
    parameters: int | None = None
    warmup_s: float | None = None


@dataclass
class Rank:
    rank: int
    steps: int | None
    wall_s: float
    step_s: float | None
    waiting_s: float | None
    ended: str | None = None


@dataclass
class Operator:
    name: str
    shapes: str | None
    calls: int
    host_s: float | None
    device_s: float | None
    first_s: float | None
    later_s: float | None
    module: str | None = None
    place: Place | None = None


@dataclass
class Timer:
    name: str
    calls: int
    host_s: float
    true_s: float | None
    first_s: float | None


@dataclass
class Gpu:
    name: str
    samples: int
    mean_pct: float | None
    zero_samples: int
    max_pct: float | None = None


@dataclass
class Span:
    lane: str
    name: str
    start_s: float
    length_s: float
    role: str = "other"


@dataclass
class Detail:
    """What the page and `compare` draw on. It is not part of the JSON, and may change in any release."""

    step_times: Any = None
    profiled: Any = None  # which steps `--ops` slowed
    step_marks: list[tuple[int, str]] = field(default_factory=list)
    series: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # "title (unit)" → seconds, values
    typical_step: list[Span] = field(default_factory=list)
    arrows: list[tuple[int, int]] = field(default_factory=list)  # from a wait to the work that it waited for
    sources: dict[str, list[str]] = field(default_factory=dict)
    step_lines: dict[tuple[str, int], float] = field(default_factory=dict)  # true time for each step
    all_spans: Any = list
    unfinished: list[str] = field(default_factory=list)  # how the job or its file fell short, in sentences


@dataclass
class Report:
    source: str  # "run", "trace" or "gpu-log"
    name: str
    verdict: str = ""
    wall_s: float | None = None
    steps: int | None = None
    steps_estimated: bool = False
    epochs: int | None = None
    overhead_s: float | None = None
    phases: dict[str, float] | None = None
    idle: dict[str, float] | None = None
    step_time: StepTime = field(default_factory=StepTime)
    input: Input = field(default_factory=Input)
    device: Device = field(default_factory=Device)
    findings: list[Finding] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    trial_summary: str | None = None
    ranks: list[Rank] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    timers: list[Timer] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    _detail: Detail = field(default_factory=Detail, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        return {"schema": SCHEMA, **plain(self)}

    def __str__(self) -> str:
        return import_module("stepwatch._render.terminal").as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return import_module("stepwatch._render.terminal").as_html(self)

    def metrics(self) -> dict[str, float]:
        """The measured numbers under flat names, for an experiment tracker."""
        data = self.to_dict()
        found = {name: data[name] for name in ("wall_s", "steps", "overhead_s")}
        for section in ("phases", "step_time", "input", "device"):
            found.update({f"{section}/{name}": value for name, value in (data[section] or {}).items()})
        problems = [finding for finding in self.findings if finding.severity == PROBLEM]
        found.update(problems=len(problems), saves_s=sum(finding.saves_s or 0.0 for finding in problems))
        return {name: value for name, value in found.items() if isinstance(value, (int, float))}


def plain(value: Any) -> Any:
    """Dataclasses as dicts without their private fields, and numpy's numbers as Python's."""
    if is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in fields(value) if not f.name.startswith("_")}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float):
        return round(value, 9) if abs(value) < float("inf") else None
    return value
