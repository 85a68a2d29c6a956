"""A program gives the same output, exit code and weights, bit for bit, with and without stepwatch."""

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
CORE = ["plain", "compiled", "fork", "lifetimes"]
MATRIX = [(name, python) for python in PYTHONS for name in (PROGRAMS if python == sys.executable else CORE)]


def compare(space, python, name="train.py", flags=()):
    plain = space.execute([python, name])
    watched = space.stepwatch("run", "--json", "report.json", *flags, python, name)
    assert plain.stdout and "Traceback" not in plain.stderr, plain.stderr
    assert (watched.stdout, watched.returncode) == (plain.stdout, plain.returncode), watched.stderr
    assert "after a fault" not in watched.stderr and space.read()["steps"] > 0


@pytest.mark.parametrize("name, python", MATRIX, ids=[f"{name}-{python.split('/')[-3]}" for name, python in MATRIX])
def test_program(space, name, python):
    space.write(TRAINING + PROGRAMS[name])
    compare(space, python)


def test_odd_path_and_encoding(space):
    (space.folder / "d é[r]").mkdir()
    source = "# coding: latin-1\r\n" + PRELUDE + TRAINING + "train()  # déjà\r\nshow()"
    (space.folder / "d é[r]" / "t;'$x.py").write_bytes(source.encode("latin-1"))
    compare(space, sys.executable, "d é[r]/t;'$x.py")


HOOK_FAULTS = [
    "stacks.Stacks.node",
    "stacks.Stacks.child",
    "inspector.Inspector.after_update",
    "inspector.Inspector.before_backward",
    "inspector.Inspector.pass_begun",
    "session.Recording._round_done",
    "writer.Writer._append",
    "sampler.Sampler.note_usage",
]


def test_a_fault_in_any_hook_warns_once_and_spares_the_job(space):
    space.write(
        TRAINING
        + f"""
import importlib, stepwatch
for target in {HOOK_FAULTS}:
    module, owner, name = target.split(".")
    owner = getattr(importlib.import_module("stepwatch._record." + module), owner)
    original = vars(owner)[name]
    with stepwatch.record(show=False):
        setattr(owner, name, lambda *args, **kwargs: 1 / 0)
        train(epochs=2)
        time.sleep(1.6 if "_append" in target else 0.2)
        setattr(owner, name, original)
    print(target)
"""
    )
    done = space.execute([sys.executable, "train.py"])
    assert done.stdout.split() == HOOK_FAULTS, done.stderr
    assert done.stderr.count("recording stopped after a fault (ZeroDivisionError") == len(HOOK_FAULTS)
