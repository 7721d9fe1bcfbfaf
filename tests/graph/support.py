"""Kernels, models and checks that the graph tests share."""

import pytest

import identity

SOURCE = """
extern "C" __global__ void scale(float* out, const float* in, float by, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i] * by * FACTOR;
}
template <class T> __global__ void fill(T* out, T value) { out[threadIdx.x] = value; }
"""


def kernels(factor=1, name="kernels.cu", **keywords):
    source = f"#define FACTOR {factor}\n{SOURCE}"
    return identity.compile(source, name=name, names=["fill<float>"], **keywords).load()


def refusal(graph):
    """The error with which a replay is refused."""
    with pytest.raises(identity.StaleGraphError) as caught:
        graph.replay()
    assert caught.value.changes == graph.changes()
    return caught.value


def causes(graph):
    return {change.subject: change.cause for change in refusal(graph).changes}


def told(guard):
    return [f"{change.subject} {change.what}" for change in guard.changes()]


def set_data(tensor):
    tensor.data = tensor.data.clone()


def training(layers=2, width=64, lr=1e-3, dropout=0.0, **settings):
    """A transformer, its optimizer, and a step that has been warmed up."""
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 2 * width, dropout, batch_first=True)
    model = torch.nn.ModuleDict({"encoder": torch.nn.TransformerEncoder(layer, layers)}).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr, capturable=True, **settings)
    batch = torch.randn(4, 16, width, device="cuda")

    def step(batch=batch):
        optimizer.zero_grad()
        loss = (model["encoder"](batch) - batch.flip(0)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(2):
        step()
    return model, optimizer, step
