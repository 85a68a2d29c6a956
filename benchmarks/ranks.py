"""Time and peak memory to report on many generated ranks, one of them slow, beside merely decoding their files.

python benchmarks/ranks.py [--ranks 256] [--steps 10000]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from traces import measured

from stepwatch._read.recording import read_recording

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from made_up import Machine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()
    machines = {slow: Machine(device=True, rank=(0, arguments.ranks)) for slow in (False, True)}
    for slow, machine in machines.items():
        for step in range(arguments.steps):
            machine.step(fetch=21 if slow else 1, backward=4 if slow else 24, traced=step % 200 < 10)
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(arguments.ranks):
            machine = machines[rank == arguments.ranks // 3]
            machine.notes[0]["launch"]["RANK"] = rank
            machine.save(Path(folder, f"main-{rank}.stepwatch"), ended=False)
        began = time.perf_counter()
        for path in Path(folder).iterdir():
            read_recording(path)
        decoding_s = time.perf_counter() - began
        seconds, peak = measured(
            [sys.executable, "-m", "stepwatch", "report", "--json", f"{folder}/report.json", folder]
        )
        print(json.loads(Path(folder, "report.json").read_text())["findings"][0]["title"])
    print(f"{seconds:.1f} s ({seconds / decoding_s:.1f} times the decoding alone), {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
