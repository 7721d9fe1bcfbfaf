"""A small training run, with a cause of divergence that can be planted at one step.

planted.py DEVICE FORM [PLANT]    FORM is eager, compiled, graphed or both.
"""

import ctypes
import os
import random
import sys
from contextlib import nullcontext

import torch
from torch import nn

device, form, plant = [*sys.argv[1:], None][:3]
AT, STEPS = 4, 7
is_gpu = device == "cuda"
now = 0


def planted(name):
    return plant == name and now == AT


@torch.library.custom_op("planted::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """The CPU has no atomics to speak of, so this stands in for them."""
    return x + int.from_bytes(os.urandom(3)) / 2**34 * planted("nondeterministic")


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda context, gradient: gradient)


if is_gpu:
    import triton
    import triton.language as tl

    @triton.jit
    def total(x, out, count, BLOCK: tl.constexpr):
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, count, BLOCK):
            sums += tl.load(x + start + tl.arange(0, BLOCK))
        tl.store(out, tl.sum(sums))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x, rows, other):
        x = x @ self.weight  # the product
        if is_gpu:
            scale, block = x.new_empty(1), 1024 if other == "kernel" else 128
            total[(1,)](x.detach(), scale, x.numel(), BLOCK=block)  # the sum
            x = x + scale / 1000
            return torch.zeros_like(x).index_add(0, rows, x)  # the atomics
        return jitter(x) + x * 1e-39 * 1e38  # the jitter, and numbers that may be flushed to zero


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mixer, self.last = nn.Linear(32, 64), Mixer(), nn.Linear(64, 8)

    def forward(self, x, rows, other):
        x = self.first(x)  # the first layer
        x = x.tanh() if other == "program" else x.relu()  # the activation
        x = nn.functional.dropout(x, 0.1)  # the dropout
        return self.last(self.mixer(x, rows, other))


def write_unseen(tensor):
    if not is_gpu:
        ctypes.c_float.from_address(tensor.data_ptr()).value = 0.5
        return
    from cuda.bindings import driver

    driver.cuMemsetD32Async(
        tensor.data_ptr(), 0x3F000000, 1, torch.cuda.current_stream().cuda_stream
    )


def train(x, rows, other):
    loss = model(x, rows, other).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def replay(x, rows, other):
    """As servers do, it keeps a graph for each thing that a capture would fix."""
    statics[0].copy_(x)
    statics[1].copy_(rows)
    if (key := (other, torch.get_float32_matmul_precision())) not in graphs:
        graphs[key] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[key]):
            train(*statics, other)
    graphs[key].replay()


torch.manual_seed(0)
data = torch.Generator().manual_seed(1)
batches = [torch.randn(4096 if is_gpu else 16, 32, generator=data) for _ in range(STEPS)]
net = Net().to(device)
modes = {"compiled": "default", "both": "reduce-overhead"}
model = torch.compile(net, mode=modes[form]) if form in modes else net
optimizer = torch.optim.AdamW(net.parameters(), 1e-3, capturable=form == "graphed")
rows = torch.arange(len(batches[0]), device=device)
statics, graphs = [batches[0].to(device, copy=True), rows.clone()], {}
side = torch.cuda.stream(torch.cuda.Stream()) if form == "graphed" else nullcontext()
if is_gpu:
    torch.cuda.synchronize()

with side:
    for now, batch in enumerate(batches):
        if planted("input"):
            batch = torch.from_numpy(batch.numpy()[[1, 0, *range(2, len(batch))]])
        if planted("random"):
            torch.rand(1, device=device)  # the extra draw
        if planted("unseen-write"):
            write_unseen(net.last.weight)
        if plant == "logging":
            with torch.no_grad():
                net.last(torch.empty(3, 64, device=device))
                print(net.first.weight.norm().item(), random.random())
        if is_gpu:
            torch.set_float32_matmul_precision("high" if planted("setting") else "highest")
        else:
            torch.set_flush_denormal(planted("setting"))
        optimizer.zero_grad()
        other = plant if planted("program") or planted("kernel") else ""
        step = replay if form == "graphed" and now else train
        step(batch.to(device), rows % 3 if planted("nondeterministic") and is_gpu else rows, other)

print([parameter.double().sum().item().hex() for parameter in net.parameters()])
