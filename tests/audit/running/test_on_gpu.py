"""Unchanged programs on a GPU: each edit is named, and nothing else is."""

import importlib.util
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from identity import audit
from tests.audit.running.support import begin, differences
from tests.audit.support import codes
from tests.support import write

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("workdir")]

TRITON = """
import ctypes, subprocess, sys, torch, triton, triton.language as tl
@triton.jit
def scale(pointer, FACTOR: tl.constexpr):
    tl.store(pointer, tl.load(pointer) * FACTOR)
x = torch.ones(1, device="cuda")
scale[(1,)](x, int(sys.argv[1]))
ctypes.CDLL("./myext.so").launch(ctypes.c_void_p(x.data_ptr()))
assert x.item() > 1
worker = "import torch; torch.backends.cuda.matmul.allow_tf32 = {}; torch.ones(8, device='cuda')"
subprocess.run([sys.executable, "-c", worker.format(sys.argv[2])], check=True)
"""
EXTENSION = """
__global__ void scale(float* o) { *o *= FACTOR; }
extern "C" void launch(float* o) { scale<<<1, 1>>>(o); }
"""
TRANSFORMER = """
import cupy, torch
kind = {"device": "cuda", "dtype": torch.bfloat16}
layer = torch.nn.TransformerEncoderLayer(256, 4, 512, 0.0, "gelu", batch_first=True, **kind)
x, index = torch.randn(2, 256, 256, **kind), torch.tensor([1, 0], device="cuda")
gather = torch.compile(lambda x, index: x[index].sin())
def step():
    layer(gather(x, index)).float().square().mean().backward()
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.synchronize()
    step()
torch.cuda.synchronize()
layer.zero_grad()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    step()
graph.replay()
cupy.arange(3).sum()
"""


def needs(*modules):
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def of_user(name, script, *arguments, **variables):
    """The report of a run with a home and caches of its own."""
    home = Path(name).absolute()
    folders = {"TRITON_CACHE_DIR": "t", "TORCHINDUCTOR_CACHE_DIR": "i", "CUPY_CACHE_DIR": "c"}
    variables |= {variable: str(home / folder) for variable, folder in folders.items()}
    with begin(script, *arguments, folder=name, USER=name, **variables) as job:
        _, errors = job.communicate(timeout=400)
    assert job.returncode == 0 and "identity" not in errors.replace(str(home), ""), errors
    return audit.read(home / "report.json")


@needs("torch", "triton")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_each_edit_is_named_and_nothing_else():
    from triton import knobs

    shutil.copy(knobs.nvidia.ptxas.path, ptxas := Path("ptxas").absolute())
    ptxas.write_bytes(ptxas.read_bytes() + b"another build")

    def report(name, kernel=2, extension=2, tf32=False, **variables):
        write({f"{name}/k.cu": EXTENSION})
        build = f"nvcc -arch=native -shared -Xcompiler -fPIC -DFACTOR={extension} k.cu -o myext.so"
        subprocess.run(build.split(), cwd=name, check=True)
        return of_user(name, TRITON, str(kernel), str(tf32), **variables)

    edits = {
        "first": {},
        "again-elsewhere": {},
        "kernel": {"kernel": 3},
        "extension": {"extension": 3},
        "ptxas-run": {"TRITON_PTXAS_PATH": str(ptxas)},
        "cpu": {"ATEN_CPU_CAPABILITY": "default"},
        "tf32": {"tf32": True},
    }
    with ThreadPoolExecutor(len(edits)) as pool:
        first, *others = pool.map(lambda name: report(name, **edits[name]), edits)
    assert [differences(first, other) for other in others] == [
        [],
        ["kernel scale (triton)"],
        ["library myext"],
        ["compiler ptxas"],
        ["setting torch cpu_capability", "variable ATEN_CPU_CAPABILITY"],
        ["policy torch matmul_precision, in the worker python -c"],
    ]


@needs("torch", "triton", "cupy")
def test_a_bf16_transformer_is_the_same_for_two_users_and_with_warm_caches():
    alice = of_user("alice", TRANSFORMER)
    # With a cold cache of his own, Bob might find another block size fastest.
    pin = "--strict", "--pin", str(Path("alice/report.json").absolute())
    bob = of_user("bob-with-a-long-name", TRANSFORMER, options=pin)
    warm = of_user("alice", TRANSFORMER)
    live = alice.runtime.live
    assert live.graphs and live.artifacts and {k.loader for k in live.kernels} == {"inductor"}
    for other in bob, warm:
        assert [str(change) for change in audit.compare(alice, other) if change.matters] == []


@needs("jax", "jax_plugins")
def test_jaxs_plugin_is_found_and_a_precision_is_named():
    script = """
    import jax, sys
    jax.config.update("jax_default_matmul_precision", sys.argv[1])
    assert (jax.numpy.ones((8, 8)) @ jax.numpy.ones((8, 8))).device.platform == "gpu"
    """

    def report(precision):
        return of_user(precision, script, precision, XLA_PYTHON_CLIENT_PREALLOCATE="false")

    with ThreadPoolExecutor(2) as pool:
        exact, quick = pool.map(report, ("highest", "tensorfloat32"))
    assert any("xla_cuda" in library.name for library in exact.runtime.libraries)
    assert differences(exact, quick) == ["setting jax default_matmul_precision"]


@needs("torch")
def test_a_thousand_stale_replays_leave_their_mark():
    script = """
    import torch
    graph, weight = torch.cuda.CUDAGraph(), torch.ones(3, device="cuda")
    with torch.cuda.graph(graph):
        weight.add_(1)
    del weight
    for _ in range(1000):
        graph.replay()
    """
    with begin(script, options=["--on-stale", "warn"]) as job:
        assert "replayed anyway" in job.communicate(timeout=400)[1]
    report = audit.read("report.json")
    [stale] = report.runtime.live.stale
    assert (stale.count, "freed" in stale.cause) == (1000, True)
    assert "stale-replay" in codes(report)
