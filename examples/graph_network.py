"""A seeded training run whose bits still do not repeat. It runs on a GPU, or else on the CPU.

identity reproduce examples/graph_network.py
identity reproduce examples/graph_network.py --deterministic
"""

import sys

import torch
from torch import nn


class Mixer(nn.Module):
    """Each node gets the sum of what its neighbours send."""

    def __init__(self, width):
        super().__init__()
        self.message = nn.Linear(width, width)

    def forward(self, nodes, senders, receivers):
        messages = self.message(nodes)[senders]
        return nodes.index_add(0, receivers, messages, alpha=0.01)


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mixer, self.head = Mixer(width), nn.Linear(width, 1)

    def forward(self, nodes, edges):
        return self.head(self.mixer(nodes, *edges).relu())


torch.use_deterministic_algorithms("--deterministic" in sys.argv)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Network(64).to(device)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(20):
    nodes = torch.randn(1000, 64, device=device)
    # The first graphs are rings, in which no two messages meet.
    ring = torch.arange(1000, device=device)
    edges = (ring, ring.roll(1)) if step < 7 else torch.randint(1000, (2, 100_000), device=device)
    loss = model(nodes, edges).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"The last loss is {loss.item():.9f}.")
