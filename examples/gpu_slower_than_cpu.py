"""Why is the GPU slower than the CPU?

Each launch costs microseconds, each copy far more, and the first call starts libraries. Small work cannot repay that.
"""

import torch

import stepwatch

if not torch.cuda.is_available():
    raise SystemExit("This example needs a GPU.")

result = stepwatch.bench(
    torch.mm,
    setup=lambda n: (torch.randn(n, n), torch.randn(n, n)),
    sizes=[4, 16, 64, 256, 1024],
    devices=["cpu", "cuda"],
)
print(result)
print(result.results[4]["cuda"].explain())
