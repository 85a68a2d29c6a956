"""`bench` over a range of sizes and devices."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stepwatch._experiments import statistics
from stepwatch._experiments.bench import Options, compare
from stepwatch._experiments.results import Comparison
from stepwatch._words import duration

WITH_TRANSFER = " with transfer"
BUDGET_S = 0.4  # for each size


@dataclass(repr=False)
class Scaling:
    results: dict[int, Comparison]
    crossovers: dict[str, float | None]  # the size above which each candidate beats the first; 0 if it always does

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A plotly figure, which a notebook shows. With a path, it is also saved as a page that works offline."""
        import plotly.graph_objects as go

        sizes = list(self.results)
        figure = go.Figure(
            layout={
                "xaxis": {"type": "log", "title": "size"},
                "yaxis": {"type": "log", "title": "seconds for a call"},
                "template": "simple_white",
            }
        )
        for name in self.results[sizes[0]]:
            figure.add_scatter(
                x=sizes, y=[self.results[n][name].median_s for n in sizes], name=name, mode="lines+markers"
            )
        if path is not None:
            figure.write_html(Path(path), include_plotlyjs=True)
        return figure

    def __repr__(self) -> str:
        from stepwatch._render.terminal import plain_table

        names = list(next(iter(self.results.values())))
        rows = [[f"{n:,}", *(duration(result[name].median_s) for name in names)] for n, result in self.results.items()]
        lines = [plain_table(rows, ["n", *names])]
        for name, size in self.crossovers.items():
            where = "at every size tried" if size == 0 else size and f"above n = {size:,.0f} or so"
            lines.append(
                f"{name} wins against {names[0]} {where}."
                if where
                else f"{name} does not win against {names[0]} at the largest size."
            )
        warnings = dict.fromkeys(warning for result in self.results.values() for warning in result.warnings)
        return "\n".join(lines + [f"Warning: {warning}" for warning in warnings])


def scale(
    functions: Mapping[str, Callable[..., Any]],
    options: Options,
    sizes: Sequence[int] | None,
    devices: Sequence[str] | None,
) -> Scaling:
    if not sizes or min(sizes) <= 0 or options.setup is None:
        raise ValueError("give `sizes`, all above 0, and a `setup` that makes the arguments for a size.")
    results = {}
    for size in sorted(set(sizes)):
        made = options.setup(size)
        inputs = (*(made if isinstance(made, tuple) else (made,)), *options.args)
        candidates = {}
        for name, function in functions.items():
            for device in devices or [None]:  # type: ignore[list-item]
                label = " on ".join(filter(None, [name if len(functions) > 1 or not devices else None, device]))
                candidates.update(_on_device(label, function, inputs, options.kwargs, device))
        plain = replace(options, args=(), kwargs={}, setup=None, budget_s=options.budget_s or BUDGET_S)
        results[size] = compare(candidates, plain, same_results=not devices)
    first, *others = next(iter(results.values()))
    return Scaling(results, {name: _crossover(results, first, name) for name in others})


def _moved(value: Any, device: str) -> Any:
    import copy

    import torch

    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device)
    if type(value) in (tuple, list):
        return type(value)(_moved(part, device) for part in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _on_device(
    label: str, function: Callable[..., Any], inputs: tuple[Any, ...], kwargs: Mapping[str, Any], device: str | None
) -> dict[str, Callable[[], Any]]:
    resident = _moved(inputs, device) if device else inputs
    found = {label: lambda: function(*resident, **kwargs)}
    if device and device != "cpu":
        import torch

        # A model stays on the device. Only the data goes there and back.
        sources = [
            there if isinstance(here, torch.nn.Module) else here for here, there in zip(inputs, resident, strict=True)
        ]

        def round_trip() -> Any:
            moved = [part if isinstance(part, torch.nn.Module) else _moved(part, device) for part in sources]
            return _moved(function(*moved, **kwargs), "cpu")

        found[label + WITH_TRANSFER] = round_trip
    return found


def _crossover(results: dict[int, Comparison], first: str, name: str) -> float | None:
    sizes = list(results)
    ratios = [math.log(results[n][name].median_s / results[n][first].median_s) for n in sizes]
    largest = results[sizes[-1]]
    clearly = largest[name].interval_s[1] < largest[first].interval_s[0] * (1 - statistics.MARGIN)
    if not clearly:
        return None
    last_loss = max((index for index, ratio in enumerate(ratios) if ratio >= 0), default=None)
    if last_loss is None:
        return 0
    share = ratios[last_loss] / (ratios[last_loss] - ratios[last_loss + 1])
    return sizes[last_loss] * (sizes[last_loss + 1] / sizes[last_loss]) ** share
