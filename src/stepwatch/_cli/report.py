from __future__ import annotations

import argparse
import sys
from pathlib import Path

from stepwatch._cli import outputs
from stepwatch._launch import folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", type=Path, metavar="PATH", help="files or folders (default: the latest run)"
    )
    outputs.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from stepwatch._render import terminal
    from stepwatch._report.load import load

    outputs.check(arguments.json, arguments.html)
    report = load(arguments.paths or [folders.latest_run()])
    outputs.write(report, arguments)
    terminal.show(report, sys.stdout)
    return 0
