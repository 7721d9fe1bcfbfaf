"""Compiles a Triton kernel for an H100, with no GPU, and prints what it got for each size."""

import hashlib
import json
import sys

import cfg
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

hits = []
triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)


@triton.jit
def total(x, out, N: tl.constexpr):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, N))) * cfg.scale())


def build(size):
    types = {"x": "*fp32", "out": "*fp32", "N": "constexpr"}
    source = triton.compiler.ASTSource(total, types, {"N": size})
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    constants = [line for line in kernel.asm["ttir"].splitlines() if "arith.constant" in line]
    return {
        "scale": float(constants[0].split()[3]),
        "cubin": hashlib.sha256(kernel.kernel).hexdigest(),
        "hit": hits[-1],
    }


print(json.dumps([build(int(size)) for size in sys.argv[1:] or [128]]))
