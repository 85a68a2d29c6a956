"""A program gives the same output, exit code and weights, bit for bit, with and without stepwatch."""

import re
import sys

import pytest
from harness import PRELUDE, PYTHONS

TRAINING = """
import copy, hashlib, io, os, pickle, random, signal, sys
random.seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.drop, self.b = nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1)
    def forward(self, x):
        return self.b(self.drop(self.a(x).relu()))
model = Net()
optimizer = torch.optim.Adam(model.parameters())
data = TensorDataset(torch.randn(256, 8))
def train(call=model, epochs=3, **options):
    for _ in range(epochs):
        for (x,) in DataLoader(data, batch_size=8, shuffle=True, **options):
            optimizer.zero_grad()
            call(x).square().mean().backward()
            optimizer.step()
def show():
    weights = str([p.tolist() for p in model.parameters()])
    print(hashlib.sha256(weights.encode()).hexdigest(), random.random(), torch.rand(1).item(), flush=True)
"""
WORKERS = "if __name__ == '__main__':\n    train(epochs=1, num_workers=1, multiprocessing_context='{}')\n    show()"
PROGRAMS = {
    "plain": "train(epochs=40); show()",
    "compiled": """
from torch._dynamo.utils import counters
def whole_step(x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
train(epochs=1)
step = torch.compile(whole_step, backend="aot_eager")
for _ in range(12):
    for (x,) in DataLoader(data, batch_size=8):
        step(x)
train(torch.compile(model, backend="eager", fullgraph=True))
print(dict(counters["stats"]), [reason for reason in counters["graph_break"] if "stepwatch" in reason]); show()
""",
    "scripted": "train(torch.jit.script(model)); train(torch.jit.trace(model.eval(), torch.ones(8, 8))); show()",
    "exported": "train(); print(torch.export.export(model, (torch.ones(2, 8),)).graph, torch.fx.symbolic_trace(model).code); show()",
    "checkpointed": """
from torch.utils.checkpoint import checkpoint
for reentrant in (True, False):
    train(lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))
show()
""",
    "scaled": """
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
for (x,) in DataLoader(data, batch_size=2):
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean() * 1000).backward()
    scaler.step(optimizer)
    scaler.update()
print(scaler.get_scale()); show()
""",
    "functional": """
for _ in range(20):
    grads = torch.func.vmap(torch.func.grad(lambda x: model.a(x).sum()))(torch.ones(3, 8))
train(); print(grads.sum().item()); show()
""",
    "threads": "import threading\nfor _ in range(3):\n    t = threading.Thread(target=train); t.start(); t.join()\nprint(threading.active_count()); show()",
    "asyncio": "import asyncio\nasync def job():\n    for _ in range(3):\n        train(epochs=1); await asyncio.sleep(0.05)\nasyncio.run(job()); show()",
    **{method: WORKERS.format(method) for method in ("fork", "spawn", "forkserver")},
    "pickled": "train(); print(len(pickle.dumps(model)), len(pickle.dumps(optimizer))); model = copy.deepcopy(pickle.loads(pickle.dumps(model))); show()",
    "os._exit": "train(); show(); os._exit(7)",
    "os.fork": "train()\nif not os.fork():\n    random.seed(1); train(); show(); sys.exit(0)\nos.wait(); show()",
    "chdir": "os.makedirs('away', exist_ok=True); os.chdir('away'); train(); print(os.listdir()); show()",
    "signals": """
print([signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGALRM, signal.SIGPROF)])
def stop(number, frame): raise TimeoutError
signal.signal(signal.SIGALRM, stop); signal.setitimer(signal.ITIMER_REAL, 0.5)
try:
    while True: sum(range(100))
except TimeoutError:
    train(); show()
""",
    "a handler that is an object": """
class Stop:
    def __call__(self, number, frame): raise TimeoutError
signal.signal(signal.SIGALRM, Stop())
def count():
    for number in range(10**9):
        last = number
for attempt in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001); count()
    except TimeoutError:
        pass
train(); show()
""",
    "signal during a collection": """
import gc
def stop(number, frame): raise TimeoutError
signal.signal(signal.SIGALRM, stop)
for attempt in range(5):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        for _ in range(10): gc.collect()
    except TimeoutError:
        print("stopped", attempt)
train(); show()
""",
    "shared variables": """
import threading
sys.setswitchinterval(1e-5)
def count():
    total = 0
    def add():
        nonlocal total
        for _ in range(300_000): total += 1
    thread = threading.Thread(target=add); thread.start()
    while thread.is_alive(): seen = total
    return total
print(count()); train(); show()
""",
    "warnings": """
import logging
logging.basicConfig(format="%(filename)s %(funcName)s %(message)s")
class Endless(torch.utils.data.IterableDataset):
    def __len__(self): return 1
    def __iter__(self):
        logging.warning("asked", stacklevel=3)
        return iter(range(3))
loader = DataLoader(Endless()); len(loader)
for batch in loader: pass
torch.optim.SGD([model.a.weight] * 2, lr=1)
train(); show()
""",
    "failed exec": "try: os.execvp('no-such-program', ['x'])\nexcept OSError as error: print(error)\ntrain(); show()",
    "own profiler": "with torch.profiler.profile() as p:\n    train(epochs=1)\nprint(sorted((e.key, e.count) for e in p.key_averages())); show()",
    "own tracer": "events = []\nsys.settrace(lambda f, e, a: events.append(e) if f.f_code.co_name == 'forward' else None)\ntrain(epochs=20); sys.settrace(None); print(len(events)); show()",
    "lifetimes": """
import weakref
def job():
    for _ in range(200):
        big = torch.ones(8)
        alive = weakref.ref(big)
        model(big).sum().backward()
        optimizer.step()
        del big
        time.sleep(0.002)
        assert alive() is None
def configure(rate=1):
    settings = locals()
    later = train()
    print(sorted(settings) if sys.version_info >= (3, 11) else "tracing on 3.10 refreshes this dict")
job(); configure(); show()
""",
    "closed shared memory": """
import numpy
from multiprocessing.shared_memory import SharedMemory
shared = SharedMemory(create=True, size=1 << 22)
array = numpy.ndarray(1 << 20, "float32", buffer=shared.buf)
tensor = torch.from_numpy(array)
shared.close(); shared.unlink(); train(); show()
""",
    "swapped parameters": "train(); torch.__future__.set_swap_module_params_on_conversion(True); model.double().float(); show()",
    "dispatch mode": """
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    train(epochs=1)
print(counter.get_total_flops()); show()
""",
}
UNSTEADY = re.compile(r"\d+:\d+:\d+\S* [\d:]+|0x\w+")  # times, process ids and addresses in the logs of torch
CORE = ["plain", "compiled", "fork", "lifetimes", "shared variables"]
MATRIX = [(name, python) for python in PYTHONS for name in (PROGRAMS if python == sys.executable else CORE)]


def compare(space, python, name="train.py", device="cpu"):
    plain = space.run_plainly(python, name, device)
    watched = space.stepwatch("run", "--json", "report.json", python, name, device=device)
    assert plain.stdout and "Traceback" not in plain.stderr, plain.stderr
    assert (watched.stdout, watched.returncode) == (plain.stdout, plain.returncode), watched.stderr
    said = re.sub("stepwatch: a debugger.*\n", "", watched.stderr)
    assert "stepwatch: " not in said and space.read()["steps"] > 0
    assert UNSTEADY.sub("", said).startswith(UNSTEADY.sub("", plain.stderr)), said


@pytest.mark.parametrize("name, python", MATRIX, ids=[f"{name}-{python.split('/')[-3]}" for name, python in MATRIX])
def test_program(space, name, python):
    space.write(TRAINING + PROGRAMS[name])
    compare(space, python)


def test_odd_path_and_encoding(space):
    (space.folder / "d é[r]").mkdir()
    source = "# coding: latin-1\r\n" + PRELUDE + TRAINING + "train()  # déjà\r\nshow()"
    (space.folder / "d é[r]" / "t;'$x.py").write_bytes(source.encode("latin-1"))
    compare(space, sys.executable, "d é[r]/t;'$x.py")


def test_cuda_graphs_and_a_scaler(space):
    source = """
        model, x = nn.Linear(8, 1).cuda(), torch.ones(8, 8, device="cuda")
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        graphed = torch.cuda.make_graphed_callables(model, (x,))
        for _ in range(30):
            scaler.scale(graphed(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        print(model.weight.tolist(), torch.cuda.max_memory_allocated(), torch.cuda.get_rng_state().tolist())
    """
    space.write(source)
    compare(space, sys.executable, device="gpu")
