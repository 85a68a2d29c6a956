from __future__ import annotations

import argparse

from stepwatch import _findings
from stepwatch._errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="the name in a finding's brackets (default: list them)")
    parser.add_argument("--all", action="store_true", help="explain every kind, as Markdown")


def main(arguments: argparse.Namespace) -> int:
    kinds = sorted(_findings.KINDS)
    if arguments.all:
        print("# Findings\n\n`stepwatch explain KIND` prints the same text, and `stepwatch explain --all` this page.")
        for kind in kinds:
            print(f"\n## {kind}\n\n{_findings.rule(kind).EXPLANATION}", end="")
    elif arguments.kind is None:
        for kind in kinds:
            print(f"{kind:17} {_findings.rule(kind).EXPLANATION.splitlines()[0]}")
    elif arguments.kind in kinds:
        print(_findings.rule(arguments.kind).EXPLANATION, end="")
    else:
        raise InputError(f"there is no finding called {arguments.kind!r}. The kinds are: {', '.join(kinds)}.")
    return 0
