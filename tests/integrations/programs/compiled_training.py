"""Training under reduce-overhead, with a weight that is replaced at its old address."""

import json

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 8)).cuda()
# This is reduce-overhead, less the choosing of block sizes by the clock.
compiled = torch.compile(
    model, options={"triton.cudagraphs": True, "triton.autotune_pointwise": False}
)


def train(steps):
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        loss = compiled(torch.randn(16, 64, device="cuda")).square().mean()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
        print(json.dumps(loss.item()))


train(4)

weight = model[0].weight
address, values = weight.data_ptr(), weight.detach().cpu()
weight.data = torch.empty(0, device="cuda")
candidates = [torch.empty(64, 64, device="cuda") for _ in range(256)]
weight.data = next(new for new in candidates if new.data_ptr() == address).copy_(values)
train(2)

model[3].weight = nn.Parameter(torch.ones(8, 64, device="cuda"))  # elsewhere: it captures again
torch.cuda.empty_cache()
train(3)
