"""Sums with an autotuned Triton kernel, whose block size decides the order of the additions.

FASTEST names the block size that is to win, and the program prints the sum and how often it timed.
Under TRITON_INTERPRET it needs no GPU.
"""

import json
import os
import time

import torch
import triton
import triton.language as tl

ROWS = 8
BLOCKS = [int(size) for size in os.environ.get("BLOCKS", "128 1024").split()]
timings, latest = [], []


def rigged(launch, quantiles):
    launch()
    timings.append(latest[-1])
    time.sleep(float(os.environ.get("PAUSE", "0")))
    return [1.0 if latest[-1] == int(os.environ.get("FASTEST", "128")) else 2.0] * 3


@triton.autotune(
    [triton.Config({"BLOCK": n}, pre_hook=lambda a: latest.append(a["BLOCK"])) for n in BLOCKS],
    key=["n"],
    reset_to_zero=["out"],
    do_bench=rigged,
)
@triton.jit
def total(x, out, n, STEPS: tl.constexpr, BLOCK: tl.constexpr):
    x, out = x + tl.program_id(0) * n, out + tl.program_id(0)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, STEPS, BLOCK):
        places = start + tl.arange(0, BLOCK)
        sums += tl.load(x + places, places < n, 0.0)
    tl.store(out, tl.load(out) + tl.sum(sums))


def run(n=5000, start=0.0):
    device = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
    x = torch.randn(ROWS, n, generator=torch.Generator().manual_seed(0)).to(device) * 1000
    out = torch.full([ROWS], start, device=device)
    total[(ROWS,)](x, out, n, n)
    return out


if __name__ == "__main__":
    sums = run(start=1.0)  # Tuning resets the output, so a pinned run must reset it too.
    print(json.dumps({"bits": sums.tolist(), "timings": len(timings)}))
