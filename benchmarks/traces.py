"""Time and peak memory to diagnose a large trace, beside json.load and HolisticTraceAnalysis.

python benchmarks/traces.py TRACE.json [--hta-python PYTHON] [--alone]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
"""


def measured(words):
    began = time.perf_counter()
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {words}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--hta-python", help="a Python that has HolisticTraceAnalysis")
    parser.add_argument("--alone", action="store_true", help="no peers, for a file that they cannot hold")
    arguments = parser.parse_args()
    trace, size = arguments.trace.resolve(), arguments.trace.stat().st_size
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trace.json").symlink_to(trace)
        tools = {"stepwatch": [sys.executable, "-m", "stepwatch", "report", trace]}
        if not arguments.alone:
            tools["json.load"] = [sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", trace]
        if arguments.hta_python:
            tools["HolisticTraceAnalysis"] = [arguments.hta_python, "-c", HTA, folder]
        results = {name: measured(words) for name, words in tools.items()}
    for name, (seconds, peak) in results.items():
        ratio = seconds / results["stepwatch"][0]
        print(
            f"{name:22} {seconds:6.1f} s ({ratio:4.1f} times stepwatch's)  {peak / 1e6:6.0f} MB "
            f"({peak / size:.1f} times the file)"
        )


if __name__ == "__main__":
    main()
