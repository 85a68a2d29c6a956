"""Why is `.to(device)` slow?

Usually it is not. It waits for the work that earlier lines have queued, and a host clock charges it with the wait.
"""

import torch

import stepwatch

if not torch.cuda.is_available():
    raise SystemExit("This example needs a GPU.")

weight, batch = torch.randn(4096, 4096, device="cuda"), torch.randn(1, 4096)
for _ in range(20):
    with stepwatch.timer("product") as product:
        weight @ weight
    with stepwatch.timer("upload") as upload:
        batch.to("cuda")

print(product.total)
print(upload.total)
