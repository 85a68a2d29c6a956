"""Steps, epochs and evaluation are found in loops of many styles."""

import pytest
from harness import every_python, finding, problems
from pytest import approx

SETUP = """
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.ones(40, 4), batch_size=4)
"""
LOOPS = {
    "accumulation": (
        """
for epoch in range(3):
    for index, x in enumerate(loader):
        model(x).sum().backward()
        if index % 2:
            optimizer.step()
""",
        15,
        3,
    ),
    "closure": (
        """
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
def closure():
    optimizer.zero_grad()
    loss = model(torch.ones(4)).square().sum()
    loss.backward()
    return loss
for _ in range(12):
    optimizer.step(closure)
""",
        12,
        None,
    ),
    "two optimizers": (
        """
other = nn.Linear(4, 4)
second = torch.optim.SGD(other.parameters(), lr=0.01)
for epoch in range(2):
    for _ in range(700):
        model(other(torch.ones(4))).sum().backward()
        optimizer.step()
        second.step()
""",
        1400,
        2,
    ),
    "no optimizer": ("for _ in range(3000):\n    model(torch.ones(4)).sum().backward()", 3000, None),
    "a gradient penalty": (
        "x = torch.ones(4, requires_grad=True)\ndel optimizer\nfor _ in range(1500):\n"
        "    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)\n    slope.sum().backward()",
        1500,
        None,
    ),
    "updates by hand, and validation": (
        "del optimizer\ntraining, held_out = DataLoader(torch.ones(50, 4)), DataLoader(torch.ones(20, 4))\nfor epoch in range(20):\n"
        "    for x in training:\n        model(x).sum().backward()\n    for x in held_out:\n        model(x)",
        1000,
        20,
    ),
    "inference": ("with torch.no_grad():\n    for x in DataLoader(torch.ones(2000, 4)):\n        model(x)", 2000, 1),
    "no hook": (
        "with torch.no_grad():\n    for _ in range(30):\n        model(torch.ones(4))\n        time.sleep(0.02)",
        30,
        None,
    ),
    "no loop": ("model(torch.ones(4))", None, None),
    "in a thread": (
        """
import threading
def train():
    for _ in range(20):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
thread = threading.Thread(target=train)
thread.start()
thread.join()
""",
        20,
        None,
    ),
    "by hand": (
        "import stepwatch\nfor _ in range(7):\n    optimizer.step()\n    optimizer.step()\n    stepwatch.step()",
        7,
        None,
    ),
}


@pytest.mark.parametrize("style", LOOPS)
def test_steps_are_counted_exactly(space, style):
    loop, steps, epochs = LOOPS[style]
    report = space.diagnose(SETUP + loop)
    assert (report["steps"], report["epochs"]) == (steps, epochs)
    assert sum(report["phases"].values()) == approx(report["wall_s"])


@every_python
def test_lines_in_several_files_get_their_time_and_their_phase(space, python):
    space.write(
        """
        def batches(count, pause):
            for _ in range(count):
                time.sleep(pause)
                yield torch.ones(4)

        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 10
            def __getitem__(self, index):
                time.sleep(0.01)
                return torch.ones(4)
        """,
        "data.py",
    )
    source = """
from data import Slow, batches
def main():
    for epoch in range(3):
        source = batches(20, 0.02)
        for _ in range(20):
            x = next(source)
            model(x).sum().backward()
            optimizer.step()
        with torch.no_grad():
            for x in DataLoader(Slow()):
                model(x)
main()
"""
    report = space.report(SETUP + source, python=python)
    wait = finding(report, "input-wait")
    assert (report["steps"], problems(report)) == (60, ["input-wait"])
    assert (wait["place"]["code"], wait["cause"]["file"], wait["cause"]["code"]) == (
        "x = next(source)",
        "data.py",
        "time.sleep(pause)",
    )
    assert report["phases"]["input_s"] == approx(1.2, rel=0.25)
    assert report["phases"]["evaluation_s"] == approx(0.33, rel=0.35)
    assert report["device"]["busy_s"] is None
