import importlib.util

import pytest

from tests.integrations.support import PROGRAMS, THE_LINE, finish, plain_and_installed, run, start

pytestmark = pytest.mark.gpu

PRELUDE = """
import json, warnings, weakref
import pytest, torch
x = torch.ones(256, device="cuda")
def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph.output = step()
    return graph
"""


def codes(graphs, prefix):
    return {code for graph in graphs for name, code in graph.items() if name.startswith(prefix)}


def test_a_freed_weight_is_refused_where_plain_pytorch_replays_garbage(tmp_path):
    program = """
    import json, torch
    x, weight = torch.ones(3, device="cuda"), torch.full((3,), 2.0, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (x * weight).sum()
    graph.replay()
    print(y.item())
    del weight
    others = [torch.full((3,), 100.0, device="cuda") for _ in range(8)]
    try:
        graph.replay()
        print(y.item())
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
    """
    plain, (before, refusal), _ = plain_and_installed(tmp_path, program)
    assert plain == [6, 300]
    assert before == 6
    assert refusal.startswith("StaleGraphError")
    assert "weight  was freed" in refusal
    assert "program.py:" in refusal


def test_make_graphed_callables_trains_to_the_same_losses_with_no_alarm(tmp_path):
    plain, installed, graphs = plain_and_installed(tmp_path, PROGRAMS / "graphed_training.py")
    assert installed == plain
    assert len(graphs) == 4
    assert codes(graphs, "_ZN2at6native") == {"libtorch_cuda"}


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_a_transformers_model_generates_the_same_under_reduce_overhead_with_no_alarm(tmp_path):
    plain, installed, graphs = plain_and_installed(tmp_path, PROGRAMS / "generate.py")
    assert installed == plain
    assert codes(graphs, "triton_") == {"cubin"}


def test_inductor_may_replace_the_weights_that_it_checks_itself(tmp_path):
    plain, installed, graphs = plain_and_installed(tmp_path, PROGRAMS / "compiled_training.py")
    assert installed == plain
    assert len(graphs) >= 4
    assert codes(graphs, "triton_") == {"cubin"}


def test_memory_that_inductor_cannot_see_is_still_guarded(tmp_path):
    program = f"""{PRELUDE}
hidden = [torch.ones(256, device="cuda")]
@torch.library.custom_op("test::add_hidden", mutates_args=())
def add_hidden(x: torch.Tensor) -> torch.Tensor:
    return x + hidden[0]
add_hidden.register_fake(torch.empty_like)
compiled = torch.compile(lambda x: add_hidden(x), mode="reduce-overhead")
for _ in range(3):
    compiled(x)
hidden[0] = torch.zeros(256, device="cuda")
with pytest.raises(identity.StaleGraphError, match="was freed"):
    compiled(x)
"""
    run(tmp_path, program)


def test_watch_on_stale_and_uninstall(tmp_path):
    program = f"""{PRELUDE}
early = captured(lambda: x + 1)
import identity
from identity.graph.torch import capture
model, stale = torch.nn.LayerNorm(256).cuda(), []
identity.install(watch=model, on_stale=stale.append)
identity.install()
with pytest.warns(identity.IdentityWarning, match="not captured under install"):
    early.replay()

graph = captured(lambda: model(x).detach())
with capture(on_stale="raise") as explicit:
    model(x)
assert identity.graph.live() == (graph.guard, explicit.guard)
model.eval()
graph.replay(), explicit.replay()
assert [error.changes[0].what for error in stale] == ["'train' -> 'eval'"]

graph.reset()
assert identity.graph.live() == (explicit.guard,)
reference = weakref.ref(model)
del model
assert reference() is None
graph = captured(lambda: x + 1)
x.untyped_storage().resize_(4096)
graph.replay()
assert len(stale) == 2

identity.uninstall()
graph.replay()
assert len(stale) == 2 and not hasattr(captured(lambda: x + 1), "guard")
"""
    run(tmp_path, program, "")


def test_a_server_that_freezes_the_collector_and_captures_in_pieces_is_guarded(tmp_path):
    program = f"""{PRELUDE}
import gc, threading
weights = [[torch.full((256,), 2.0, device="cuda") for _ in range(3)]]
gc.collect(), gc.freeze()
class Piece(torch.cuda.CUDAGraph):
    def replay(self):
        return super().replay()
pool, pieces = torch.cuda.graph_pool_handle(), [Piece() for _ in range(3)]
@torch.inference_mode()
def capture_all():
    global hidden
    hidden = x
    for at, piece in enumerate(pieces):
        with torch.cuda.graph(piece, pool, capture_error_mode="thread_local"):
            hidden = hidden * weights[0][at]
thread = threading.Thread(target=capture_all)
thread.start(), thread.join()
for piece in pieces:
    piece.replay()
assert hidden[0] == 8
del weights[0][1]
assert [len(piece.guard.changes()) for piece in pieces] == [0, 1, 0]
"""
    run(tmp_path, program)


def test_the_recorders_failure_is_reported_and_the_programs_own_is_unchanged(tmp_path):
    program = f"""{PRELUDE}
from unittest import mock
for victim in ("graph.recording.variables.named", "cuda.graphs.read", "runtime.registry.identify"):
    with (
        mock.patch(f"identity.{{victim}}", side_effect=KeyError(victim)),
        mock.patch("identity.errors._warned", set()),
        pytest.warns(identity.IdentityWarning, match=f"program.py.* not guarded.*{{victim}}"),
    ):
        graph = captured(lambda: x + 1)
    graph.replay()
    assert graph.output.sum() == 512

@identity.record("test.nothing")
class Nothing:
    revision: int = 1
    def refusal(self, candidate):
        return "nothing is allowed"
identity.policies.declare("nothing", Nothing())
graph = captured(lambda: x + 1)
assert torch.cuda.current_stream() == torch.cuda.default_stream()
with pytest.raises(identity.PolicyError, match="nothing is allowed"):
    graph.replay()

with pytest.raises(torch.AcceleratorError):
    captured(lambda: x.sum().item())
"""
    run(tmp_path, program)


def test_recording_collects_no_dead_graph_in_the_middle_of_a_capture(tmp_path):
    program = f"""{PRELUDE}
import gc
gc.set_threshold(500, 1, 1)
dead = [captured(lambda: x + 1)]
def step():
    for _ in range(1000):
        x.add_(1)
    gc.collect()
    cycle = [dead.pop()]
    cycle.append(cycle)
captured(step).replay()
assert x[0] == 1001
"""
    run(tmp_path, program)


def test_a_replay_inside_a_compiled_function_is_checked(tmp_path):
    program = f"""{PRELUDE}
weight = torch.ones(256, device="cuda")
graph = captured(lambda: x + weight)
@torch.compile(backend="eager")
def step(y):
    graph.replay()
    return graph.output + y
assert step(x).sum() == step(x).sum() == 768
del weight
with pytest.raises(identity.StaleGraphError):
    step(x)
"""
    run(tmp_path, program)


def test_an_edited_triton_kernel_changes_the_launch_set_and_a_moved_one_does_not(tmp_path):
    def digest(folder, factor, line=THE_LINE):
        program = f"""{PRELUDE}
import triton, triton.language as tl
@triton.jit
def scale(pointer):
    tl.store(pointer, tl.load(pointer) * {factor})
scale[(1,)](x)
launches = captured(lambda: scale[(1,)](x)).guard.launches
assert launches.kernels[0].code
print(json.dumps(launches.digest))
"""
        return start(tmp_path / folder, program, line)

    started = digest("a", 3), digest("b", 3, f"import triton\n\n{THE_LINE}"), digest("c", 5)
    first, moved, edited = map(finish, started)
    assert first == moved != edited


def test_an_edited_inductor_kernel_changes_the_launch_set_and_an_unseen_one_is_unknown(tmp_path):
    program = f"""{PRELUDE}
import identity
compiled = [torch.compile(f) for f in (lambda x: x * 2, lambda x: x * 3, lambda x: x * 5)]
compiled[0](x)
identity.install()
kernels = []
for function in compiled:
    function(x)
    kernels += captured(lambda: function(x)).guard.launches.kernels
unseen, first, edited = kernels
assert unseen.code is None
assert first.symbol == edited.symbol and None != first.code != edited.code != None
"""
    run(tmp_path, program, "")


def test_a_librarys_kernel_is_identified_by_the_library(tmp_path):
    program = f"""{PRELUDE}
half = torch.ones(512, 512, device="cuda", dtype=torch.half)
jitted = torch.cuda.jiterator._create_jit_fn("template <class T> T f(T x) {{ return -x; }}")
def step():
    return x + 1, half @ half, jitted(x)
step()
kernels = captured(step).guard.launches.kernels
print(json.dumps([kernel.code and kernel.code.name for kernel in kernels]))
"""
    assert run(tmp_path, program) == [["libtorch_cuda", "libcublasLt", None]]


def test_uninstall_takes_its_hooks_off_unless_a_graph_from_capture_needs_them(tmp_path):
    program = f"""{PRELUDE}
from identity.graph.torch import capture
def hooked():
    names = "_cuda_clearCublasWorkspaces", "_cuda_cudaCachingAllocator_raw_delete"
    return [name for name in names if hasattr(getattr(torch._C, name), "__wrapped__")]
a, b = (torch.ones(shape, device="cuda") for shape in [(16, 1 << 16), (1 << 16, 16)])
stream = torch.cuda.Stream()
torch.cuda.synchronize()
with torch.cuda.stream(stream):
    a @ b  # cuBLAS splits K, through the workspace that it now allocates
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=stream):
    a @ b
assert len(hooked()) == 2
identity.uninstall()
graph.replay()
assert hooked() == []

identity.install()
graph.replay()
assert len(hooked()) == 2
with capture(stream=stream) as explicit:
    a @ b
identity.uninstall()
explicit.replay()
torch.cuda.synchronize()
torch._C._cuda_clearCublasWorkspaces()
for guard in explicit.guard, graph.guard:
    assert guard.changes()[0].subject.startswith("a workspace")
del explicit
assert hooked() == []
"""
    run(tmp_path, program)
