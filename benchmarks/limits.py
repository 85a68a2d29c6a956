"""Start-up, memory, file size, time to report, and lost steps, each beside the same job with no tool.

python benchmarks/limits.py [--steps 1000000]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPWATCH = [sys.executable, "-m", "stepwatch"]
LOOP = """\
import os, sys, time, torch
class Quick(torch.optim.Optimizer):
    def step(self): pass
def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
optimizer, x, steps, memory = Quick([torch.ones(1, requires_grad=True)], {}), torch.ones(8), int(sys.argv[1]), []
began = time.perf_counter()
for step in range(steps):
    for _ in range(6):
        x.mul(2)
    optimizer.step()
    if step in (steps // 10, steps - 1):
        memory.append(megabytes())
print([(time.perf_counter() - began) / steps, *memory])
"""
# Without torch, whose import varies by more than the whole cost being measured. It waits, as a real job would.
SHORT = "import time\nfor _ in range(50):\n    time.sleep(0.02)\n"


def timed(words, folder):
    began = time.perf_counter()
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
    return time.perf_counter() - began, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.py").write_text(LOOP)
        Path(folder, "short.py").write_text(SHORT)
        added = [
            timed([*STEPWATCH, "run", "short.py"], folder)[0] - timed([sys.executable, "short.py"], folder)[0]
            for _ in range(9)
        ]
        print(f"Added start-up and exit, with the report: {statistics.median(added):.2f} s")
        plain = json.loads(timed([sys.executable, "loop.py", str(steps)], folder)[1])
        watched = json.loads(timed([*STEPWATCH, "run", "--out", "run", "loop.py", str(steps)], folder)[1])
        print(
            f"Added memory: {watched[1] - plain[1]:.1f} MB after a tenth of the steps, "
            f"{watched[2] - plain[2]:.1f} MB at the end"
        )
        report_s = timed([*STEPWATCH, "report", "--json", "report.json", "run"], folder)[0]
        size = sum(file.stat().st_size for file in Path(folder, "run").iterdir())
        print(f"{steps:,} steps: {size / 1e6:.1f} MB, reported in {report_s:.1f} s")
        lost = steps - json.loads(Path(folder, "report.json").read_text())["steps"]
        print(f"Steps lost on a loop of {plain[0] * 1e6:.0f} µs ({watched[0] * 1e6:.0f} µs under stepwatch): {lost}")


if __name__ == "__main__":
    main()
