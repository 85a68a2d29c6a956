"""From paths to a report, whatever they hold."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from stepwatch import _format as fmt
from stepwatch._analyse import ranks
from stepwatch._analyse.run import Run
from stepwatch._analyse.trace import processes
from stepwatch._analyse.trace.profile import Profile
from stepwatch._errors import InputError
from stepwatch._model import Report
from stepwatch._read import files
from stepwatch._read.kineto import read_kineto
from stepwatch._read.nsight import read_nsight
from stepwatch._read.recording import Recording, read_recording, recordings_in
from stepwatch._read.smi import read_log
from stepwatch._read.trace import Trace
from stepwatch._report import from_log, from_ranks, from_run, from_trace
from stepwatch._words import count, listing

PARALLEL_BYTES = 8 << 20
MAX_PROCESSES = 8
Advance = Callable[[float], None]  # is given the share of the work that is done
Result = TypeVar("Result")


def load(paths: Sequence[Path], advance: Advance = lambda share: None) -> Report:
    found, notices = _files(paths)
    kinds = set(found.values())
    if len(kinds) > 1 and not kinds <= {files.KINETO, files.NSIGHT}:
        raise InputError("these files are of different kinds. Report on them one at a time.")
    if files.RECORDING in kinds:
        report = _of_recordings(list(found), advance)
    elif files.TEXT in kinds:
        if len(found) > 1:
            raise InputError("give one nvidia-smi log at a time.")
        report = from_log.build(read_log(next(iter(found))))
    else:
        report = _of_traces(list(found), advance)
    report.notices += notices
    return report


def _files(paths: Sequence[Path]) -> tuple[dict[Path, str], list[str]]:
    found, notices = {}, []
    for path in paths:
        if not path.is_dir():
            found[path] = files.kind_of(path)
        elif recordings := recordings_in(path):
            found.update(dict.fromkeys(recordings, files.RECORDING))
        else:
            inside = {file: kind for file in sorted(path.iterdir()) if (kind := _trace_kind(file))}
            if not inside:
                raise InputError(f"there is no recording and no profiler trace in {path}.")
            found.update(inside)
    if len({file.parent for file, kind in found.items() if kind == files.RECORDING}) > 1:
        notices.append("The folders were read as the nodes of one job. For two runs, use `stepwatch compare`.")
    return found, notices


def _trace_kind(path: Path) -> str | None:
    try:
        kind = files.kind_of(path) if path.is_file() else None
    except InputError:
        return None
    return kind if kind in (files.KINETO, files.NSIGHT) else None


def _each(work: Callable[[Path], Result], paths: Sequence[Path], advance: Advance) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores == 1 or (len(paths) < 32 and sum(path.stat().st_size for path in paths) < PARALLEL_BYTES):
        yield from map(work, paths)
        return
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

    # Inside a training script, forking is unsafe and spawning would run the script again.
    forks = sys.platform == "linux" and "torch" not in sys.modules and threading.active_count() == 1
    workers = min(cores, MAX_PROCESSES)
    with (
        ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
        if forks
        else ThreadPoolExecutor(workers) as pool
    ):
        for done, result in enumerate(pool.map(work, paths), 1):
            advance(done / len(paths))
            yield result


def _run(path: Path) -> Run:
    recording = read_recording(path)
    workers: list[Recording] = []
    for other in sorted(path.parent.glob(f"{fmt.WORKER_PREFIX}*{fmt.SUFFIX}")):
        try:
            worker = read_recording(other)
        except InputError:
            continue  # a worker can be stopped before its first write
        if worker.last("process")["parent"] == recording.last("process")["pid"] or not workers:
            workers.append(worker)
    return Run(recording, workers)


def main_run(folder: Path) -> Run:
    """The process that took most steps."""
    runs = [_run(path) for path in recordings_in(folder) if not path.name.startswith(fmt.WORKER_PREFIX)]
    return max(runs, key=lambda run: (run.step_count or 0, run.wall_s))


def _summarise_run(path: Path) -> ranks.RankSummary | str:
    try:
        return ranks.of_run(Run(read_recording(path)))
    except InputError as error:
        return str(error)


def _of_recordings(paths: list[Path], advance: Advance) -> Report:
    paths = [path for path in paths if not path.name.startswith(fmt.WORKER_PREFIX)] or paths
    if len(paths) == 1:
        return from_run.build(_run(paths[0]))
    summaries, skipped = _sorted_out(list(_each(_summarise_run, paths, advance)))
    notices = list(skipped)
    training = [summary for summary in summaries if summary.steps] or summaries
    ranked = [summary for summary in training if summary.rank is not None]
    if len(ranked) > 1 or (ranked and (ranked[0].ranks or 1) > 1):
        report = from_ranks.build(ranked, lambda rank, earlier: from_run.build(_run(rank.path), earlier))
    else:
        main = max(training, key=lambda summary: (summary.ended == ranks.AT_LIMIT, summary.loop_s))
        report = from_run.build(_run(main.path))
        if len(training) > 1:
            notices.append(
                f"{count(len(training), 'process', 'processes')} were recorded, and this is the longest. For another, "
                f"give its file in {main.path.parent} to `stepwatch report`."
            )
    report.notices += notices
    report._detail.unfinished += skipped + _failed_processes(summaries, report)
    return report


def _failed_processes(summaries: Sequence[ranks.RankSummary], report: Report) -> list[str]:
    """Those that trained, since a helper is often killed when its work is done."""
    endings = {summary.ended or "" for summary in summaries if summary.steps} - {ranks.FINISHED}
    if not endings or report._detail.unfinished:
        return []
    return [f"Not all of the job's processes finished ({listing(sorted(endings))})."]


def _sorted_out(results: Sequence[Result | str]) -> tuple[list[Result], list[str]]:
    """One bad file among many costs only itself."""
    faults = [result for result in results if isinstance(result, str)]
    if len(faults) == len(results):
        raise InputError(faults[0])
    return [result for result in results if not isinstance(result, str)], [f"Skipped: {fault}" for fault in faults[:5]]


def _read_trace(path: Path, progress: files.Progress | None = None) -> Trace:
    return (read_nsight if files.kind_of(path) == files.NSIGHT else read_kineto)(path, progress)


def _summarise_trace(path: Path) -> ranks.RankSummary | str:
    try:
        return ranks.of_profile(Profile(_read_trace(path)), path)
    except InputError as error:
        return str(error)


def _of_traces(paths: list[Path], advance: Advance) -> Report:
    if len(paths) > 1:
        summaries, notices = _sorted_out(list(_each(_summarise_trace, paths, advance)))
        skipped = list(notices)
        if len({summary.rank for summary in summaries} - {None}) < min(len(summaries), 2):
            shown = summaries[-1].path
            report = from_trace.build(Profile(_read_trace(shown)))
            notices += [f"These traces are not ranks of one job, so only {shown.name} is shown."] * (len(summaries) > 1)
        else:
            ranked = [summary for summary in summaries if summary.rank is not None]
            report = from_ranks.build(
                ranked, lambda rank, earlier: from_trace.build(Profile(_read_trace(rank.path)), earlier)
            )
        report.notices += notices
        report._detail.unfinished += skipped
        return report
    size = max(paths[0].stat().st_size, 1)
    whole = Profile(_read_trace(paths[0], lambda done: advance(done / size)))
    parts = {part.rank: Profile(part) for part in processes.split(whole.trace)}
    if len(parts) == 1:
        return from_trace.build(whole)
    summaries = [ranks.of_profile(part, paths[0]) for part in parts.values()]
    report = from_ranks.build(summaries, lambda rank, earlier: from_trace.build(parts[rank.rank], earlier))
    report.device, report.input = from_trace.figures(whole)
    report.notices.append(
        "The file holds several processes, numbered here as ranks. Busy and loading time cover them all."
    )
    return report
