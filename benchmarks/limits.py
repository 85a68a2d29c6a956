"""Start-up, memory, file size, time to report, and lost steps, each beside the same job with no tool.

    python benchmarks/limits.py [--steps 1000000]

A million slow steps would take hours, so a second run of the quick loop is marked as if its steps were slow. On a GPU,
each of those marks also has an event.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STEPWATCH = [sys.executable, "-m", "stepwatch"]
LOOP = """\
import os, sys, time, torch
class Quick(torch.optim.Optimizer):
    def step(self): pass
def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
optimizer, steps, memory = Quick([torch.ones(1, requires_grad=True)], {}), int(sys.argv[1]), []
if "slow" in sys.argv:
    sys.modules["stepwatch._record.brief"].QUICK_NS = 0
if torch.cuda.is_available():
    torch.ones(1, device="cuda")
began = time.perf_counter()
for step in range(steps):
    optimizer.step()
    if step in (steps // 10, steps - 1):
        memory.append(megabytes())
print([(time.perf_counter() - began) / steps, *memory])
"""
# Each waits for a second, as a real job would.
SHORT = {
    "without torch": "import time\nfor _ in range(50):\n    time.sleep(0.02)\n",
    "with torch": """\
import time, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(50):
    time.sleep(0.02)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
""",
}


def timed(words, folder):
    began = time.perf_counter()
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
    return time.perf_counter() - began, done.stdout


def start_up(folder):
    """Side by side, since torch's import varies by more than the cost being measured."""
    commands = [[*STEPWATCH, "run", "short.py"], [sys.executable, "short.py"]]
    for name, source in SHORT.items():
        Path(folder, "short.py").write_text(source)
        with ThreadPoolExecutor(2) as pool:
            pairs = [list(pool.map(lambda words: timed(words, folder)[0], commands)) for _ in range(9)]
        added = statistics.median(watched - plain for watched, plain in pairs)
        print(f"Added start-up and exit, with the report, {name}: {added:.2f} s")


def long_run(folder, steps):
    Path(folder, "loop.py").write_text(LOOP)
    plain = json.loads(timed([sys.executable, "loop.py", str(steps)], folder)[1])
    for pace in ("quick", "slow"):
        watched = json.loads(timed([*STEPWATCH, "run", "--out", pace, "loop.py", str(steps), pace], folder)[1])
        report_s = timed([*STEPWATCH, "report", "--json", "report.json", pace], folder)[0]
        size = sum(file.stat().st_size for file in Path(folder, pace).iterdir())
        lost = steps - json.loads(Path(folder, "report.json").read_text())["steps"]
        print(f"{steps:,} steps of {plain[0] * 1e6:.0f} µs, marked as {pace} ones: {lost} lost")
        print(f"  {size / 1e6:.1f} MB, reported in {report_s:.1f} s")
        early, late = watched[1] - plain[1], watched[2] - plain[2]
        print(f"  Added memory: {early:.1f} MB after a tenth of the steps, {late:.1f} MB at the end")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        start_up(folder)
        long_run(folder, steps)


if __name__ == "__main__":
    main()
