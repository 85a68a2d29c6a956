from __future__ import annotations

import argparse
import sys
from pathlib import Path

from stepwatch._cli import outputs
from stepwatch._errors import InputError
from stepwatch._launch import folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", type=Path, metavar="PATH", help="files or folders (default: the latest run)"
    )
    outputs.add_arguments(parser)
    parser.add_argument("--perfetto", type=Path, metavar="FILE", help="also write the timeline for ui.perfetto.dev")


def main(arguments: argparse.Namespace) -> int:
    from stepwatch._render import perfetto, progress, terminal
    from stepwatch._report.load import load

    outputs.check(arguments.json, arguments.html, arguments.perfetto)
    paths = arguments.paths or [folders.latest_run()]
    for output in filter(None, (arguments.json, arguments.html, arguments.perfetto)):
        if output.resolve() in map(Path.resolve, paths):
            raise InputError(
                f"will not write a report over the input {output}. Is the name of the output file missing?"
            )
    with progress.bar("Reading") as advance:
        report = load(paths, advance)
    outputs.write(report, arguments)
    if arguments.perfetto:
        outputs.write_text(arguments.perfetto, perfetto.render(report))
    terminal.show(report, sys.stdout)
    return 0
