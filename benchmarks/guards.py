"""What each of tune's guards adds to reading small files, as a ratio to a plain run.

    python benchmarks/guards.py

A script reads 5,000 files of 20 kB once each, as a data set's first epoch does, and times that itself. Each round runs
it plainly and under each guard, in turn. The figure is the median over the rounds of the ratio within a round.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from stepwatch._experiments.tune import trial
from stepwatch._experiments.tune.guards import choice
from stepwatch._launch import command

FILES = 5000
ROUNDS = 9
SCRIPT = f"""
import time
began = time.perf_counter()
sum(map(lambda name: len(open(name, "rb").read()), map("data/{{}}".format, range({FILES}))))
print(time.perf_counter() - began)
"""


def guarded_s(guard: choice.Guard) -> float:
    trial.measure(guard, {}, 60, None)
    return float(guard.scratch.output.read_text())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as scratches:
        os.chdir(folder)
        Path("data").mkdir()
        for number in range(FILES):
            Path("data", str(number)).write_bytes(bytes(20_000))
        Path("read.py").write_text(SCRIPT)
        job = command.parse(["read.py"])
        guards = [*choice.from_the_system(job, scratches), choice.last_resort(job, scratches)]
        plain, ratios = [], {guard.name: [] for guard in guards}
        for _ in range(ROUNDS):
            plain.append(float(subprocess.check_output([sys.executable, "read.py"])))
            for guard in guards:
                ratios[guard.name].append(guarded_s(guard) / plain[-1])
    print(f"plain: {statistics.median(plain) / FILES * 1e6:.0f} µs a file")
    for name, values in ratios.items():
        print(f"{name}: {statistics.median(values):.1f} times")


if __name__ == "__main__":
    main()
