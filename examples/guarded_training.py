"""Train a transformer as a guarded CUDA graph, and see a stale replay refused. Needs a GPU."""

import copy

import torch

import identity
from identity.graph.torch import capture

WARMUP, STEPS = 3, 20


def set_up():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, num_layers=4).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, capturable=True)
    batches = torch.randn(WARMUP + STEPS, 8, 32, 128, device="cuda")

    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch) - batch.roll(1, dims=2)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step, batches


_, _, step, batches = set_up()
eager = [step(batch).item() for batch in batches]

model, optimizer, step, batches = set_up()
guarded = [step(batch).item() for batch in batches[:WARMUP]]
static_batch = batches[0].clone()
with capture(watch=[model, optimizer]) as graph:
    loss = step(static_batch)
for batch in batches[WARMUP:]:
    static_batch.copy_(batch)
    graph.replay()
    guarded.append(loss.item())

print(f"{len(graph.launches)} nodes; loss {guarded[0]:.4f} -> {guarded[-1]:.4f}")
print("the same losses as without the graph:", guarded == eager)

# Two everyday slips. A plain graph would go on training the old weight, at the old rate.
linear = model.layers[3].linear1
linear.load_state_dict(copy.deepcopy(linear.state_dict()), assign=True)
optimizer.param_groups[0]["lr"] /= 2
try:
    graph.replay()
except identity.StaleGraphError as error:
    print(f"StaleGraphError: {error}")
