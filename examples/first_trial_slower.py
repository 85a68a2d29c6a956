"""Why is my first trial slower and better?

Because the trials share something. Here it is the stopper, which still holds the first trial's best loss.
"""

import torch
from torch import nn

import stepwatch


class Stopper:
    def __init__(self):
        self.best, self.waited = float("inf"), 0

    def done(self, loss):
        self.waited = 0 if loss < self.best else self.waited + 1
        self.best = min(self.best, loss)
        return self.waited >= 2


def trial(width):
    model = nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)
    for _ in range(15):
        for rows in torch.arange(len(x)).split(32):
            loss = nn.functional.mse_loss(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if stopper.done(loss.item()):
            break
    return loss.item()


torch.manual_seed(0)
x = torch.randn(1024, 16)
y = x[:, :1] * 3
stopper = Stopper()

# With a process for each trial, every one gets the stopper as it is now, and they all do equally well.
stepwatch.sweep(trial, [32, 33, 34], check_order=True)

# In one process they do not, and the report says why.
with stepwatch.record():
    print([round(trial(width), 3) for width in (32, 33, 34)])
