"""Under install(), a setting that is changed and changed back is remembered."""

import importlib.util
import textwrap

import pytest

from tests.integrations.support import THE_LINE, finish, run, start

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")

SAY = """
import json
from identity.policies import history
def say(): print(json.dumps(history.values()))
"""
TORCH = """
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
"""


def said(folder, source, line=THE_LINE + TORCH):
    return run(folder, source, line + SAY)


@needs_torch
@pytest.mark.parametrize("line", [THE_LINE + TORCH, TORCH + THE_LINE], ids=["before", "after"])
def test_setting_tf32_once_leaves_nothing_and_taking_it_back_leaves_its_value(tmp_path, line):
    source = """
    torch.set_float32_matmul_precision("high"); say()
    torch.set_float32_matmul_precision("highest"); say()
    identity.uninstall(); say()
    """
    once, back, undone = said(tmp_path, source, line)
    assert (once, back["torch matmul_precision"], undone) == ({}, ["tf32"], {})


@needs_torch
def test_the_first_value_counts_once_the_run_returns_to_it(tmp_path):
    source = """
    for precision in "high", "highest", "high":
        torch.set_float32_matmul_precision(precision)
    say()
    """
    assert said(tmp_path, source)[0]["torch matmul_precision"] == ["ieee"]


@needs_torch
def test_each_way_to_change_a_setting_is_heard(tmp_path):
    source = """
    def heard(source):
        identity.install(); exec(source); say(); identity.uninstall()
    b = torch.backends
    heard("b.cudnn.benchmark = True; b.cudnn.benchmark = False")
    heard("with b.cudnn.flags(enabled=True, deterministic=True): pass")
    heard("b.cuda.matmul.allow_tf32 = True; b.cuda.matmul.allow_tf32 = False")
    heard("with b.mkldnn.flags(enabled=False, allow_tf32=None): pass")
    heard("torch.use_deterministic_algorithms(True); torch.use_deterministic_algorithms(False)")
    heard("torch.set_default_dtype(torch.half); torch.set_default_dtype(torch.float)")
    heard("n = torch.get_num_threads(); torch.set_num_threads(77); torch.set_num_threads(n)")
    heard("with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], True): pass")
    """
    assert said(tmp_path, source) == [
        {"torch cudnn_benchmark": ["True"]},
        {"torch cudnn_deterministic": ["True"]},
        {"torch matmul_precision": ["tf32"]},
        {"torch mkldnn_enabled": ["False"]},
        {"torch deterministic": ["True"]},
        {"torch default_dtype": ["float16"]},
        {"torch num_threads": ["77"]},
        {
            "torch attention_priority": ["math flash"],
            "torch cudnn_attention": ["False"],
            "torch efficient_attention": ["False"],
        },
    ]


@needs_torch
def test_a_workspace_size_and_tunableop_are_known_from_their_setters(tmp_path):
    torch = pytest.importorskip("torch")
    if not hasattr(torch._C, "_cuda_setCublasWorkspaceSize"):
        pytest.skip("needs a CUDA build that can set the workspace")
    source = """
    torch._C._cuda_setCublasWorkspaceSize(4096), torch._C._cuda_setCublasLtWorkspaceSize(512)
    torch.cuda.tunable.enable()
    print(json.dumps(identity.policies.live()[-1].fields))
    torch._C._cuda_resetCublasWorkspaceSize(), torch.cuda.tunable.enable(False)
    say()
    """
    fields, earlier = said(tmp_path, source)
    expected = {"cublas_workspace_size": 4096, "cublaslt_workspace_size": 512, "tunable_op": True}
    assert expected.items() <= fields.items()
    assert earlier == {"torch cublas_workspace_size": ["4096"], "torch tunable_op": ["True"]}


@needs_torch
def test_uninstall_puts_every_setter_back(tmp_path):
    source = """
    def setters():
        benchmark = vars(type(torch.backends.cudnn))["benchmark"].setter
        return [*vars(torch._C).values(), torch.set_num_threads, benchmark]
    before = setters()
    identity.install()
    during = setters()
    identity.uninstall()
    print(json.dumps([during[-1] is before[-1], setters() == before]))
    """
    assert said(tmp_path, source, TORCH + "import identity") == [[False, True]]


@needs_torch
def test_a_hook_neither_fails_the_program_nor_hides_its_error(tmp_path):
    source = """
    try:
        torch.backends.cudnn.benchmark = "yes"
    except RuntimeError:
        say()
    history.note = None
    torch.backends.cudnn.benchmark = True
    print(json.dumps(torch.backends.cudnn.benchmark))
    """
    assert said(tmp_path, source) == [{}, True]


COMPILED = """
def attention(x):
    with sdpa_kernel([SDPBackend.MATH], set_priority=True):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)
def deterministic(x):
    torch.use_deterministic_algorithms(True)
    y = x + 1
    torch.use_deterministic_algorithms(False)
    return y
def flags(x):
    with torch.backends.cudnn.flags(enabled=True):
        return x.sin() + 1
def direct(x):
    torch._C._set_cudnn_benchmark(False)
    torch._C._set_sdp_use_flash(True)
    return x + 1
def unknown_to_dynamo(x):
    y = x + 1
    torch._C._set_sdp_use_fa3(False)
    torch.set_num_threads(1)
    return y + 1
def assigned(x):
    y = x + 1
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    return y + 1

def outcomes():
    found = {}
    for function in attention, deterministic, flags, direct, unknown_to_dynamo, assigned:
        for whole in True, False:
            graphs = []
            def backend(graph, inputs):
                graphs.append(graph.code)
                return graph
            torch._dynamo.reset()
            try:
                torch.compile(function, backend=backend, fullgraph=whole)(torch.ones(1, 1, 2, 2))
            except Exception as error:
                graphs.append(type(error).__name__)
            found[f"{function.__name__} {whole}"] = graphs
    print(json.dumps(found))
"""


@needs_torch
@pytest.mark.slow
def test_dynamo_makes_the_same_graphs_with_the_hooks_as_without(tmp_path):
    line = TORCH + "import identity" + SAY + COMPILED
    late = start(tmp_path / "late", "outcomes(); identity.install(); outcomes()", line)
    early = "outcomes(); identity.uninstall(); outcomes()"
    hooked, undone = run(tmp_path / "early", early, THE_LINE + line)
    plain, hooked_late = finish(late)
    assert "_sdpa_kernel" in plain["attention True"][0]
    assert hooked == plain
    assert hooked_late == plain
    assert undone == plain


@needs_torch
def test_what_the_compiler_changes_for_itself_leaves_no_history(tmp_path):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    def backend(graph, inputs):
        with sdpa_kernel(SDPBackend.MATH), ThreadPoolExecutor() as other:
            print(json.dumps([history.is_compiling(), other.submit(history.is_compiling).result()]))
        return lambda *inputs: print(json.dumps(history.is_compiling())) or graph(*inputs)
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    say()
    """
    assert said(tmp_path, source) == [[True, False], False, {}]


@needs_torch
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_cold_and_a_warm_run_of_inductor_have_the_same_history(tmp_path, device):
    source = textwrap.dedent(f"""
    x = torch.ones(1, 2, 16, 16, device={device!r}, requires_grad=True)
    @torch.compile(fullgraph=True)
    def step(x):
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x).sum()
    step(x).backward()
    say()
    """)
    assert said(tmp_path, source) == said(tmp_path, source) == [{}]


@needs_jax
def test_jaxs_updates_and_blocks_are_heard(tmp_path):
    source = """
    import jax
    jax.config.update("jax_enable_x64", True); jax.config.update("jax_log_compiles", True); say()
    jax.config.update("jax_enable_x64", False); jax.config.update("jax_log_compiles", False)
    with jax.default_matmul_precision("bfloat16"):
        assert jax.config.jax_default_matmul_precision == "bfloat16"
    for value in True, False:
        jax.config.update("jax_disable_most_optimizations", value)
    say()
    identity.uninstall()
    assert not hasattr(type(jax.default_matmul_precision)._set, "__wrapped__")
    """
    once, back = said(tmp_path, source, THE_LINE)
    assert once == {}
    assert back == {
        "jax default_matmul_precision": ["bfloat16"],
        "jax disable_most_optimizations": ["True"],
        "jax enable_x64": ["True"],
    }
