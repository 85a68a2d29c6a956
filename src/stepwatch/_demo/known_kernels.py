"""Runs kernels of known length for `stepwatch check`, and measures them in ways that do not involve the recorder."""

import json
import statistics
import time

import torch

import stepwatch

ROUNDS = 100


def synchronised_s(cycles: int, repeats: int = 20) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


value = torch.ones(1, device="cuda")
value.item()
for _ in range(5):  # brings the GPU up to its working clock
    cycles_per_s = 20_000_000 / synchronised_s(20_000_000)
long, short = int(0.02 * cycles_per_s), int(0.002 * cycles_per_s)
found = {
    "gpu": torch.cuda.get_device_name(),
    "rounds": ROUNDS,
    "long_s": synchronised_s(long),
    "short_s": synchronised_s(short, 200),
}

with stepwatch.record("run", show=False):
    for _ in range(ROUNDS):
        torch.cuda._sleep(long)
        torch.cuda._sleep(short)
        value.item()
        stepwatch.step()

with stepwatch.timer() as timer:
    torch.cuda._sleep(long)
found["queued"] = not torch.cuda.current_stream().query()
found["timer_s"] = timer.true_s
found["bench_s"] = stepwatch.bench(torch.cuda._sleep, args=(short,)).device_s

with torch.profiler.profile() as profile:
    for _ in range(10):
        torch.cuda._sleep(long)
    torch.cuda.synchronize()
profile.export_chrome_trace("trace.json")
kernels = [
    event.time_range.elapsed_us() * 1e-6
    for event in profile.events()
    if event.device_type.name == "CUDA" and "Sync" not in event.name
]
found["profiler_s"] = statistics.median(kernels) if kernels else None

with open("found.json", "w") as file:
    json.dump(found, file)
