"""A training loop with steps of about 1 ms, which counts its steps up to a time that it is told."""

import random
import socket
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwatch

device, loop, port, tool = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
torch.set_num_threads(1)
torch.manual_seed(0)
width, depth = (192, 2) if device == "cpu" else (32, 4)
layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
batch = (torch.randn(64, width, device=device), torch.randint(10, (64,), device=device))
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
with socket.create_connection(("127.0.0.1", port)) as link:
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
