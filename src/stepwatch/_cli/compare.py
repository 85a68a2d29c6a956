from __future__ import annotations

import argparse
import sys
from pathlib import Path

from stepwatch._cli import outputs
from stepwatch._messages import say

SIDE = "a run's folder or a trace; for several runs, a folder of them, or their paths with commas between"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help=SIDE)
    parser.add_argument("after", metavar="AFTER", help="likewise")
    parser.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if steps are established as slower, and by more than this",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the comparison as JSON")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write it as Markdown, for a pull request")


def main(arguments: argparse.Namespace) -> int:
    from stepwatch._render import comparison as render
    from stepwatch._report.comparison import compare
    from stepwatch._report.load import load

    outputs.check(arguments.json, arguments.markdown)
    before, after = ([load([path]) for path in _runs(side)] for side in (arguments.before, arguments.after))
    result = compare(before, after, arguments.fail_above)
    outputs.write_json(arguments.json, result.to_dict())
    if arguments.markdown:
        outputs.write_text(arguments.markdown, render.markdown(result))
    with outputs.despite_loss_of(sys.stdout):
        render.show(result, sys.stdout)
    if result.unfinished and not sys.stdout.isatty():  # a log that only has stderr must not look like a clean pass
        say(*(f"stepwatch: not every run finished. {sentence}" for sentence in result.unfinished))
    return int(result.regression)


def _percent(text: str) -> float:
    value = float(text.removesuffix("%"))
    if not 0 <= value < float("inf"):
        raise argparse.ArgumentTypeError("give a percentage of 0 or more")
    return value


def _runs(side: str) -> list[Path]:
    from stepwatch._read.recording import recordings_in

    found = []
    for path in (
        [Path(side)] if Path(side).exists() else [Path(part) for part in side.split(",") if part] or [Path(side)]
    ):
        inner = (
            [folder for folder in sorted(path.iterdir()) if folder.is_dir() and recordings_in(folder)]
            if path.is_dir()
            else []
        )
        found += inner if inner and not recordings_in(path) else [path]
    return found
