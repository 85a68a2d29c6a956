"""Parses the command line, and turns errors into one line and an exit code."""

from __future__ import annotations

import argparse
import os
import sys
from importlib import import_module

from stepwatch import __version__
from stepwatch._cli import outputs
from stepwatch._errors import InputError
from stepwatch._messages import say

COMMANDS = {
    "run": "run a script, unedited, and report where its time goes",
    "report": "report on a recording, a profiler trace or an nvidia-smi log",
    "compare": "say whether steps got slower or faster between runs, and why",
    "tune": "try fixes on an unedited script, and measure what they save",
    "watch": "show the GPUs and a running process, live",
    "check": "check stepwatch's timings on this machine's GPU, in about a minute",
    "explain": "explain one kind of finding",
    "demo": "run a small training script with planted faults",
}


def main(argv: list[str] | None = None) -> int:
    _stand_in_for_closed_streams()
    words = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="stepwatch", description="Tells PyTorch users where their time really goes.")
    parser.add_argument("--version", action="version", version=f"stepwatch {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        if words[:1] == [name]:  # only the one that is asked for is imported
            import_module(f"stepwatch._cli.{name}").add_arguments(command)
            words, job = _split_off_job(command, words)
    arguments = parser.parse_args(words)
    arguments.job = job
    code = 0
    try:
        with outputs.despite_loss_of(sys.stdout, only=BrokenPipeError):
            code = import_module(f"stepwatch._cli.{arguments.command}").main(arguments)
    except InputError as error:
        say(f"stepwatch: {error}")
        code = 2
    except KeyboardInterrupt:
        code = 130
    with outputs.despite_loss_of(sys.stderr):
        sys.stderr.flush()
    return code


def _stand_in_for_closed_streams() -> None:
    """print() and argparse use stdout for a closed stderr. The job does not inherit these, and finds its own closed."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def _split_off_job(command: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Everything from the script's name on belongs to the script, even if it looks like one of our options."""
    if not command.get_default("takes_job"):
        return words, []
    takes_value = {option for action in command._actions if action.nargs != 0 for option in action.option_strings}
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-m", "--"):
        index += 2 if words[index] in takes_value else 1
    return words[:index], words[index + (words[index : index + 1] == ["--"]) :]
