"""Why do two equal matrix products differ?

Under autocast the first use of a weight pays for a cast, which the second finds in a cache.
"""

import torch

import stepwatch

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(32, 1, 512, device=device)
weight = torch.randn(32, 512, 512, device=device, requires_grad=True)

with stepwatch.record(ops=True):
    for _ in range(10):
        with torch.autocast(device, dtype=torch.bfloat16), torch.no_grad():
            first = torch.bmm(x, weight)
            second = torch.bmm(x, weight)


def product(x, weight):
    with torch.autocast(device, dtype=torch.bfloat16), torch.no_grad():
        return torch.bmm(x, weight)


ready = x.bfloat16(), weight.detach().bfloat16()
print(stepwatch.bench({"cast in every call": lambda: product(x, weight), "cast once": lambda: product(*ready)}))
