"""Many kinds of CuPy kernel. Prints a digest of each result."""

import hashlib
import io
import json

import cupy
import cupyx.scipy.special
import numpy


def show(*arrays):
    print(json.dumps([hashlib.sha256(array.get().tobytes()).hexdigest() for array in arrays]))


x = cupy.asarray(numpy.random.default_rng(0).standard_normal(4096, numpy.float32))
tiny = x * numpy.float32(1e-40)  # flushed to zero, under CuPy's own -ftz=true
show(cupy.sin(x) * x + 1, tiny, x.astype("f2") + 1, cupy.exp(x * 1j), x[x > 0], x.cumsum())
show(cupyx.scipy.special.erf(x), cupy.fuse(kernel_name="fused")(lambda a: a * a + cupy.cos(a))(x))
show(cupy.ElementwiseKernel("T a", "T b", "b = a / 3")(x))
show(cupy.ReductionKernel("T v", "T w", "v * v", "a + b", "w = a", "0")(x))

module = cupy.RawModule(
    code="""
    __constant__ float table[4];
    float twice(float value) { return 2 * value; }  // no __device__: CuPy's default space
    template <int N> __global__ void look(float* out) { out[threadIdx.x] = twice(table[N]); }
    """,
    name_expressions=["look<1>", "look<3>"],
)
cupy.ndarray(4, "f4", module.get_global("table"))[...] = cupy.arange(4, dtype="f4") + 1
for name in module.name_expressions:
    out = cupy.zeros(2, "f4")
    module.get_function(name)((1,), (2,), (out,))
    print(json.dumps(out.tolist()))

source = 'extern "C" __global__ void k(float* o) { int unused; *o = __FAST__ / *o; }'
for options in [("-D__FAST__=1",), ("-D__FAST__=3", "--use_fast_math"), ("-D__FAST__=5", "-dc")]:
    kernel, out, log = cupy.RawKernel(source, "k", options), cupy.full(1, 7, "f4"), io.StringIO()
    kernel.compile(log)
    kernel((1,), (1,), (out,))
    print(json.dumps([out.item(), "unused" in log.getvalue()]))
