"""Runs scripts with and without stepwatch, in real subprocesses."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import warm

from stepwatch import load

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
SIMULATOR = ROOT / "tests" / "cudasim" / "cudasim"
STEPWATCH = [sys.executable, "-m", "stepwatch"]
# Interpreters with other versions of Python and torch, in which stepwatch is not installed.
PYTHONS = [sys.executable, *filter(None, os.environ.get("OTHER_PYTHONS", "").split(os.pathsep))]
every_python = pytest.mark.parametrize("python", PYTHONS, ids=lambda python: Path(python).parent.parent.name)

# Collections during torch's import and at exit would take a third of each short script's time.
PRELUDE = """\
import atexit, gc
gc.set_threshold(100_000)
atexit.register(gc.freeze)
import time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
"""


@functools.cache
def simulator_fault():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated GPU needs Linux and g++"
    done = subprocess.run([SIMULATOR, sys.executable, "-c", ""], capture_output=True, text=True)
    return done.stderr.strip() if done.returncode else None


def gpu_prefix(device):
    """ "gpu" is a real one where there is one. "simulator" is for tests that read the simulator's log."""
    if device == "cpu" or (device == "gpu" and shutil.which("nvidia-smi")):
        return []
    if simulator_fault():
        pytest.skip(simulator_fault())
    return [str(SIMULATOR)]


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.source = ""

    def write(self, source, name="train.py", prelude=PRELUDE):
        self.source = prelude + textwrap.dedent(source)
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(self.source)

    def environment(self, device="cpu", **more):
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **hidden, **more}

    def execute(self, words, device="cpu", env=None, **options):
        environment = self.environment(device, **(env or {}))
        words = [*gpu_prefix(device), *map(str, words)]
        options = {"timeout": 240, "stdin": None if "input" in options else subprocess.DEVNULL, **options}
        return subprocess.run(words, cwd=self.folder, env=environment, capture_output=True, text=True, **options)

    def run_plainly(self, python=sys.executable, name="train.py", device="cpu", env=None):
        if sys.platform != "linux" or python != sys.executable or name != "train.py" or env:
            return self.execute([python, name], device, env)
        return warm.run(self.folder, gpu_prefix(device), self.environment(device))

    def start(self, *words, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return subprocess.Popen([*STEPWATCH, *words], cwd=self.folder, env=self.environment(), **options)

    def stepwatch(self, *words, **options):
        return self.execute([*STEPWATCH, *words], **options)

    def read(self, name="report.json"):
        return json.loads((self.folder / name).read_text())

    def report(self, source=None, *flags, python=None, **options):
        if source is not None:
            self.write(source)
        done = self.stepwatch("run", "--json", "report.json", *flags, *filter(None, [python]), "train.py", **options)
        assert done.returncode == 0 and "stepwatch: " not in done.stderr, done.stderr
        self.output = done
        return self.read()

    def diagnose(self, source, device="cpu"):
        """Like `report`, without the wait for torch's import."""
        if sys.platform != "linux":
            return self.report(source, device=device)
        self.write(source)
        out = Path(tempfile.mkdtemp(dir=self.folder))
        self.output = done = warm.run(self.folder, gpu_prefix(device), self.environment(device), out)
        assert done.returncode == 0 and "stepwatch: " not in done.stderr, done.stderr
        return load(out).to_dict()

    def processes(self, word):
        """Those that run in this folder with this word in their command."""
        everything = psutil.process_iter(["cmdline", "cwd"])
        mine = [each for each in everything if (each.info["cwd"] or "").endswith(str(self.folder))]
        return [each for each in mine if any(part.endswith(word) for part in each.info["cmdline"] or [])]

    def line(self, text):
        return next(number for number, line in enumerate(self.source.splitlines(), 1) if text in line)

    def row(self, report, text):
        return next(row for row in report["lines"] if row["line"] == self.line(text))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def has_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tree(folder):
    """Every name below a folder, with its mode, its time and its bytes."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def problems(report):
    return [finding["kind"] for finding in report["findings"] if finding["severity"] == "problem"]


def finding(report, kind):
    found = [finding for finding in report["findings"] if finding["kind"] == kind]
    assert found, report["findings"]
    return found[0]
