"""The hooks on the frameworks' loads, with real cubins and stand-ins for the frameworks."""

import dataclasses
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace as Namespace

import pytest

import identity
from identity import torch_internals
from identity.cuda import images
from identity.cuda.cubins import digest_of
from identity.cuda.nodes import Function
from identity.graph.guard import unloads
from identity.integrations import cupy, cupy_uncached, numba
from identity.integrations.inductor import loads as inductor
from identity.integrations.triton import loads as triton
from identity.runtime import registry
from tests.support import REPO, build, write

CUBINS = REPO / "fixtures" / "cubins"
ALICE, EDITED = (CUBINS / f"triton-3.6-sm_90-{name}.cubin" for name in ("alice", "condition"))
HEURISTICS = "/site/torch/_inductor/runtime/triton_heuristics.py"


@pytest.fixture(autouse=True)
def undo(monkeypatch):
    for name, empty in {"_loaded": {}, "_loads": {}, "_codes": {None: None}}.items():
        monkeypatch.setattr(registry, name, empty)
    with ExitStack() as stack:
        yield stack


def called_from(file, then, owner="Autotuner"):
    scope = {}
    exec(compile(f"class {owner}:\n def run(then): then()", file, "exec"), scope)
    scope[owner].run(then)


@pytest.fixture
def fake_triton(undo, monkeypatch, workdir):
    class CompiledKernel:
        def __init__(self, cubin=ALICE, file="/home/alice/k.py", size=32, rank=0, **metadata):
            function = Namespace(__code__=Namespace(co_filename=file), __qualname__="gather")
            jitted = Namespace(fn=function, used_global_vals={("RANK", id(self)): (rank, {})})
            self.src = Namespace(fn=jitted, signature={}, constants={(1,): size}, attrs={})
            self.metadata = Namespace(**{"target": 90, "num_warps": 4, **metadata})
            self.hash, self.files = object(), {"gather.cubin": str(cubin)}

        def load(self):
            for hook in hooks:
                hook(1, 2, "gather", self.files, self.hash)

    class Knobs:
        ptxas = ptxas_blackwell = property(pytest.fail)  # Triton's own would start a process.

    options = dataclasses.make_dataclass("CUDAOptions", ["num_warps", "extern_libs"])
    backend = Namespace(CUDAOptions=options)
    monkeypatch.setitem(sys.modules, "triton.backends.nvidia.compiler", backend)
    hooks = set()
    module = Namespace(
        __file__=f"{workdir}/triton/__init__.py",
        compiler=Namespace(CompiledKernel=CompiledKernel),
        knobs=Namespace(
            runtime=Namespace(kernel_load_end_hook=hooks, kernel_unload_hook=set()), nvidia=Knobs()
        ),
    )
    triton.attach(module, undo)
    return module


def test_a_variant_survives_an_edit_and_a_move_but_no_other_specialisation(fake_triton):
    def variant(**keywords):
        registry._loads.clear()
        fake_triton.compiler.CompiledKernel(**keywords).load()
        return registry.kernels()[0].variant

    assert variant() == variant(cubin=EDITED, shared=64, file="/home/bob/k.py", extern_libs="/bob")
    others = {"size": 64, "num_warps": 8, "target": 80, "file": "/home/alice/other.py", "rank": 1}
    assert len({variant(), *(variant(**{name: value}) for name, value in others.items())}) == 6


@pytest.mark.parametrize(
    ("file", "owner", "expected"),
    [
        ("/home/alice/train.py", "Autotuner", ("triton", False)),
        ("/site/triton/runtime/autotuner.py", "Heuristics", ("triton", False)),
        ("/site/triton/runtime/autotuner.py", "Autotuner", ("triton", True)),
        ("/site/torch/_inductor/select_algorithm.py", "Caller", ("triton", False)),
        (HEURISTICS, "CachingAutotuner", ("inductor", True)),
    ],
)
def test_the_stack_says_who_loads_a_kernel(fake_triton, file, owner, expected):
    called_from(file, fake_triton.compiler.CompiledKernel().load, owner)
    assert [(kernel.loader, kernel.tuned) for kernel in registry.kernels()] == [expected]


def test_inductors_launchers_agree_and_its_trials_are_left_out(fake_triton, undo):
    class Static:
        name, function = "gather", None

        def __init__(self, cubin):
            self.cubin_path = str(cubin)

        def load_kernel(self, device):
            self.function = 3

    inductor.attach_launcher(Namespace(StaticallyLaunchedTritonKernel=Static), undo)
    Static(ALICE).load_kernel(0)
    called_from(HEURISTICS, fake_triton.compiler.CompiledKernel().load)
    called_from("/site/torch/_inductor/autotune_process.py", lambda: Static(EDITED).load_kernel(0))
    code = digest_of(ALICE.read_bytes())
    assert registry.kernels() == [("inductor", "gather", code, True, code)]


def test_a_graph_is_stale_once_triton_unloads_its_kernel_even_if_it_loads_it_again(fake_triton):
    (unload,) = fake_triton.knobs.runtime.kernel_unload_hook
    fake_triton.compiler.CompiledKernel().load()
    monitor = unloads.monitor({Function(2, 1, "gather"): 3})
    unload(5, 6, "gather", {}, "another kernel of that name")
    assert list(monitor.changes()) == []
    before = [read() for read in monitor.readers]
    unload(1, 2, "gather", {}, "hash")
    fake_triton.compiler.CompiledKernel().load()
    assert [read() for read in monitor.readers] != before
    assert [change.what for change in monitor.changes()] == ["was unloaded by Triton"]
    assert list(unloads.monitor({Function(2, 1, "gather"): 3}).changes()) == []


def test_a_graph_is_stale_once_inductor_closes_its_kernel(undo):
    class Static:
        name, function, cubin_path = "gather", None, str(ALICE)

        def load_kernel(self, device):
            self.function = 3

        def close(self):
            self.function = None

    inductor.attach_launcher(Namespace(StaticallyLaunchedTritonKernel=Static), undo)
    (kernel := Static()).load_kernel(0)
    monitor = unloads.monitor({Function(3, 1, "gather"): 1})
    kernel.close()
    assert [change.what for change in monitor.changes()] == ["was unloaded by Inductor"]


def test_a_fault_in_a_hook_does_not_fail_the_load(fake_triton):
    kernel = fake_triton.compiler.CompiledKernel()
    kernel.files = None
    with pytest.warns(identity.IdentityWarning, match="a kernel of Triton cannot be identified"):
        kernel.load()


def test_the_tools_are_those_that_triton_would_choose(fake_triton, undo, workdir, monkeypatch):
    own, torchs = f"{workdir}/triton/backends/nvidia", f"{workdir}/torch/bin/ptxas"
    for path in f"{own}/bin/ptxas", torchs, f"{workdir}/other":
        write({path: ""})
        Path(path).chmod(0o755)
    for name in "PTXAS", "PTXAS_BLACKWELL", "LIBDEVICE":
        monkeypatch.delenv(f"TRITON_{name}_PATH", raising=False)
    monkeypatch.setitem(sys.modules, torch_internals.INDUCTOR_LAUNCHER, None)
    plain = {"ptxas": f"{own}/bin/ptxas", "libdevice": f"{own}/lib/libdevice.10.bc"}
    assert registry.tools() == plain

    launcher = Namespace(__file__=f"{workdir}/torch/_inductor/runtime/launcher.py")
    monkeypatch.setitem(sys.modules, torch_internals.INDUCTOR_LAUNCHER, launcher)
    warm = registry.tools()
    monkeypatch.setenv("TRITON_PTXAS_PATH", torchs)  # Inductor does this when it compiles.
    assert registry.tools() == warm == plain | {"ptxas-inductor": torchs}

    monkeypatch.setenv("TRITON_PTXAS_PATH", f"{workdir}/missing")
    assert registry.tools() == plain
    monkeypatch.setenv("TRITON_PTXAS_PATH", f"{workdir}/other")
    monkeypatch.setenv("TRITON_LIBDEVICE_PATH", "/from/the/environment.bc")
    assert registry.tools() == {
        "ptxas": f"{workdir}/other",
        "libdevice": "/from/the/environment.bc",
    }
    fake_triton.knobs.nvidia.libdevice_path = "/from/the/knob.bc"
    assert registry.tools()["libdevice"] == "/from/the/knob.bc"
    undo.close()
    assert registry.tools() == {}


def test_a_numba_kernel_is_known_without_its_counters(undo, monkeypatch):
    class Kernel:
        def __init__(self, py_func, symbol):
            self.py_func, self.entry_name = py_func, symbol

    class Module:
        def get_function(self, name):
            return Namespace(handle=5)

    def load(name, rank=None):
        module, cubin = Module(), (CUBINS / f"numba-{name}.cubin").read_bytes()
        module.object_code = Namespace(code=cubin)
        symbol = re.search(rb"\.text\.(_ZN1k5scale\w+)", cubin)[1].decode()
        if rank is not None:
            Kernel(lambda: rank, symbol)
        module.get_function(symbol)
        return Function(6, 0, symbol)

    cuda = Namespace(
        implementation="NVIDIA",
        config=Namespace(ENABLE_CUDASIM=False),
        dispatcher=Namespace(_Kernel=Kernel),
        cudadrv=Namespace(driver=Namespace(CudaPythonModule=Module)),
    )
    monkeypatch.setattr(images, "function_of", lambda kernel: kernel + 1)
    numba.attach(cuda, undo)
    function, *_ = load("first", 0), load("later", 0), load("edited", 0), load("edited", 1)
    load("first")
    first, edited, other_rank, cached = registry.kernels()
    assert first[:2] == edited[:2] == ("numba", "k.scale")
    assert first.variant == edited.variant != other_rank.variant
    assert cached.variant == cached.code == first.code != edited.code
    assert registry.identify([function])[function].digest == first.code


def test_a_file_that_cupy_loads_is_read_once_and_its_paths_do_not_count(undo, workdir):
    modules = {}

    def get(source, path):
        return modules.setdefault(path, Namespace(ptr=len(modules) + 1))

    raw = Namespace(_get_raw_module=get)
    cupy_uncached.attach(Namespace(_core=Namespace(raw=raw)), undo)
    for user, value in ("alice", 1), ("bob", 1), ("edited", 2):
        ptx = build(f'#line 1 "/home/{user}/k.cu"\n#define V {value}', options=["-lineinfo"]).data
        assert user.encode() in ptx
        write({f"{user}/k.ptx": ptx.decode()})
        raw._get_raw_module(None, f"{user}/k.ptx")
    write({"alice/k.ptx": "changed since"})
    raw._get_raw_module(None, "alice/k.ptx")
    raw._get_raw_module(None, str(ALICE))
    first, edited, cubin = registry.kernels()
    assert first[:2] == edited[:2] == ("cupy", "k.ptx") and first.code != edited.code
    assert cubin.code == digest_of(ALICE.read_bytes())


def test_what_cupys_own_compiler_made_last_is_what_it_loads(monkeypatch):
    def compile_module(source, options, backend):
        for output in b"// the empty program that shows nvcc's version", ALICE.read_bytes():
            cupy._compile_using_nvcc(bytes, output)
        return Namespace(ptr=7)

    device = Namespace(compute_capability="90")
    monkeypatch.setitem(sys.modules, "cupy.cuda", Namespace(Device=lambda: device))
    monkeypatch.setattr(cupy, "_own_folders", frozenset)
    with pytest.warns(identity.IdentityWarning, match="asks for nvcc"):
        for dtype in "int", "float":
            cupy._compile_module(compile_module, f"__global__ void k({dtype})", backend="nvcc")
    ints, floats = registry.kernels()
    assert ints[:3] == floats[:3] == ("cupy", "k", digest_of(ALICE.read_bytes()))
    assert ints.variant != floats.variant


def test_cupys_cached_kernels_are_the_same_for_two_users(workdir, monkeypatch):
    def artifact(user):
        site = f"{workdir}/{user}/site/cupy/include"
        write({f"{site}/own.cuh": "__device__ int one(int x) { return x; }"})
        monkeypatch.chdir(workdir / user)
        monkeypatch.setenv("IDENTITY_CACHE_DIR", f"{workdir}/{user}/store")
        monkeypatch.setattr(cupy, "_own_folders", lambda: {site})
        source = '#include <own.cuh>\nextern "C" __global__ void k(int* o) { *o = one(*o); }'
        name = f"/tmp/{user}/hash.cubin.cu"
        program = Namespace(src=source, name=name, method="cubin", name_expressions=None)
        return cupy._artifact(program, [f"-I{site}", "-arch=sm_90"])

    alice, bob = artifact("alice"), artifact("bob-with-a-long-name")
    assert (alice.name, alice.identity) == (bob.name, bob.identity)
