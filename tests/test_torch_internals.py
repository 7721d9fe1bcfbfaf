"""PyTorch's private parts are used in two packages, and a change of one is told in plain words."""

import ast
import ctypes
import json
import re
import sys
from contextlib import ExitStack, nullcontext
from importlib import import_module
from types import SimpleNamespace

import pytest

from identity import CaptureError, IdentityWarning, torch_internals
from tests.support import REPO, finish, start

torch = pytest.importorskip("torch")

PARTS = [part for part in vars(torch_internals).values() if hasattr(part, "cache_clear")]
HOMES = "identity/torch_internals", "identity/integrations/inductor"
INTERNALS = {path for home in HOMES for path in (REPO / home).glob("*.py")}


@pytest.fixture(autouse=True)
def nothing_proved():
    for part in PARTS:
        part.cache_clear()
    yield
    for part in PARTS:
        part.cache_clear()


def test_no_other_module_names_a_private_part_of_pytorch():
    samples = torch, torch.autograd, torch.cuda, torch.ones(1), torch.nn.Module()
    private = {name for sample in samples for name in dir(sample) if re.match("_[^_]", name)}
    found = []
    for folder in "identity", "cache", "graph", "policies":
        for path in set((REPO / folder).rglob("*.py")) - INTERNALS:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and node.attr in private:
                    if ast.unparse(node.value) != "self":
                        found.append(f"{path.name}: {ast.unparse(node)}")
                elif isinstance(node, ast.Import | ast.ImportFrom | ast.Constant):
                    pattern = r"\btorch(\.\w+)*(\.| import )_[^_]|multiprocessing\.reductions"
                    if re.search(pattern, text := ast.unparse(node)):
                        found.append(f"{path.name}: {text:.80}")
    assert found == []


@pytest.mark.parametrize(
    ("part", "victim", "purpose"),
    [
        ("tensors", "torch._C.DisableTorchFunction", "look at tensors"),
        ("profiler_enabled", "torch.autograd._profiler_enabled", "tell whether a profiler"),
        (
            "hide_from_dynamo",
            "torch._C._dynamo.eval_frame.set_code_exec_strategy",
            "hide a function",
        ),
        ("pytree", "torch.utils._pytree.keystr", "take a call's arguments apart"),
        (
            "storage_words",
            "torch.multiprocessing.reductions.StorageWeakRef",
            "see that a tensor is freed",
        ),
    ],
)
def test_a_part_that_is_missing_is_named_with_what_it_is_for(part, victim, purpose, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(victim)
        with pytest.raises(
            CaptureError, match=f"PyTorch .* needed to {purpose}.*{victim.split('.')[-1]}"
        ):
            getattr(torch_internals, part)()
    assert getattr(torch_internals, part)()


def test_a_part_that_answers_differently_is_not_relied_on(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "_version", 0)
    monkeypatch.setattr(torch._C, "_get_cudnn_enabled", lambda: (True, True))
    for prove in torch_internals.tensors, lambda: torch_internals.setting("cudnn_enabled", bool):
        with pytest.raises(CaptureError, match="wrong answer for a sample"):
            prove()


def test_proving_the_parts_leaves_the_random_state_alone_in_any_mode():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        for part in "tensors", "storage_words", "tensor_offsets", "module_dicts":
            assert getattr(torch_internals, part)()
    assert torch.get_rng_state().equal(state)


def test_the_parts_that_a_replay_proves_show_no_operation_to_a_dispatch_mode():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_):
            raise AssertionError(operation)

    with Refusing():
        assert torch_internals.tensor_offsets() and torch_internals.gradient_offsets()


def snapshot_that_drops(references):
    def snapshot(arguments):
        for argument in arguments * references:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(argument))
        return {"segments": []}

    return snapshot


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_snapshot_leaves_reference_counts_as_they_were(dropped, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_memorySnapshot", snapshot_that_drops(dropped), False)
    pool = int("70000"), int("80000")
    before = list(map(sys.getrefcount, pool))
    for _ in range(20):
        assert torch_internals.segments()(pool) == []
    after = list(map(sys.getrefcount, pool))
    assert after == before


def test_a_snapshot_that_treats_references_in_another_way_is_not_used(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_memorySnapshot", snapshot_that_drops(2), False)
    with pytest.raises(CaptureError, match="list the allocator's blocks"):
        torch_internals.segments()


def test_inductor_goes_on_with_a_warning_when_its_objects_have_changed():
    class Changed:
        def load_kernel(self, device):
            return "loaded"

        def _record(self, model, inputs):
            return "recorded"

    inductor = SimpleNamespace(StaticallyLaunchedTritonKernel=Changed, CUDAGraphNode=Changed)
    with ExitStack() as undo:
        torch_internals.hook_inductor_loads(inductor, undo, pytest.fail)
        torch_internals.hook_inductor_captures(inductor, undo, pytest.fail)
        with pytest.warns(IdentityWarning, match="identify Inductor's kernels"):
            assert Changed().load_kernel(0) == "loaded"
        with pytest.warns(IdentityWarning, match="static inputs to Inductor"):
            assert Changed()._record(None, []) == "recorded"


def test_a_capture_is_known_as_inductors_through_its_real_back_end(monkeypatch):
    backend = pytest.importorskip("torch._inductor.graph_tree_backend")
    trees, seen = import_module(torch_internals.INDUCTOR_GRAPHS), []
    code = "def graph(*_, **__): seen.append(ask()); return nullcontext()"
    ask = torch_internals.is_inductor_capture
    scope = {"__name__": "torch.cuda.graphs", "seen": seen, "ask": ask, "nullcontext": nullcontext}
    exec(code, scope)
    monkeypatch.setattr(torch.cuda, "graph", scope["graph"])
    capture = backend.CUDAGraphTreeGraphInterface().capture
    for caller in trees.__name__, "train":
        scope = {"__name__": caller, "capture": capture}
        exec("with capture(None, stream=None, pool=None, mode=None): pass", scope)
    assert seen == [True, False]


def test_a_report_says_which_setting_is_unknown_and_is_the_same_as_no_other(workdir):
    code = """
        import json, warnings, torch
        from identity.audit.ranks import facts
        del torch._C._get_cudnn_benchmark
        with warnings.catch_warnings(record=True) as caught:
            identity.audit.write(identity.audit.report(), "report.json")
            facts = dict(facts.of_this_process(False, None))
        report = identity.audit.read("report.json")
        print(json.dumps({
            "warnings": [str(each.message) for each in caught],
            "findings": {finding.code: finding.message for finding in report.findings},
            "changes": [str(c) for c in identity.audit.compare(report, report) if c.matters],
            "unknown": [name for name, fact in facts.items() if fact.value is None],
            "cudnn": report.runtime.live.policies[0].fields["cudnn"],
        }))
    """
    said = json.loads(finish(start(code)))
    (warning,) = said["warnings"]
    assert "needed to read its setting cudnn_benchmark" in said["findings"]["policy-unknown"]
    assert said["findings"]["policy-unknown"] in warning
    assert said["changes"] == ["policy torch digest: unknown in both"]
    assert (said["unknown"], said["cudnn"]) == (["policy torch.cudnn_benchmark"], True)


@pytest.mark.gpu
def test_the_parts_that_need_a_gpu_pass_their_samples():
    x = torch.ones(8, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_internals.raw_stream()(0) == stream.cuda_stream
    assert torch_internals.hook_frees()
    pool = int("70000"), int("80000")
    before = list(map(sys.getrefcount, pool))
    assert [torch_internals.segments()(pool) for _ in range(20)] == [[]] * 20
    after = list(map(sys.getrefcount, pool))
    assert after == before
    starts = [block["address"] for s in torch_internals.segments()((0, 0)) for block in s["blocks"]]
    assert x.data_ptr() in starts
