"""How often `stepwatch.bench` is right about two 1 ms functions, beside torch.utils.benchmark.

    python benchmarks/bench_accuracy.py [--tries 40]

torch.utils.benchmark gives no verdict, so its winner is the function whose median is more than 2% lower.
"""

import argparse
import subprocess
import sys
import time

import torch
from torch.utils.benchmark import Timer

import stepwatch

torch.set_num_threads(1)
x = torch.randn(112, 112)
LOAD = (
    "import random, "
    "time\nwhile True:\n    sum(range(random.randrange(3_000_000)))\n    time.sleep(random.random() / 50)"
)


def work(products):
    def function():
        for _ in range(products):
            x @ x

    return function


def by_torch(candidates):
    a, b = (Timer("f()", globals={"f": f}).blocked_autorange().median for f in candidates.values())
    return "a" if a < b / 1.02 else "b" if b < a / 1.02 else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=40)
    tries = parser.parse_args().tries
    print(f"The function takes {stepwatch.bench(work(20)).median_s * 1e3:.2f} ms.")
    for title, products, loaders in (("identical", 20, 0), ("identical, machine loaded", 20, 2), ("5% apart", 21, 0)):
        others = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in range(loaders)]
        ours, theirs, times = [], [], []
        try:
            for _ in range(tries):
                candidates = {"a": work(20), "b": work(products)}
                began = time.perf_counter()
                ours.append(stepwatch.bench(candidates).fastest)
                times.append(time.perf_counter() - began)
                theirs.append(by_torch(candidates))
        finally:
            for other in others:
                other.kill()
        wanted = None if products == 20 else "a"
        print(
            f"{title:26} right: stepwatch {ours.count(wanted)}/{tries} (at most {max(times):.2f} s), "
            f"torch {theirs.count(wanted)}/{tries}"
        )


if __name__ == "__main__":
    main()
