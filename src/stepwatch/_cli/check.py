from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from stepwatch._cli import outputs
from stepwatch._errors import InputError
from stepwatch._launch.crashes import cause_in
from stepwatch._words import duration

SCRIPT = Path(__file__).resolve().parent.parent / "_demo" / "known_kernels.py"
TOLERANCE = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Run it on a GPU that nothing else is using. Exits with 1 if a check fails."


def main(arguments: argparse.Namespace) -> int:
    if find_spec("torch") is None:
        raise InputError("the check needs PyTorch. Install it with: pip install torch")
    with outputs.despite_loss_of(sys.stdout):
        print("Timing kernels of known length.")
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, shutil.copy(SCRIPT, folder)], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"the check needs a working CUDA or ROCm GPU: {cause_in(done.stderr) or 'it crashed'}")
        results = _checks(Path(folder))
    failed = sum(not passed for passed, _ in results)
    with outputs.despite_loss_of(sys.stdout):
        for passed, text in results:
            print(f"{'pass' if passed else 'FAIL'}  {text}")
        print(f"FAIL: {failed} of {len(results)} checks." if failed else f"PASS: all {len(results)} checks.")
    return int(failed > 0)


def _checks(folder: Path) -> list[tuple[bool, str]]:
    from stepwatch._report.load import load

    found, report = json.loads((folder / "found.json").read_text()), load([folder / "run"])
    each = {line.code: (line.true_s or 0) / found["rounds"] for line in report.lines}
    long_line, wait_s = "torch.cuda._sleep(long)", each.get("value.item()", float("inf"))
    traced_s = load([folder / "trace.json"]).device.busy_s if found["profiler_s"] else None
    blamed = [f.cause.code for f in report.findings if f.kind == "misplaced-wait" and f.cause]

    def near(what: str, measured: float | None, reference: float | None) -> tuple[bool, str]:
        passed = bool(measured and reference and abs(measured / reference - 1) <= TOLERANCE)
        return passed, f"{what}: {duration(measured)} against {duration(reference)}"

    with outputs.despite_loss_of(sys.stdout):
        print(f"On {found['gpu']}, with torch {report.settings.get('torch')}:")
    return [
        near("a long kernel's line, against a synchronised timer", each.get(long_line), found["long_s"]),
        near("a short kernel's line, likewise", each.get("torch.cuda._sleep(short)"), found["short_s"]),
        near("the long kernel's line, against torch.profiler", each.get(long_line), found["profiler_s"]),
        (wait_s < TOLERANCE * found["long_s"], f"the line that waits is charged little: {duration(min(wait_s, 1e6))}"),
        (blamed == [long_line], "the wait is traced to the long kernel"),
        near("stepwatch.timer", found["timer_s"], found["long_s"]),
        (found["queued"], "stepwatch.timer does not synchronise"),
        near("stepwatch.bench", found["bench_s"], found["short_s"]),
        near("a trace's busy time", traced_s and traced_s / 10, found["long_s"]),
    ]
