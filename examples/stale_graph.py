"""Replays a CUDA graph over a weight that has been freed. Needs a GPU.

python examples/stale_graph.py          # prints a wrong number
identity run examples/stale_graph.py    # refuses the second replay
"""

import torch
from torch import nn

model = nn.Linear(4, 1, bias=False, device="cuda").requires_grad_(False)
model.weight.fill_(1)
x = torch.ones(4, device="cuda")
model(x)  # cuBLAS must start before the capture.

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = model(x)
graph.replay()

# A checkpoint replaces the weight, and another tensor takes the old one's memory.
model.load_state_dict({"weight": torch.full((1, 4), 2.0, device="cuda")}, assign=True)
other = torch.full((4,), 100.0, device="cuda")
graph.replay()
print(f"The graph gives {y.item():g}, and the model {model(x).item():g}.")
