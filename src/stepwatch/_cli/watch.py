from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import time
from typing import TYPE_CHECKING

from stepwatch._cli import outputs

if TYPE_CHECKING:
    from rich.console import Group

    from stepwatch._experiments.watch import Moment

PERIOD_S = 0.5
PLAIN_PERIOD_S = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid", nargs="?", type=outputs.positive, metavar="PID", help="also watch this process, until it ends"
    )
    parser.add_argument(
        "--seconds", type=outputs.positive, metavar="N", help="stop after N seconds (default: at Ctrl-C)"
    )
    outputs.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from rich.live import Live

    from stepwatch._experiments.watch import Watcher
    from stepwatch._render import terminal

    outputs.check(arguments.json, arguments.html)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    watcher, out = Watcher(arguments.pid), terminal.console(sys.stdout)
    deadline, print_at = time.monotonic() + (arguments.seconds or float("inf")), time.monotonic() + PERIOD_S / 2
    with contextlib.suppress(KeyboardInterrupt), Live(console=out, auto_refresh=False, transient=True) as live:
        while not watcher.ended and time.monotonic() < deadline:
            view = _view(watcher.look())
            if out.is_terminal:
                live.update(view, refresh=True)
            elif time.monotonic() >= print_at:
                out.print(view)
                print_at = time.monotonic() + PLAIN_PERIOD_S
            time.sleep(PERIOD_S)
    report = watcher.report()
    outputs.write(report, arguments)
    terminal.show(report, sys.stdout)
    return 0


def _view(moment: Moment) -> Group:
    from rich.console import Group

    from stepwatch._render import terminal

    header = ["GPU", "utilisation", "memory", "clock", "throttling"]
    tables = [terminal.table(moment.gpus, header, (0, 4)).renderable] if moment.gpus else []
    return Group(*tables, *map(terminal.text, moment.lines))
