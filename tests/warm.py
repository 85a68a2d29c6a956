"""Runs scripts in forks of a process that has imported torch, which would otherwise take most of their time.

Tests of launching, and of what a recorded job can see, start a new Python.
"""

import functools
import json
import subprocess
import sys

from stepwatch._launch import command

# Given with -c, so that it does not count as the user's code.
SERVER = """
import gc, importlib.machinery, json, os, sys, types
import torch, torch._dynamo
from stepwatch._record import boot
for request in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    folder, environment = json.loads(request)
    os.chdir(folder)
    os.environ.update(environment)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = os.path.abspath("train.py")
    script.__loader__ = importlib.machinery.SourceFileLoader("__main__", script.__file__)
    code = script.__loader__.get_code("__main__")
    boot.start_from_environment()
    exec(code, vars(script))
    break
"""


@functools.cache
def server(prefix, environment):
    words = [*prefix, sys.executable, "-c", SERVER]
    return subprocess.Popen(words, env=dict(environment), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run(folder, prefix, environment, out=None):
    """Runs train.py. With `out`, records it as `stepwatch run --out` would."""
    process = server(tuple(prefix), tuple(item for item in environment.items() if item[0] != "PYTEST_CURRENT_TEST"))
    own = command.parse([str(folder / "train.py")]).environment(out) if out else {}
    own = {name: value for name, value in own.items() if name.startswith("STEPWATCH_")}
    print(json.dumps([str(folder), own]), file=process.stdin, flush=True)
    code = int(process.stdout.readline())
    return subprocess.CompletedProcess([], code, *((folder / name).read_text() for name in ("stdout", "stderr")))
