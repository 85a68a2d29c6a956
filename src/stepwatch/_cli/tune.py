from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from stepwatch._cli import outputs
from stepwatch._errors import InputError
from stepwatch._launch import command
from stepwatch._messages import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stepwatch tune [options] SCRIPT [ARG...]"
    parser.set_defaults(takes_job=True)
    parser.add_argument("--yes", action="store_true", help="do not ask before starting")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result as JSON")
    parser.add_argument("--diff", type=Path, metavar="FILE", help="also write the edit, for git apply")
    parser.add_argument(
        "--numerics", action="store_true", help="also try changes that may change numbers, such as autocast"
    )
    parser.add_argument(
        "--steps", type=outputs.positive, metavar="N", help="steps in each run (default: about 6 s of them)"
    )
    parser.add_argument(
        "--budget",
        type=outputs.positive,
        default=140,
        metavar="SECONDS",
        help="time for the whole search (default: 140)",
    )


def main(arguments: argparse.Namespace) -> int:
    from stepwatch._experiments.tune import outcome
    from stepwatch._experiments.tune.guards import choice
    from stepwatch._experiments.tune.search import Search

    job = command.parse(arguments.job)
    if job.script is None and arguments.job[0] != "-m":
        raise InputError("tune takes a Python script or -m MODULE: it cannot guard what another command writes.")
    outputs.check(arguments.json, arguments.diff)
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as scratches:
        guards = choice.from_the_system(job, scratches)
        guard = next(guards, None) or choice.last_resort(job, scratches)
        say("tune runs your script many times, and stops it early.", *guard.description())
        if not arguments.yes and not _agreed():
            raise InputError("nothing was run. Answer y, or give --yes.")
        search = Search(guard, arguments.budget, arguments.steps, arguments.numerics)
        search.run(other_guards=guards)
        found = outcome.summarise(search)
    outputs.write_json(arguments.json, found)
    if arguments.diff:
        outputs.write_text(arguments.diff, found["diff"] or "")
    say("")
    outcome.show(found, sys.stdout)
    return 0


def _agreed() -> bool:
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
