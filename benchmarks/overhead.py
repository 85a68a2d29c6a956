"""What each tool adds to a 1 ms training step, beside a second run with no tool that shows the noise.

    python benchmarks/overhead.py [--device cuda] [--tools stepwatch,py-spy] [--pairs 6] [--seconds 10]

A job with the tool and a job without share one core, so that the machine's changes of speed fall on both alike. The
figure is the ratio of their mean CPU time for a step, with all of the tool's threads and processes, so rare costs
count. Work that a tool does by the clock counts double, since each job makes half as many steps as it would alone.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue

import numpy as np
import psutil

from stepwatch._report.load import main_run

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
        shutil.copy(Path(__file__).with_name("workload.py"), self.folder)
        self.server = socket.create_server(("127.0.0.1", 0))
        words = LAUNCHERS[tool] + ["workload.py"] * ("workload.py" not in LAUNCHERS[tool])
        words = [
            "taskset",
            "-c",
            str(core),
            *words,
            arguments.device,
            arguments.loop,
            str(self.server.getsockname()[1]),
            tool,
        ]
        self.process = psutil.Popen(words, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_until_ready(self):
        self.server.settimeout(180)
        with self.server:
            self.link = self.server.accept()[0]
        self.replies = self.link.makefile()
        self.replies.readline()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_s(self):
        threads = (thread for member in self.family() for thread in Path(f"/proc/{member.pid}/task").iterdir())
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) * 1e-9

    def end(self):
        for member in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()


def pair(tool, arguments, cores, folder):
    """The step time without the tool, the share that it adds, and the share that stepwatch says it added."""
    core = cores.get()
    jobs = [Job(name, arguments, core, folder) for name in ("none", tool)]
    try:
        for job in jobs:
            job.wait_until_ready()
        before = [job.cpu_s() for job in jobs]
        for job in jobs:
            job.link.sendall(b"%f\n" % (time.monotonic() + arguments.seconds))
        steps = [int(job.replies.readline()) for job in jobs]
        plain, watched = ((job.cpu_s() - began) / count for job, began, count in zip(jobs, before, steps, strict=True))
        time.sleep(1)  # for the last of the recording to be written
    finally:
        for job in jobs:
            job.end()
        cores.put(core)
    stated = np.nan
    if tool == "stepwatch" and arguments.loop != "no-hooks":
        run = main_run(jobs[1].folder / "run")
        stated = run.overhead_between(*run.timeline.at[run.steps.ends[[300, -1]]]) / (plain * steps[1])
    return plain, watched / plain - 1, stated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--loop", default="plain")
    parser.add_argument("--tools", default=",".join(list(LAUNCHERS)[1:]))
    parser.add_argument("--pairs", type=int, default=6, help="for stepwatch and the control; the others get one")
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    cores = Queue()
    for core in sorted(os.sched_getaffinity(0))[:4]:
        cores.put(core)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores.qsize()) as pool:
        counts = {
            tool: arguments.pairs if tool in ("control", "stepwatch") else 1 for tool in arguments.tools.split(",")
        }
        started = {
            tool: [pool.submit(pair, tool, arguments, cores, folder) for _ in range(n)] for tool, n in counts.items()
        }
        for tool, futures in started.items():
            step_s, added, stated = np.array([future.result() for future in futures]).T
            spread = f" ± {2 * added.std(ddof=1) / len(added) ** 0.5:.1%}" if len(added) > 1 else ""
            states = f"; it states {stated.mean():.1%}" if tool == "stepwatch" else ""
            print(
                f"{tool:15} {added.mean():+7.1%}{spread} on a step of {step_s.mean() * 1e3:.2f} ms{states}", flush=True
            )


if __name__ == "__main__":
    main()
