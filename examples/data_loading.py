"""Is data loading my bottleneck?

Only the exposed part is: loading that runs while the GPU is busy costs nothing. Read the "Loading" line.
"""

import time

import torch
from torch.utils.data import DataLoader, Dataset

import stepwatch


class Files(Dataset):
    def __len__(self):
        return 800

    def __getitem__(self, index):
        time.sleep(0.002)  # stands for reading and decoding
        return torch.randn(512)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(512, 2048).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

with stepwatch.record() as run:
    for batch in DataLoader(Files(), batch_size=16):
        optimizer.zero_grad()
        model(batch.to(device)).square().mean().backward()
        optimizer.step()

print(f"{run.report.input.exposed_s / run.report.wall_s:.0%} of the loop is spent waiting for data.")
