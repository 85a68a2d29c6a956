"""The options and the writing that several subcommands share."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from stepwatch._errors import InputError
from stepwatch._messages import say

if TYPE_CHECKING:
    from stepwatch._model import Report

OWN_OUTPUT = re.compile(rb'\s*(<!doctype html>|\{\s*"(schema|stepwatch)":|--- a/|\*\*)')
INPUT = re.compile(rb'"traceEvents"|"deviceProperties"|utilization\.gpu|NVIDIA-SMI')


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page that works offline")


def check(*paths: Path | None) -> None:
    """Before long work, so that a typing mistake does not cost its result."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(
                f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
            )
        if path.suffix in (".py", ".stepwatch") or _holds_input(path):
            raise InputError(f"will not write a report over {path}. Is the name of the output file missing?")


def _holds_input(path: Path) -> bool:
    """`--json traces/*.json` makes the first trace the output."""
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            head = file.read(65536)
    except OSError:
        return False
    if OWN_OUTPUT.match(head):
        return False
    return head.startswith((b"\x1f\x8b", b"SQLite", b"[")) or bool(INPUT.search(head))


@contextlib.contextmanager
def despite_loss_of(stream: IO[str], only: type[OSError] = OSError) -> Iterator[None]:
    """For printing that matters less than the exit code. The stream's reader may have gone, or its disk be full."""
    try:
        yield
        stream.flush()
    except only as error:
        # Python flushes the stream again as it exits, and a failure then would make the exit code 120.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            say(f"stepwatch: cannot print the result: {error.strerror}.")


def write_text(path: Path, content: str) -> None:
    try:
        path.write_text(
            content, encoding="utf-8", errors="replace", newline=""
        )  # a diff has the source's own line ends
    except OSError as error:
        if not _is_stdout(path):
            raise InputError(f"cannot write {path}: {error.strerror}.") from None
        say(f"stepwatch: cannot write {path}: {error.strerror}.")


def _is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        return False


def write_json(path: Path | None, data: dict[str, Any]) -> None:
    if path:
        write_text(path, json.dumps(data, indent=1, allow_nan=False) + "\n")


def write(report: Report, arguments: argparse.Namespace) -> None:
    write_json(arguments.json, report.to_dict())
    if arguments.html:
        from stepwatch._render import page

        write_text(arguments.html, page.render(report))
