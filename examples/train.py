"""An ordinary training script, for docs/first-hour.md. On a GPU it is compiled and tuned."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 1))
model.to(device)
if device == "cuda":
    model = torch.compile(model, options={"max_autotune_pointwise": True})
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(10):
    batch = torch.randn(2048, 64, device=device)
    loss = (model(batch) - batch[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"The last loss is {loss.item():.9f}.")
