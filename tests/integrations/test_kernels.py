"""The kernels that each framework really loads, on a GPU."""

import importlib.util
import json
import shutil
import textwrap

import pytest

import identity
from identity.cuda.cubins import digest_of
from identity.runtime.registry import LoadedKernel
from tests.integrations.support import finish, start

pytestmark = pytest.mark.gpu

REPORT = """
import json
from identity.runtime import registry
print(json.dumps([registry.kernels(), registry.tools()]))
"""
CAPTURED = """
import json, torch
def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph.output = step()
    launches = graph.guard.launches
    return [(k.symbol, k.code and getattr(k.code, "name", "cubin")) for k in launches.kernels]
"""
FAR = "a-folder-with-a-much-longer-name-than-the-other-has"


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def begin(folder, program, **variables):
    return start(folder, textwrap.dedent(program) + REPORT, **variables)


def loads(process):
    """The kernels and the tools."""
    *_, (kernels, tools) = finish(process)
    return [LoadedKernel(*kernel) for kernel in kernels], tools


def shown(**runs):
    return "".join(f"\n{name}:\n" + "\n".join(map(str, run)) for name, run in runs.items())


@needs("triton")
def test_an_edited_triton_kernel_has_other_code_and_the_same_variant(tmp_path):
    def program(factor):
        return f"""
        import torch, triton, triton.language as tl
        @triton.jit(debug=True)
        def scale(pointer, N: tl.constexpr):
            value = tl.load(pointer + tl.arange(0, N))
            tl.device_assert(value > 0, "not positive")
            tl.store(pointer + tl.arange(0, N), value * {factor})
        for size in 32, 64, 32:
            scale[(1,)](torch.ones(64, device="cuda"), size)
        """

    started = [begin(tmp_path / f, program(n)) for f, n in [("a", 3), (FAR, 3), ("c", 5)]]
    (first, tools), (moved, _), (edited, _) = map(loads, started)
    everything = shown(first=first, moved=moved, edited=edited)
    assert [(k.loader, k.name, k.tuned) for k in first] == [("triton", "scale", False)] * 2, (
        everything
    )
    assert first == moved and first[0].variant != first[1].variant, everything
    assert [k.variant for k in first] == [k.variant for k in edited], everything
    assert len({k.code for k in first + edited} - {None}) == 4, everything
    assert {"ptxas", "libdevice"} <= tools.keys(), tools


@needs("triton")
def test_what_tritons_autotuner_loads_is_marked(tmp_path):
    program = """
    import torch, triton, triton.language as tl
    @triton.autotune([triton.Config({"N": n}) for n in (32, 64)], key=[], cache_results=True)
    @triton.jit
    def fill(pointer, N: tl.constexpr):
        tl.store(pointer + tl.arange(0, N), 1.0)
    fill[(1,)](torch.ones(64, device="cuda"))
    """
    cold, warm = (loads(begin(tmp_path, program))[0] for _ in range(2))
    assert [(k.name, k.tuned) for k in cold] == [("fill", True)] * 2, shown(cold=cold)
    assert warm and set(warm) <= set(cold), shown(cold=cold, warm=warm)


@needs("triton")
def test_inductors_kernels_are_the_same_cold_warm_elsewhere_and_by_either_launcher(tmp_path):
    program = """
    import glob, os, pathlib, torch
    x, index = torch.ones(64, 8, device="cuda"), torch.arange(16, device="cuda")
    torch.compile(lambda x, i: x[i].sin(), options={"triton.autotune_pointwise": False})(x, index)
    files = glob.glob(os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/**/*.py", recursive=True)
    assert any("tl.device_assert" in pathlib.Path(file).read_text() for file in files), files
    """
    plain = {f"TORCHINDUCTOR_USE_STATIC_{name}_LAUNCHER": "0" for name in ("CUDA", "TRITON")}
    started = [
        begin(tmp_path / "a", program),
        begin(tmp_path / FAR, program),
        begin(tmp_path / "plain", program, **plain),
    ]
    (cold, tools), (moved, _), (by_triton, _) = map(loads, started)
    warm, warm_tools = loads(begin(tmp_path / "a", program))
    everything = shown(cold=cold, warm=warm, moved=moved, by_triton=by_triton)
    assert cold and all(k.loader == "inductor" and k.code and k.tuned for k in cold), everything
    assert set(cold) == set(warm) == set(moved) == set(by_triton), everything
    assert tools == warm_tools != {}


@needs("triton")
def test_the_candidates_of_max_autotune_are_left_out(tmp_path):
    program = """
    import torch
    a = torch.ones(64, 64, device="cuda", dtype=torch.half)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    torch.compile(lambda a, b: (a @ b).relu(), options=options)(a, a.clone())
    """
    cold, warm = (loads(begin(tmp_path, program))[0] for _ in range(2))
    everything = shown(cold=cold, warm=warm)
    assert warm and set(warm) <= set(cold), everything
    assert {k.name for k in cold} == {k.name for k in warm}, everything


@needs("cupy")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_what_cupy_compiles_with_nvcc_is_listed_and_what_we_cache_is_not(tmp_path):
    def program(value):
        return f"""
        import cupy, warnings
        warnings.filterwarnings("ignore", ".*asks for nvcc")
        source = '''#include <cassert>
        extern "C" __global__ void put(int* o) {{ assert(*o < 9); *o = {value}; }}'''
        out = cupy.arange(1, dtype="i4") + 1
        cupy.RawKernel(source, "put", backend="nvcc")((1,), (1,), (out,))
        assert out.item() == {value}
        """

    started = [begin(tmp_path / f, program(n)) for f, n in [("a", 3), (FAR, 3), ("c", 5)]]
    first, moved, edited = (loads(process)[0] for process in started)
    everything = shown(first=first, moved=moved, edited=edited)
    assert [(k.loader, k.name) for k in first] == [("cupy", "put")], everything
    assert first == moved and len({first[0].code, edited[0].code} - {None}) == 2, everything


@needs("cupy")
def test_what_cupy_loads_from_a_file_is_listed(tmp_path):
    cubin = identity.compile(
        'extern "C" __global__ void put(int* o) { *o = 7; }', kind="cubin"
    ).data
    (tmp_path / "put.cubin").write_bytes(cubin)
    program = """
    import cupy, os
    out = cupy.zeros(1, "i4")
    for _ in range(2):
        cupy.RawModule(path=os.path.abspath("put.cubin")).get_function("put")((1,), (1,), (out,))
    assert out.item() == 7
    """
    kernels, _ = loads(begin(tmp_path, program))
    assert [kernel[:3] for kernel in kernels] == [("cupy", "put.cubin", digest_of(cubin))]


def numba_program(factor, first=""):
    return f"""
import numpy
numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs this name, which NumPy 2.5 has dropped.
from numba import cuda
@cuda.jit
def other(x):
    x[0] = 1
@cuda.jit(cache=True)
def scale(x):
    x[0] *= {factor}
x = cuda.to_device(numpy.ones(1, "f4"))
{first}
scale[1, 1](x)
"""


@needs("numba_cuda")
def test_a_numba_kernel_is_the_same_in_any_order_and_from_its_cache_until_it_is_edited(tmp_path):
    def scale(process):
        return [kernel for kernel in loads(process)[0] if kernel.name != "__main__.other"]

    started = [
        begin(tmp_path / "a", numba_program(3)),
        begin(tmp_path / FAR, numba_program(3, "other[1, 1](x)")),
        begin(tmp_path / "c", numba_program(5)),
    ]
    first, later, edited = map(scale, started)
    # The program is written anew for each run, so a new dispatcher has to stand for a new process.
    again = "cuda.jit(cache=True)(scale.py_func)[1, 1](x)"
    hit = "assert sum(scale.stats.cache_hits.values()) == 1, scale.stats"
    cached = scale(begin(tmp_path / "d", numba_program(3, again) + hit))
    everything = shown(first=first, later=later, edited=edited, cached=cached)
    assert [(k.loader, k.name) for k in first] == [("numba", "__main__.scale")], everything
    assert first == later and len({first[0].code, edited[0].code} - {None}) == 2, everything
    assert first[0].variant == edited[0].variant, everything
    assert {k[:3] for k in cached} == {first[0][:3]}, everything


@needs("numba_cuda")
def test_a_numba_kernel_in_a_graph_has_its_code(tmp_path):
    step = """
x = cuda.as_cuda_array(tensor := torch.ones(1, device="cuda"))
scale[1, 1](x)
def step():
    scale[1, 1, cuda.external_stream(torch.cuda.current_stream().cuda_stream)](x)
cuda.synchronize()
print(json.dumps(captured(step)))
"""
    [kernels] = finish(start(tmp_path, CAPTURED + numba_program(3) + step))
    assert [code for _, code in kernels] == ["cubin"], kernels


def test_no_kernel_of_a_bf16_transformer_with_cudnn_attention_is_unknown(tmp_path):
    program = """
from torch.nn.attention import SDPBackend, sdpa_kernel
layer = torch.nn.TransformerEncoderLayer(
    256, 4, 512, 0.0, "gelu", batch_first=True, device="cuda", dtype=torch.bfloat16
)
x = torch.randn(2, 256, 256, device="cuda", dtype=torch.bfloat16)
def step():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        layer(x).float().square().mean().backward()
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.synchronize()
    step()
torch.cuda.synchronize()
layer.zero_grad()
print(json.dumps(captured(step)))
"""
    started = [start(tmp_path / folder, CAPTURED + program) for folder in ("a", FAR)]
    [first], [second] = map(finish, started)
    everything = json.dumps(dict(first), indent=1)
    unknown = sorted({symbol for symbol, code in first if not code})
    assert not unknown, "\n".join(["unknown:", *unknown, everything])
    assert any(code.startswith("libcudnn") for _, code in first), everything
    assert first == second, shown(first=first, second=second)


def test_a_jiterator_kernel_belongs_to_pytorch_unless_it_is_the_users(tmp_path):
    program = """
x = torch.ones(64, 64, device="cuda")
users = torch.cuda.jiterator._create_jit_fn("template <class T> T scale(T x) { return 2 * x; }")
half = x[:, ::2]
def step():
    return torch.special.erfcx(x), torch.lgamma(half), x.prod(0), users(half)
step()
print(json.dumps(captured(step)))
"""
    [kernels] = finish(start(tmp_path, CAPTURED + program))
    assert [code for _, code in kernels] == ["libtorch_cuda"] * 3 + [None], kernels
