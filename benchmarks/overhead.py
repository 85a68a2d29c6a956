"""What each tool adds to a 1 ms training step, beside a second run with no tool that shows the noise.

    python benchmarks/overhead.py [--device cuda] [--loop epochs] [--tools stepwatch,py-spy] [--pairs 6] [--seconds 15]

A job with the tool and a job without run side by side on two cores, which they swap 20 times a second, so that the
machine's changes of speed fall on both alike. The figure is the ratio of their mean CPU time for a step, with all of
the tool's threads and processes, so rare costs count.

The model is sized for this machine. With `--loop epochs`, an evaluation follows every 50 steps. `by-hand` calls
`stepwatch.step()`, `inference` trains nothing, and `no-hooks` has no DataLoader either.
"""

import argparse
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from stepwatch._report.load import main_run

CORES = sorted(os.sched_getaffinity(0))[:2]
WORKLOAD = Path(__file__).with_name("workload.py")
LAUNCHERS = {
    "none": [sys.executable],
    "control": [sys.executable],
    "stepwatch": [sys.executable, "-m", "stepwatch", "run", "--out", "run"],
    "TraceML": ["traceml", "run", "--mode=summary", "--aggregator-bind-host=127.0.0.1", "workload.py", "--args"],
    "line_profiler": [sys.executable],
    "py-spy": ["py-spy", "record", "-o", "profile.svg", "--", sys.executable],
    "torch.profiler": [sys.executable],
}


class Job:
    def __init__(self, tool, arguments, core, folder):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        shutil.copy(WORKLOAD, self.folder)
        self.server = socket.create_server(("127.0.0.1", 0))
        words = LAUNCHERS[tool] + ["workload.py"] * ("workload.py" not in LAUNCHERS[tool])
        port = self.server.getsockname()[1]
        words = ["taskset", "-c", str(core), *words, arguments.device, arguments.loop, arguments.size, str(port), tool]
        self.process = psutil.Popen(words, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_until_ready(self):
        self.server.settimeout(180)
        with self.server:
            self.link = self.server.accept()[0]
        self.replies = self.link.makefile()
        self.replies.readline()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def threads(self):
        return [thread for member in self.family() for thread in Path(f"/proc/{member.pid}/task").iterdir()]

    def cpu_s(self):
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in self.threads()) * 1e-9

    def end(self):
        for member in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()


def swap_cores(jobs, until):
    threads, cores = [job.threads() for job in jobs], CORES[:]
    while time.monotonic() < until:
        time.sleep(0.05)
        cores.reverse()
        for own, core in zip(threads, cores, strict=True):
            for thread in own:
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), [core])


def pair(tool, arguments, folder):
    """The step time without the tool, the share that it adds, and the share that stepwatch says it added."""
    jobs = [Job(name, arguments, core, folder) for name, core in zip(("none", tool), CORES, strict=True)]
    try:
        for job in jobs:
            job.wait_until_ready()
        before, until = [job.cpu_s() for job in jobs], time.monotonic() + arguments.seconds
        for job in jobs:
            job.link.sendall(b"%f\n" % until)
        swap_cores(jobs, until)
        steps = [int(job.replies.readline()) for job in jobs]
        plain, watched = ((job.cpu_s() - began) / count for job, began, count in zip(jobs, before, steps, strict=True))
        time.sleep(1)  # for the last of the recording to be written
    finally:
        for job in jobs:
            job.end()
    stated = np.nan
    if tool == "stepwatch" and arguments.loop != "no-hooks":
        run = main_run(jobs[1].folder / "run")
        stated = run.overhead_between(*run.timeline.at[run.steps.ends[[300, -1]]]) / (plain * steps[1])
    return plain, watched / plain - 1, stated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--loop", default="plain", choices=["plain", "epochs", "by-hand", "inference", "no-hooks"])
    parser.add_argument("--tools", default=",".join(list(LAUNCHERS)[1:]))
    parser.add_argument("--pairs", type=int, default=6, help="for stepwatch and the control; the others get one")
    parser.add_argument("--seconds", type=float, default=15)
    arguments = parser.parse_args()
    find = [sys.executable, WORKLOAD, arguments.device, arguments.loop, "find", "0", "none"]
    arguments.size = subprocess.check_output(find, text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        for tool in arguments.tools.split(","):
            pairs = arguments.pairs if tool in ("control", "stepwatch") else 1
            step_s, added, stated = np.array([pair(tool, arguments, folder) for _ in range(pairs)]).T
            spread = f" ± {2 * added.std(ddof=1) / pairs**0.5:.1%}" if pairs > 1 else ""
            states = "" if np.isnan(stated).any() else f"; it states {stated.mean():.1%}"
            step = f"on a step of {step_s.mean() * 1e3:.2f} ms"
            print(f"{tool:15} {added.mean():+7.1%}{spread} {step}{states}", flush=True)


if __name__ == "__main__":
    main()
