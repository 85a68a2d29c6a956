from __future__ import annotations

import argparse

from stepwatch import _findings
from stepwatch._errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="the name in a finding's brackets (default: list them)")


def main(arguments: argparse.Namespace) -> int:
    kinds = sorted(_findings.KINDS)
    if arguments.kind is None:
        for kind in kinds:
            print(f"{kind:17} {_findings.rule(kind).EXPLANATION.splitlines()[0]}")
    elif arguments.kind in kinds:
        print(_findings.rule(arguments.kind).EXPLANATION, end="")
    else:
        raise InputError(f"there is no finding called {arguments.kind!r}. The kinds are: {', '.join(kinds)}.")
    return 0
