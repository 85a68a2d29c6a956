"""A training loop with steps of about 1 ms, which counts its steps up to a time that it is told."""

import random
import socket
import statistics
import sys
import time
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwatch

device, loop, size, port, tool = sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)
# Width and depth. A GPU's step is host-bound, so only depth makes it longer.
SIZES = [(32, 0), (32, 1), (32, 2)]
SIZES += [(width, 2) for width in range(64, 400, 32)] if device == "cpu" else [(32, depth) for depth in range(3, 12)]


def build(width, depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
    batch = (torch.randn(64, width, device=device), torch.randint(10, (64,), device=device))
    return model, torch.optim.SGD(model.parameters(), lr=1e-4), batch


def step_s(width, depth):
    model, optimizer, (x, y) = build(width, depth)
    times = [time.perf_counter()]
    for _ in DataLoader([(x, y)] * 300, batch_size=None):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in pairwise(times))


if size == "find":  # a little under 1 ms, since the mean step beside another job is longer
    print(min(range(len(SIZES)), key=lambda index: abs(step_s(*SIZES[index]) - 0.9e-3)))
    sys.exit()
model, optimizer, batch = build(*SIZES[int(size)])
loader = DataLoader([batch] * (50 if loop == "epochs" else 1_000_000), batch_size=None)
held_out = DataLoader([batch] * 5, batch_size=None)


def epochs():
    while True:
        model.train()
        yield from loader
        model.eval()
        with torch.no_grad():
            for x, _ in held_out:
                model(x)


batches = epochs()
padding = [None] * 20


def step():
    x, y = next(batches)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    if loop == "by-hand":
        stepwatch.step()


@torch.no_grad()
def infer():
    x, _ = next(batches) if loop == "inference" else batch
    for _ in range(4):
        model(x)


def move_memory():
    """Where tensors happen to lie changes a step by several percent, and any tool shifts them."""
    padding[random.randrange(len(padding))] = torch.empty(random.randrange(50_000))
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def with_tool(step):
    if tool == "line_profiler":
        from line_profiler import LineProfiler

        return LineProfiler()(step)
    if tool == "torch.profiler":
        torch.profiler.profile().start()
    if tool == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")

        def traced():
            with traceml_ai.trace_step(model):
                step()

        return traced
    return step


one_step = with_tool(infer if loop in ("inference", "no-hooks") else step)
for _ in range(300):
    one_step()
with socket.create_connection(("127.0.0.1", int(port))) as link:
    link.sendall(b"ready\n")
    until = float(link.makefile().readline())
    steps = 0
    while time.monotonic() < until:
        one_step()
        steps += 1
        if steps % 50 == 0:
            move_memory()
    link.sendall(b"%d\n" % steps)
    link.recv(1)
