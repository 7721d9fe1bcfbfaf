"""A small PyTorch job to audit: `job.py REPORT PRECISION`. It runs until its input is closed."""

import sys

import torch

import identity
from identity.graph.torch import capture

SCALE = 'extern "C" __global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }'

torch.backends.cuda.matmul.allow_tf32 = sys.argv[2] == "tf32"
torch.manual_seed(0)
layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(2)]
model = torch.nn.Sequential(*layers).cuda()
inputs = torch.randn(8, 128, 256, device="cuda")
scale = identity.compile(SCALE, "scale.cu").load()["scale"]
side = torch.cuda.Stream()


def step():
    hidden = model(inputs)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        largest = hidden.abs().max()
    total = hidden.square().sum(dim=(0, 1))
    scale(total, 0.5, grid=1, block=256)
    torch.cuda.current_stream().wait_stream(side)
    return total / largest


with torch.no_grad():
    step()
    torch.cuda.synchronize()
    with capture(watch=[model]) as graph:
        result = step()
graph.replay()
torch.cuda.synchronize()

report = identity.audit.report()
identity.audit.write(report, sys.argv[1])
print("stable" if identity.audit.report().digest == report.digest else "unstable", flush=True)
sys.stdin.read()
