"""What each tool adds to a 1 ms training step, beside a second run with no tool that shows the noise.

    python benchmarks/overhead.py [--device cuda] [--tools stepwatch,py-spy] [--rounds 60] [--copies 3]

All processes are started first and then take turns in random order, so that the machine's changes of speed fall on
all alike. One that is waiting is frozen, with its helpers. The figure is a ratio of means, so rare costs count.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from stepwatch._analyse.run import Run
from stepwatch._read.recording import read_recording

BLOCK = 150
LAUNCHERS = {
    "none": [sys.executable],
    "control": [sys.executable],
    "stepwatch": [sys.executable, "-m", "stepwatch", "run", "--out", "run"],
    "TraceML": ["traceml", "run", "--mode=summary", "{script}", "--args"],
    "line_profiler": [sys.executable],
    "py-spy": ["py-spy", "record", "-o", "profile.svg", "--", sys.executable],
    "torch.profiler": [sys.executable],
}


class Job:
    def __init__(self, tool, device, folder):
        self.tool, self.folder, self.times = tool, Path(tempfile.mkdtemp(dir=folder)), []
        script = shutil.copy(Path(__file__).with_name("workload.py"), self.folder)
        words = [word.format(script=script) for word in LAUNCHERS[tool]]
        with socket.create_server(("127.0.0.1", 0)) as server:
            words += [script] * (script not in words) + [device, str(server.getsockname()[1]), tool]
            quiet = subprocess.DEVNULL
            self.process = subprocess.Popen(words, cwd=self.folder, stdout=quiet, stderr=quiet)
            server.settimeout(120)
            self.link = server.accept()[0]
        self.link.settimeout(120)
        self.replies = self.link.makefile()
        self.pid = int(self.replies.readline())
        self.family = [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]
        self.turn(300)

    def signal(self, number):
        for member in self.family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(member.pid, number)

    def turn(self, steps):
        self.signal(signal.SIGCONT)
        self.link.sendall(b"%d\n" % steps)
        seconds = int(self.replies.readline()) * 1e-9 / steps
        self.signal(signal.SIGSTOP)
        return seconds

    def end(self):
        self.signal(signal.SIGCONT)
        self.link.shutdown(socket.SHUT_RDWR)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.signal(signal.SIGKILL)


def stated_share(job, seconds):
    """The overhead that stepwatch itself states for the measured steps."""
    run = Run(read_recording(next((job.folder / "run").glob("main-*"))))
    begin = run.steps.ends[299]
    since = run.timeline.at[begin]
    return run.overhead_between(since, run.wall_s) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tools", default=",".join(list(LAUNCHERS)[2:]))
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--copies", type=int, default=3, help="processes for each tool: each has its own speed")
    arguments = parser.parse_args()
    tools = ["none", "control", *arguments.tools.split(",")]
    jobs = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for tool in tools:
                for _ in range(arguments.copies if tool in ("none", "control", "stepwatch") else 1):
                    jobs.append(Job(tool, arguments.device, folder))
            for _ in range(arguments.rounds):
                for job in random.sample(jobs, len(jobs)):
                    job.times.append(job.turn(BLOCK))
        finally:
            for job in jobs:
                job.end()
        rounds = {tool: np.mean([job.times for job in jobs if job.tool == tool], axis=0) for tool in tools}
        print(f"A step takes {rounds['none'].mean() * 1e3:.2f} ms on {arguments.device} with no tool.")
        for tool in tools[1:]:
            added = (rounds[tool] - rounds["none"]) / rounds["none"].mean()
            print(f"{tool:15} {added.mean():+7.1%} ± {2 * added.std() / len(added) ** 0.5:.1%}")
        stated = [stated_share(job, sum(job.times) * BLOCK) for job in jobs if job.tool == "stepwatch"]
        if stated:
            print(f"stepwatch states {np.mean(stated):.1%}")


if __name__ == "__main__":
    main()
