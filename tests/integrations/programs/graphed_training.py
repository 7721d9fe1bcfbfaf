"""A training loop under make_graphed_callables."""

import json

import torch
from torch import nn

torch.manual_seed(0)
layers = [
    nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1)).cuda()
    for _ in range(2)
]
optimizer = torch.optim.AdamW([p for layer in layers for p in layer.parameters()])
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
samples = tuple((torch.randn(8, 64, device="cuda", requires_grad=n > 0),) for n in range(2))
first, second = torch.cuda.make_graphed_callables(tuple(layers), samples)
del samples
for step in range(12):
    batch = torch.randn(8, 64, device="cuda")
    optimizer.zero_grad()
    loss = (second(first(batch)) - batch).square().mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 4 == 0:
        with torch.no_grad():
            first.eval()(batch)
        first.train()
        torch.cuda.empty_cache()
    print(json.dumps(loss.item()))
