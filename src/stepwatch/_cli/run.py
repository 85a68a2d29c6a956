from __future__ import annotations

import argparse
import contextlib
import shlex
import sys
from importlib import import_module
from pathlib import Path

from stepwatch import _format as fmt
from stepwatch._cli import outputs
from stepwatch._errors import InputError
from stepwatch._launch import command, folders, process
from stepwatch._launch.cut import Cut
from stepwatch._messages import say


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
        folder = folders.new_run(arguments.out, job.part)
    except OSError as error:
        if arguments.steps:
            raise InputError(
                f"cannot make a folder for the recording ({error.strerror}). Name one with --out."
            ) from None
        say(f"stepwatch: cannot make a folder for the recording ({error.strerror}). The job runs without it.")
        return process.exit_like(process.run(job.argv, None))
    code = _run(job, folder, arguments)
    if job.prints_report:
        try:
            _report(folder, arguments)
        except InputError as error:
            say(f"stepwatch: {error}")
        except KeyboardInterrupt:
            say(f"stepwatch: interrupted. For the report, run: stepwatch report {shlex.quote(str(folder))}")
        except Exception as error:  # the job's exit code matters more than its report
            say(f"stepwatch: cannot make the report ({type(error).__name__}: {error}). The recording is in {folder}.")
    return process.exit_like(code)


def _run(job: command.Command, folder: Path, arguments: argparse.Namespace) -> int:
    environment = job.environment(folder, arguments.steps, arguments.ops)
    cut = Cut(folder) if arguments.steps else None
    if cut is not None:
        environment.update(cut.environment())
    code = process.run(job.argv, environment, _import_early, cut)
    if cut is not None:
        cut.clear()
    if code and any(folder.glob(f"*{fmt.SUFFIX}")):
        with contextlib.suppress(OSError):
            (folder / fmt.EXIT_CODE_FILE).write_text(str(code))
    return code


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
        say("")
        with outputs.despite_loss_of(sys.stderr):
            terminal.show(report, sys.stderr)
        say("", f"Recorded in {folder}. For a page with charts: stepwatch report --html report.html")
    finally:
        outputs.write(report, arguments)
