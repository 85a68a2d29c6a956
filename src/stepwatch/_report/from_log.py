"""The report of an nvidia-smi log."""

from __future__ import annotations

import numpy as np

from stepwatch import _model as model
from stepwatch._read.smi import GpuLog
from stepwatch._report import verdict

MAX_GPUS = 64


def build(log: GpuLog) -> model.Report:
    report = model.Report(source="gpu-log", name=log.name, notices=log.notices)
    times = np.array([reading.seconds for reading in log.readings], float)
    timed = not np.isnan(times).any() and bool(np.all(np.diff(times) > -1))
    groups: dict[str, list[int]] = {}
    for index, reading in enumerate(log.readings):
        groups.setdefault(reading.gpu, []).append(index)
    for name, indexes in list(groups.items())[:MAX_GPUS]:
        at = times[indexes] - times[0] if timed else np.arange(len(indexes))
        percents = np.array([log.readings[i].percent for i in indexes], float)
        megabytes = np.array([log.readings[i].megabytes for i in indexes], float)
        report.gpus.append(_summary(name, percents[~np.isnan(percents)]))
        for title, values in ((f"GPU {name}: utilisation (%)", percents), (f"GPU {name}: memory (MiB)", megabytes)):
            if (known := ~np.isnan(values)).any():
                report._detail.series[title] = (at[known], values[known])
    if timed:
        report.wall_s = float(times[-1] - times[0]) or None
    else:
        report.notices.append("The log has no usable times, so readings are shown in their order.")
    means = [gpu.mean_pct for gpu in report.gpus if gpu.mean_pct is not None]
    report.device.utilisation_pct = float(np.mean(means)) if means else None
    report.verdict = verdict.of_utilisation(report.gpus)
    return report


def _summary(name: str, percents: np.ndarray) -> model.Gpu:
    if not len(percents):
        return model.Gpu(name, 0, None, 0, None)
    return model.Gpu(name, len(percents), float(percents.mean()), int((percents == 0).sum()), float(percents.max()))
