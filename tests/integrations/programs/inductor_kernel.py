"""Compiles and launches a kernel as Inductor's code does, and prints its block size and timings."""

import json
import os

import no_driver
import torch
from torch._dynamo.utils import get_metrics_context
from torch._inductor.async_compile import AsyncCompile

SOURCE = f"""
import no_driver
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_helpers import maximum

@triton_heuristics.pointwise(
    size_hints={{"x": 65536}},
    filename=__file__,
    triton_meta={{
        "signature": {{"in_out_ptr0": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"}},
        "device": DeviceProperties(
            type="cuda", index=0, multi_processor_count=132, cc=90, major=9,
            regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048,
            max_threads_per_block=1024, warp_size=32,
        ),
        "constants": {{}},
        "configs": [{{}}],
    }},
    inductor_meta={{
        "grid_type": "Grid1D",
        "kernel_name": "triton_poi_fused_relu_0",
        "backend_hash": "0",
        "autotune_local_cache": True,
        "use_fast_triton_launcher": False,
        "coordinate_descent_tuning": {bool(os.environ.get("DESCEND"))},
    }},
)
@triton.jit
def triton_poi_fused_relu_0(in_out_ptr0, xnumel, XBLOCK: tl.constexpr):
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(in_out_ptr0 + xindex, maximum(tl.load(in_out_ptr0 + xindex), 0.0))
"""

AsyncCompile.wait_pool_ready()
with get_metrics_context():
    kernel = AsyncCompile().triton("triton_poi_fused_relu_0", SOURCE)
    kernel = kernel.result() if hasattr(kernel, "result") else kernel
for _ in range(2):
    kernel.run(torch.ones(1), 65536, stream=0)
assert "run" not in vars(kernel) and all(cubin[:4] == b"\x7fELF" for cubin in no_driver.loaded)
(blocks,) = set(no_driver.launched)
print(json.dumps({"XBLOCK": 65536 // blocks, "timings": len(no_driver.timed)}))
