"""Triton and torch.compile on a real GPU, with real timings made random."""

import json
import shutil

import pytest

from tests.integrations.support import PROGRAMS
from tests.integrations.tuning.support import Ended, Machine, counting_ptxas, lines_of

pytestmark = pytest.mark.gpu

TRAINING, SUM = PROGRAMS / "tuned_training.py", PROGRAMS / "tuned_sum.py"
RANDOM = {
    "TORCHINDUCTOR_DISTORT_BENCHMARKING_RESULT": "random",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
}


def tuners(machine, report):
    return {choice.tuner for choice in machine.choices(report)}


@pytest.mark.parametrize(
    ("mode", "more", "expected"),
    [
        ("default", {}, {"inductor", "padding"}),
        ("default", {"TORCHINDUCTOR_COORDINATE_DESCENT_TUNING": "1"}, {"inductor", "padding"}),
        ("default", {"TORCHINDUCTOR_MAX_AUTOTUNE_GEMM": "1"}, {"inductor", "padding", "fusion"}),
    ],
    ids=["default", "descent", "templates"],
)
def test_a_pin_brings_a_transformers_bits_back(tmp_path, mode, more, expected):
    pytest.importorskip("transformers")
    a, b, c = (Machine(tmp_path / name, **RANDOM, **more) for name in "abc")
    program = TRAINING, mode, 1
    cold = "-m", "identity", "run", "-o", "cold.json", *program
    first, second = (Ended(process).result for process in [a.start(*cold), b.start(*cold)])
    # The choices are random, so now and then two machines agree in all that decide the bits.
    for name in "def":
        if second["bits"] == first["bits"]:
            b = Machine(tmp_path / name, **RANDOM, **more)
            second = Ended(b.start(*cold)).result
    assert first["timings"] and first["bits"] != second["bits"]
    assert tuners(a, "cold.json") >= expected
    pin = a.folder / "cold.json"
    assert "  choice " in a.identity("diff", pin, b.folder / "cold.json").output

    # One has the same choices in its caches, one has others, and one has only a bundle.
    a.identity("keygen", "release.key")
    a.identity("cache", "export", "kernels.bundle", "--key", "release.key")
    c.identity(
        "cache", "import", a.folder / "kernels.bundle", "--trust", a.folder / "release.key.pub"
    )
    pinned = "-m", "identity", "run", "--strict", "--pin", pin, "-o", "again.json", *program
    again = [
        a.start("-m", "identity", "run", "-o", "again.json", *program),
        b.start(*pinned),
        c.start(*pinned, IDENTITY_FAIL_ON_MISS="1"),
    ]
    warm, *others = (Ended(process).result for process in again)
    assert others == [{"bits": first["bits"], "timings": 0}] * 2
    assert c.stats()["misses"] == 0
    assert b.choices("again.json") == c.choices("again.json") == a.choices("cold.json")
    for machine in b, c:
        assert (diff := a.identity("diff", pin, machine.folder / "again.json")).status == 0, (
            diff.output
        )
    # Inductor times a few reductions again even with a warm cache.
    assert {x.subject for x in a.choices("again.json")} == {
        x.subject for x in a.choices("cold.json")
    }
    assert warm["timings"] < first["timings"]

    # Now Inductor's cache has the graph with the pinned choices, and its cubins are damaged.
    for cubin in (c.folder / "triton").rglob("*.cubin"):
        cubin.write_bytes(b"")
    assert c.python(*pinned, IDENTITY_FAIL_ON_MISS="1").result == others[0]
    assert c.choices("again.json") == a.choices("cold.json")


RANKS = """
import json, os, sys, torch, identity
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.benchmarking import benchmarker
identity.install()
sys.path.insert(0, sys.argv[1])
import tuned_sum

timings = []
real = type(benchmarker).benchmark_gpu
type(benchmarker).benchmark_gpu = lambda *a, **k: timings.append(1) or real(*a, **k)
AsyncCompile.wait_pool_ready()
torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("ranks"),
                                     rank=int(os.environ["RANK"]), world_size=8)
torch.manual_seed(0)
x = torch.randn(4096, 3000, device="cuda")
options = {"max_autotune": True}
sums = torch.compile(lambda x: (x.sin().sum(0), x.softmax(1).sum(1)), options=options)
bits = [tuned_sum.run().tolist(), *(y.double().sum().item() for y in sums(x))]
identity.agree()
print(json.dumps({"bits": bits, "triton": len(tuned_sum.timings), "inductor": len(timings)}))
"""


def test_eight_cold_processes_compile_each_kernel_once_and_share_each_winner(tmp_path):
    (program := tmp_path / "ranks.py").write_text(RANKS)
    log = tmp_path / "compiles"
    variables = counting_ptxas(log)
    node = Machine(tmp_path, **RANDOM | variables | {"TORCHINDUCTOR_COMPILE_THREADS": "2"})
    ranks = [
        node.start(
            program,
            PROGRAMS,
            RANK=str(rank),
            FASTEST=("128", "1024")[rank % 2],
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path / f"inductor{rank}"),
            TRITON_CACHE_DIR=str(tmp_path / f"triton{rank}"),
        )
        for rank in range(8)
    ]
    results = [Ended(rank).result for rank in ranks]
    assert all(result["bits"] == results[0]["bits"] for result in results)
    assert sum(result["triton"] for result in results) == 2
    entries = node.identity("cache", "list", "--json").output
    kernels = entries.count('"sm_')
    assert 4 < len(lines_of(log)) == kernels
    assert 0 < sum(result["inductor"] for result in results) <= kernels - 2
    assert node.stats()["misses"] == entries.count('"opaque"')


def test_triton_gives_the_same_with_us_and_survives_damage_to_its_files(tmp_path):
    machine = Machine(tmp_path)
    plain = machine.python(SUM).result
    shutil.rmtree(tmp_path / "triton")
    assert machine.run("a.json", SUM).result == plain
    first, second = sorted((tmp_path / "triton").rglob("*.cubin"))
    swapped = first.read_bytes(), second.read_bytes()
    second.write_bytes(swapped[0]), first.write_bytes(swapped[1])
    for module in (tmp_path / "triton").rglob("*.so"):
        module.write_bytes(module.read_bytes()[:5000])
    assert machine.run("b.json", SUM, IDENTITY_FAIL_ON_MISS="1").result == plain

    other = machine.run("c.json", SUM, FASTEST="1024").result
    assert other["bits"] != plain["bits"]
    assert "total: BLOCK 128 -> 1024" in machine.identity("diff", "a.json", "c.json").output
    assert machine.run("d.json", "--pin", "c.json", SUM).result == other | {"timings": 0}
    assert machine.identity("diff", "c.json", "d.json").status == 0


@pytest.mark.parametrize("program", [(SUM,), (TRAINING, "default", 1)], ids=["triton", "inductor"])
def test_kernels_load_from_folders_that_others_may_write_to(tmp_path, program):
    if TRAINING in program:
        pytest.importorskip("transformers")
    machine = Machine(tmp_path, TMPDIR=str(tmp_path), TORCHINDUCTOR_COMPILE_THREADS="2")
    tmp_path.chmod(0o2777)
    cold = machine.run("a.json", *program).result
    warm = machine.run("b.json", "--pin", "a.json", *program, IDENTITY_FAIL_ON_MISS="1").result
    assert warm["bits"] == cold["bits"]
    assert list(tmp_path.glob("triton/identity-*/*/*.so"))


OWN_KERNELS = """
import json, sys, torch, triton, triton.language as tl
from torch.nn.attention.flex_attention import flex_attention

@triton.autotune([triton.Config({"BLOCK": 64 << n}) for n in range(6)], key=["n"])
@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        places = start + tl.arange(0, BLOCK)
        sums += tl.load(x + places, places < n, 0.0)
    tl.store(out, tl.sum(sums))

# Random timings fuse each with its matmul about half of the time.
EPILOGUES = "abs atan ceil cos erf floor neg relu sigmoid sign sin tanh".split()

def f(x, q, matrices):
    out = x.new_empty(1)
    total[(1,)](x.cos(), out, len(x))
    products = [getattr(torch, name)(m @ m) for name, m in zip(EPILOGUES, matrices)]
    return out, flex_attention(q, q, q), *products

torch.manual_seed(0)
x, q = torch.randn(50_000, device="cuda"), torch.randn(1, 2, 512, 64, device="cuda").half()
inputs = x, q, [torch.randn(128, 128, device="cuda").half() for _ in EPILOGUES]
options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "triton.cudagraphs": True}
compiled = torch.compile(f, options=options)
print(json.dumps([[y.double().sum().item() for y in compiled(*inputs)] for _ in range(3)]))
"""


def test_a_programs_own_kernel_flex_attention_and_an_epilogue_are_pinned(tmp_path):
    (program := tmp_path / "own.py").write_text(OWN_KERNELS)
    a, b = (Machine(tmp_path / name, **RANDOM) for name in "ab")
    first = a.run("a.json", program).result
    assert tuners(a, "a.json") >= {"inductor", "template", "fusion"}
    assert any("fused with" in choice.shown for choice in a.choices("a.json"))
    assert any(choice.name.startswith("total") for choice in a.choices("a.json"))
    assert b.run("b.json", "--strict", "--pin", a.folder / "a.json", program).result == first
    assert b.choices("b.json") == a.choices("a.json")
    assert b.stats()["misses"] < a.stats()["misses"] / 2


SUMS = """
import json, torch
torch.manual_seed(0)
x = torch.randn(4096, 3000, device="cuda")
options = {"max_autotune": True, "use_static_cuda_launcher": False}
sums = torch.compile(lambda x: (x.sin().sum(0), x.softmax(1).sum(1)), options=options)
print(json.dumps([y.double().sum().item() for y in sums(x)]))
"""


def test_inductor_is_pinned_and_its_files_are_checked_with_tritons_own_launcher(tmp_path):
    (program := tmp_path / "sums.py").write_text(SUMS)
    machine = Machine(tmp_path, **RANDOM)
    first = machine.run("a.json", program).result
    cubins = list((tmp_path / "triton").rglob("*.cubin"))
    for cubin in cubins:
        cubin.write_bytes(b"")
    pinned = "--strict", "--pin", "a.json", program
    assert machine.run("b.json", *pinned, IDENTITY_FAIL_ON_MISS="1").result == first
    assert cubins and machine.choices("b.json") == machine.choices("a.json") != []


RACING = """
import torch, triton, triton.language as tl, identity

@triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], key=[], restore_value=["out"])
@triton.jit
def race(x, out, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(out + tl.arange(0, BLOCK) % 16, values)

torch.manual_seed(0)
x, out = torch.randn(1 << 20, device="cuda"), torch.zeros(16, device="cuda")
race[lambda meta: (len(x) // meta["BLOCK"],)](x, out)
identity.trace.note("out", out)
"""

REDUCING = """
import torch, identity
torch.manual_seed(0)
x = torch.randn(4096, 3000, device="cuda")
sums = lambda x: (x.sin().sum(0), x.cos().sum(1), x[:99].tanh().sum(1), x[:, :2000].exp().sum(1))
identity.trace.note("sums", torch.cat(torch.compile(sums, options={"max_autotune": True})(x)))
"""


@pytest.mark.parametrize(
    ("program", "cause"),
    [(PROGRAMS / "tuned_steps.py", "kernel"), (REDUCING, "kernel"), (RACING, "nondeterministic")],
    ids=["triton", "inductor", "race"],
)
def test_reproduce_tells_tuning_from_a_nondeterministic_kernel(tmp_path, program, cause):
    if isinstance(text := program, str):
        (program := tmp_path / "program.py").write_text(text)
    machine = Machine(tmp_path, **RANDOM, TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
    ended = machine.identity("reproduce", "--json", program)
    assert ended.status == 1, ended.errors
    divergence = json.loads(ended.output)["divergence"]
    assert divergence["cause"] == cause and divergence["operation"], divergence
    assert ("--pin" in divergence["remedy"]) == (cause == "kernel")
