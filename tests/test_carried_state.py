import pytest
from harness import finding, problems

SETUP = """
import copy
x, y = torch.randn(256, 32), torch.randn(256, 1)
def build(width=64):
    return nn.Sequential(nn.Linear(32, width), nn.Dropout(0.1), nn.Linear(width, 1))
def sgd(model, lr=0.01):
    return torch.optim.SGD(model.parameters(), lr=lr)
def epoch(model, optimizer, batches=None):
    for _ in range(30):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
    time.sleep(0.001)
    return loss.item()
"""
FAULTS = {
    "a stopper passed to a function": (
        """
class Patience:
    def __init__(self): self.left, self.halt = 8, False
    def __call__(self):
        self.left -= 1
        self.halt = self.left <= 0
def fit(model, watch):
    optimizer = sgd(model)
    for _ in range(20):
        epoch(model, optimizer)
        watch()
        if watch.halt:
            return
shared = Patience()
for width in (64, 65, 66):
    fit(build(width), shared)
""",
        "shared = Patience()",
        "was 8, then 0",
    ),
    "a trainer's counter": (
        """
class Runner:
    def __init__(self): self.done = 0
    def fit(self, model):
        optimizer = sgd(model)
        while self.done < 6:
            epoch(model, optimizer)
            self.done += 1
runner = Runner()
for seed in range(3):
    runner.fit(build())
""",
        "runner = Runner()",
        "was 0, then 6",
    ),
    "plain variables": (
        """
best = 1e9
for trial in range(3):
    model = build()
    optimizer = sgd(model)
    for number in range(8):
        epoch(model, optimizer)
        score = -number
        if score >= best:
            break
        best = score
""",
        "best = 1e9",
        "`best` was 1e+09, then -7",
    ),
    "an old optimizer": (
        "model = build()\noptimizer = sgd(model)\nfor fold in range(3):\n    epoch(model, optimizer)\n    model = build()",
        "return torch.optim.SGD",
        "From step 31 on",
    ),
    "an old scheduler": (
        """
model = build()
optimizer = sgd(model)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
for trial in range(3):
    for _ in range(4):
        epoch(model, optimizer)
        schedule.step()
    model = build()
    optimizer = sgd(model)
""",
        "schedule =",
        "4 steps",
    ),
    "an uncopied state dict": (
        "model = build()\nstart = model.state_dict()\nfor lr in (0.1, 0.01):\n    model.load_state_dict(start)\n    epoch(model, sgd(model, lr))",
        "load_state_dict",
        "shares its memory",
    ),
    "a reset that misses a layer": (
        "model = build()\nfor fold in range(3):\n    model[2].reset_parameters()\n    optimizer = sgd(model)\n    for _ in range(4): epoch(model, optimizer)",
        "return torch.optim.SGD",
        "1 of the 2",
    ),
    "one optimizer for weights that are drawn afresh": (
        "model = build()\noptimizer = torch.optim.Adam(model.parameters())\nfor seed in range(3):\n"
        "    for layer in model[::2]: layer.reset_parameters()\n    epoch(model, optimizer)",
        "Adam",
        "keeps its state",
    ),
    "eval mode": (
        "model = build()\noptimizer = sgd(model)\nfor _ in range(3):\n    epoch(model, optimizer)\n    model.eval()",
        "model.eval()",
        "Dropout",
    ),
    "eval mode from a first validation": (
        "model = build()\noptimizer = sgd(model)\nfor _ in range(4):\n    model.eval()\n    with torch.no_grad():\n        model(x)\n    epoch(model, optimizer)",
        "model.eval()",
        "From step 1 on",
    ),
    "a generator": (
        """
model = build()
optimizer = sgd(model)
rows = (part for part in x.split(8))
for number in range(4):
    for index, part in enumerate(rows):
        model(part).sum().backward()
        optimizer.step()
""",
        "for index",
        "generator",
    ),
    "a dataset changed in place": (
        """
class Noisy(torch.utils.data.Dataset):
    def __init__(self): self.rows = torch.randn(64, 32)
    def __len__(self): return 64
    def __getitem__(self, index):
        row = self.rows[index]
        row *= 0.5
        return row
model, loader = build(), DataLoader(Noisy(), batch_size=8)
optimizer = sgd(model)
for number in range(4):
    for part in loader:
        model(part).sum().backward()
        optimizer.step()
""",
        "row *= 0.5",
        "loader.dataset.rows",
    ),
}
HEALTHY = {
    "results, a running best, different lengths": """
results, best = [], 1e9
for epochs in (6, 3, 2):
    model = build()
    optimizer = sgd(model)
    for _ in range(epochs):
        loss = epoch(model, optimizer)
        best = min(best, loss)
    results.append(loss)
""",
    "a stopper that is reset": FAULTS["a trainer's counter"][0].replace(
        "        while", "        self.done = 0\n        while"
    ),
    "a real copy": FAULTS["an uncopied state dict"][0].replace(
        "model.state_dict()", "copy.deepcopy(model.state_dict())"
    ),
    "a GAN with an averaged teacher": """
maker, judge = nn.Linear(32, 32), build()
teacher = copy.deepcopy(judge).eval().requires_grad_(False)
makers, judges = sgd(maker), sgd(judge)
for _ in range(150):
    judges.zero_grad()
    (judge(maker(x).detach()) - teacher(x)).square().mean().backward()
    judges.step()
    makers.zero_grad()
    judge(maker(x)).square().mean().backward()
    makers.step()
    for mean, weight in zip(teacher.parameters(), judge.parameters()):
        mean.lerp_(weight.detach(), 0.01)
""",
    "batches changed in place, and data made anew": """
model, data = build(), TensorDataset(x)
optimizer = sgd(model)
for _ in range(6):
    data.tensors = (torch.randn(256, 32),)
    for (part,) in DataLoader(data, batch_size=64):
        part += 1
        model(part).sum().backward()
        optimizer.step()
""",
    "a frozen backbone": """
backbone = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).eval().requires_grad_(False)
for _ in range(3):
    head = build()
    epoch(nn.Sequential(backbone, head), sgd(head))
""",
    "pruning in rounds": """
model = build()
for _ in range(3):
    optimizer = sgd(model)
    for _ in range(3): epoch(model, optimizer)
    weight = model[0].weight.data
    weight *= weight.abs() > weight.abs().quantile(0.8)
""",
    "staged fine-tuning": """
model = build()
for layer, lr in ((2, 0.01), (0, 0.001)):
    optimizer = sgd(model[layer:], lr)
    for _ in range(3): epoch(model, optimizer)
""",
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault(space, name):
    source, text, says = FAULTS[name]
    report = space.diagnose(SETUP + source)
    found = finding(report, "carried-state")
    assert problems(report).count("carried-state") == 1, report["findings"]
    assert text in found["place"]["code"] and says in found["evidence"]


@pytest.mark.parametrize("name", HEALTHY)
def test_not_a_fault(space, name):
    assert "carried-state" not in problems(space.diagnose(SETUP + HEALTHY[name]))


def test_trials_are_split_and_their_difference_explained(space):
    report = space.diagnose(SETUP + FAULTS["a stopper passed to a function"][0])
    assert [(trial["steps"], trial["parameters"]) for trial in report["trials"]] == [
        (240, 2177),
        (30, 2211),
        (30, 2245),
    ]
    assert "fewer steps" in report["trial_summary"] and "Warm-up cannot" in report["trial_summary"]


def test_inspection_runs_none_of_the_users_code(space):
    source = """
class Trap:
    def __getattribute__(self, name): print("ran", name); return object.__getattribute__(self, name)
    def __len__(self): print("ran len"); return 0
    def __eq__(self, other): print("ran eq")
class TrapList(list):
    def __iter__(self): print("ran iter")
class Meta(type):
    def __eq__(cls, other): print("ran meta eq")
    __hash__ = type.__hash__
trap, items, odd = Trap(), TrapList([1]), Meta("Odd", (), {})()
trap.inner = trap
model = build()
epoch(model, sgd(model))
"""
    space.diagnose(SETUP + source)
    assert space.output.stdout == ""
