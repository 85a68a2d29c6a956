"""A training loop with steps of about 1 ms, which runs a block of steps each time it is told to."""

import os
import socket
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

device, port, tool = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.set_num_threads(1)
torch.manual_seed(0)
width, depth = (192, 2) if device == "cpu" else (32, 4)
layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
batch = (torch.randn(64, width, device=device), torch.randint(10, (64,), device=device))
loader = DataLoader([batch] * 1_000_000, batch_size=None)
batches = iter(loader)


def step():
    x, y = next(batches)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()


def with_tool():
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


def pause_budget(idle_ns):
    """stepwatch earns its budget by the clock. Waiting for a turn must not count."""
    boot = sys.modules.get("stepwatch._record.boot")
    if boot and (recording := boot.active()):
        recording.recorder._budget._updated += idle_ns
        recording._inspector._budget._updated += idle_ns


one_step = with_tool()
with socket.create_connection(("127.0.0.1", port)) as link:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.sendall(b"%d\n" % os.getpid())
    stopped = time.perf_counter_ns()
    for order in link.makefile():
        started = time.perf_counter_ns()
        pause_budget(started - stopped)
        for _ in range(int(order)):
            one_step()
        stopped = time.perf_counter_ns()
        link.sendall(b"%d\n" % (stopped - started))
