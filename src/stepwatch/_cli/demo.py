from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from stepwatch._cli import outputs
from stepwatch._errors import InputError
from stepwatch._launch import command, process

SCRIPT = Path(__file__).resolve().parent.parent / "_demo" / "train.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    outputs.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from stepwatch._render import terminal
    from stepwatch._report.load import load

    if find_spec("torch") is None:
        raise InputError("the demo needs PyTorch. Install it with: pip install torch")
    outputs.check(arguments.json, arguments.html)
    print("Training a small model, with two planted faults. This takes about ten seconds.", flush=True)
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SCRIPT, folder)  # outside the package, so that it counts as the user's code
        os.chdir(folder)
        try:
            job = command.parse([SCRIPT.name])
            code = process.run(job.argv, job.environment(Path(folder)))
        finally:
            os.chdir(home)
        if code:
            return process.exit_like(code)
        report = load([Path(folder)])
    print()
    terminal.show(report, sys.stdout)
    outputs.write(report, arguments)
    return 0
