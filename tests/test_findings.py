"""Each kind of fault on the CPU: a hit, and a near miss that differs from it as little as possible."""

import pytest
from harness import finding, problems

from stepwatch._read.recording import read_recording

SETUP = """
import json
def build():
    return nn.Sequential(nn.Linear(256, 1024), nn.Dropout(0.1), nn.Linear(1024, 1))
model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.5)
x = torch.randn(256, 256)
def step(batch=x):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss
"""
SLOW_DATA = """
class Data(torch.utils.data.Dataset):
    def __len__(self): return COUNT
    def __getitem__(self, index):
        time.sleep(PAUSE)
        return x
"""
# name: kind, script, the line to blame, and the edit that turns the hit into a near miss
CASES = {
    "too few workers": (
        "input-wait",
        SLOW_DATA
        + "COUNT, PAUSE = 80, 0.04\nfor batch in DataLoader(Data(), batch_size=None, num_workers=1):\n    step(batch)",
        "for batch",
        ("80, 0.04", "150, 0.0"),
    ),
    "a function that loads": (
        "input-wait",
        "def load(i):\n    time.sleep(0.01)\n    return x\nfor i in range(60):\n    batch = load(i)\n    step(batch)",
        "batch = load",
        ("time.sleep(0.01)", "pass"),
    ),
    "workers restart": (
        "worker-restart",
        "loader = DataLoader([x] * 20, batch_size=None, num_workers=1, worker_init_fn=lambda _: time.sleep(0.2))\n"
        "for epoch in range(6):\n    for batch in loader:\n        step(batch)",
        "for batch",
        ("num_workers=1", "num_workers=1, persistent_workers=True"),
    ),
    "a growing history": (
        "slowdown",
        "seen = []\nfor i in range(150):\n    seen.append(x[:40])\n    step()\n    spread = torch.cat(seen).sort().values",
        "spread =",
        ("torch.cat(seen)", "seen[-1][:1]"),
    ),
    "kept graphs": (
        "memory-growth",
        "losses = []\nfor i in range(300):\n    losses.append(model(x).mean())",
        "losses.append",
        ("mean())", "mean().item())"),
    ),
    "recompiles": (
        "recompile",
        "f = torch.compile(lambda t: t.sin(), backend='eager', dynamic=False)\nfor i in range(40):\n    step(f(x[: 9 + i // 6]))",
        "step(f(",
        ("i // 6", "i // 20"),
    ),
    "anomaly mode": (
        "debug-mode",
        "with torch.autograd.set_detect_anomaly(True):\n    for i in range(300):\n        step(x[:4])",
        "set_detect",
        ("(True)", "(False)"),
    ),
    "collecting": (
        "cleanup",
        "for i in range(12):\n    step()\n    gc.collect()",
        "gc.collect",
        ("    gc.collect", "gc.collect"),
    ),
    "rare logging": (
        "host-work",
        "for i in range(200):\n    step()\n    if i % 50 == 25:\n        text = json.dumps(model[0].weight.tolist())",
        "text =",
        ("model[0].weight", "model[2].bias"),
    ),
    "work between epochs": (
        "host-work",
        "for epoch in range(4):\n    for i in range(40):\n        step()\n    time.sleep(0.25)",
        "time.sleep",
        ("time.sleep(0.25)", "nn.utils.clip_grad_norm_(model.parameters(), 1)"),
    ),
    "a name that is used again": (
        "host-work",
        "def draw(loss):\n    time.sleep(0.02)\nfor i in range(40):\n    image = x.clone()\n    loss = step(image)\n    image = draw(loss)",
        "time.sleep",
        ("    image = draw", "image = draw"),
    ),
    "a timer around a first call": (
        "misleading-timer",
        "import functools\n@functools.cache\ndef prepare():\n    time.sleep(0.2)\n"
        "for i in range(3):\n    t = time.time()\n    [model(x), prepare()]\n    print(time.time() - t)",
        "print(",
        ("for i", "prepare()\nmodel(x)\nfor i"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_hit(space, name):
    kind, source, text, _ = CASES[name]
    report = space.diagnose(SETUP + source)
    assert problems(report) == [kind], report["findings"]
    assert text in finding(report, kind)["place"]["code"]
    assert sum(found["saves_s"] or 0 for found in report["findings"]) < report["wall_s"]


@pytest.mark.parametrize("name", CASES)
def test_near_miss(space, name):
    kind, source, _, (old, new) = CASES[name]
    assert old in source and kind not in problems(space.diagnose(SETUP + source.replace(old, new)))


HEALTHY = {
    "an environment that the model acts in": """
def simulate(state, action):
    time.sleep(0.005)
    return state
state = x
for i in range(60):
    action = model(state).argmax().item()
    state = simulate(state, action)
    step(state)
""",
    "a generator that runs a teacher": """
teacher = nn.Sequential(nn.Linear(256, 4096), nn.Linear(4096, 256)).requires_grad_(False)
def batches():
    for i in range(40):
        yield teacher(x)
for batch in batches():
    step(batch)
""",
    "a list of losses beside a buffer that fills": """
import numpy
buffer, losses = numpy.zeros((300, 1 << 18), "float32"), []
for i in range(300):
    buffer[i, ::1024] = 1
    losses.append(step().item())
""",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(space, name):
    report = space.diagnose(SETUP + HEALTHY[name])
    assert not {"input-wait", "memory-growth"} & set(problems(report))
    assert "environment" not in name or finding(report, "host-work")["severity"] == "note"


def test_the_slow_line_inside_a_worker_is_named(space):
    cause = finding(space.diagnose(SETUP + CASES["too few workers"][1]), "input-wait")["cause"]
    assert cause["code"] == "time.sleep(PAUSE)"


@pytest.mark.parametrize("flush", [False, True])
def test_subnormal_weights(space, flush):
    source = f"model[0].weight.data.fill_(1e-41)\noptimizer.param_groups[0]['lr'] = 0.0\ntorch.set_flush_denormal({flush})\nfor i in range(30):\n    step()"
    report = space.report(SETUP + source, "--out", "run")
    factor = read_recording(next((space.folder / "run").iterdir())).last("subnormal_slowdown").get("factor", 1)
    if not flush and factor < 1.5:
        pytest.skip("this CPU is as fast with subnormal numbers")
    assert ("denormals" in problems(report)) != flush


@pytest.mark.parametrize("threads, expected", [(8, ["oversubscribed"]), (1, [])])
def test_threads_are_counted_against_the_affinity(space, threads, expected):
    source = f"import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\ntorch.set_num_threads({threads})\n"
    assert problems(space.diagnose(source + SETUP + "for i in range(150):\n    step()")) == expected
