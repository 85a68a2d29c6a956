from __future__ import annotations

import argparse
import contextlib
import sys
from importlib import import_module
from pathlib import Path

from stepwatch._cli import outputs
from stepwatch._errors import InputError
from stepwatch._format import CUT_FILE
from stepwatch._launch import command, folders, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stepwatch run [options] (SCRIPT | -m MODULE | COMMAND) [ARG...]"
    parser.set_defaults(takes_job=True)
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the recording here (default: in .stepwatch)")
    outputs.add_arguments(parser)
    parser.add_argument(
        "--ops", action="store_true", help="also profile the operators inside each line, for a few steps"
    )
    parser.add_argument("--steps", type=outputs.positive, metavar="N", help="end the job after N steps")


def main(arguments: argparse.Namespace) -> int:
    job = command.parse(arguments.job)
    outputs.check(arguments.json, arguments.html)
    try:
        folder = folders.new_run(arguments.out, job.spans_nodes)
    except OSError as error:
        if arguments.steps:
            raise InputError(
                f"cannot make a folder for the recording ({error.strerror}). Name one with --out."
            ) from None
        _say(f"cannot make a folder for the recording ({error.strerror}). The job runs without it.")
        return process.exit_like(process.run(job.argv, None))
    code = process.run(
        job.argv,
        job.environment(folder, arguments.steps, arguments.ops),
        _import_early,
        folder / CUT_FILE if arguments.steps else None,
    )
    if job.prints_report:
        try:
            _report(folder, arguments)
        except InputError as error:
            _say(str(error))
        except KeyboardInterrupt:
            _say(f"interrupted. For the report, run: stepwatch report {folder}")
        except Exception as error:  # the job's exit code matters more than its report
            _say(f"cannot make the report ({type(error).__name__}: {error}). The recording is in {folder}.")
    return process.exit_like(code)


def _import_early() -> None:
    """While the job runs, so that the report follows it at once."""
    with contextlib.suppress(Exception):
        import_module("stepwatch._report.load")
        import_module("stepwatch._render.terminal")
        findings = import_module("stepwatch._findings")
        for kind in findings.KINDS:
            findings.rule(kind)


def _report(folder: Path, arguments: argparse.Namespace) -> None:
    from stepwatch._read.recording import recordings_in
    from stepwatch._render import terminal
    from stepwatch._report.load import load

    if not recordings_in(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()
        raise InputError("nothing was recorded: the command ran none of your Python code, or could not write.")
    report = load([folder])
    try:
        print(file=sys.stderr)
        terminal.show(report, sys.stderr)
        print(f"\nRecorded in {folder}. For a page with charts: stepwatch report --html report.html", file=sys.stderr)
    finally:
        outputs.write(report, arguments)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"stepwatch: {message}", file=sys.stderr)
