"""Inductor's real tuners, caches and workers. Only the driver is missing."""

import pytest

from tests.integrations.support import PROGRAMS
from tests.integrations.tuning.support import Machine, needs_triton

pytest.importorskip("torch")

KERNEL = PROGRAMS / "inductor_kernel.py"


def machine_in(folder, **variables):
    machine = Machine(folder, TORCHINDUCTOR_COMPILE_THREADS="1", **variables)
    machine.variables["PYTHONPATH"] += f":{PROGRAMS}"
    return machine


@needs_triton
@pytest.mark.slow
def test_a_choice_is_recorded_from_inductors_cache_too_and_a_pin_beats_that_cache(tmp_path):
    a, b = machine_in(tmp_path / "a", FASTEST="1"), machine_in(tmp_path / "b", FASTEST="9999")
    cold, other = a.run("cold.json", KERNEL).result, b.run("cold.json", KERNEL).result
    assert cold["timings"] == other["timings"] == 2 and cold != other
    assert a.run("warm.json", KERNEL).result == cold | {"timings": 0}
    assert a.identity("diff", "cold.json", "warm.json").status == 0
    pinned = b.run("pinned.json", "--strict", "--pin", a.folder / "cold.json", KERNEL)
    assert pinned.result == cold | {"timings": 0}
    assert b.choices("pinned.json") == a.choices("warm.json") != b.choices("cold.json")


@needs_triton
def test_a_worker_compiles_into_the_store_and_only_what_is_pinned(tmp_path):
    a, b = (machine_in(tmp_path / name, FASTEST="64", DESCEND="1") for name in "ab")
    descended = a.run("a.json", KERNEL).result
    assert descended["XBLOCK"] == 64 and a.stats()["entries"] > 4
    program = f"""
import identity, runpy, triton
identity.install(pin={str(a.folder / "a.json")!r}, strict=True)
triton.compile = None  # This process is to compile nothing.
runpy.run_path({str(KERNEL)!r})
"""
    pinned = b.python("-c", program, TORCHINDUCTOR_COMPILE_THREADS="2", FASTEST="2048")
    assert pinned.result == descended | {"timings": 0}
    assert b.stats()["entries"] == 1


TEMPLATES = """
import json, os, torch
from torch._dynamo.utils import counters
from torch._inductor.select_algorithm import AlgorithmSelectorCache

timed = []
def rigged(cache, choices, *_, **__):
    timed.append(1)
    return {choice: 2.0 - choice.name.startswith(os.environ["FASTEST"]) for choice in choices}
AlgorithmSelectorCache.benchmark = rigged
AlgorithmSelectorCache.log_results = staticmethod(lambda *_, **__: None)

# Both candidates are PyTorch's own, so that no C++ has to be compiled.
from torch._inductor import lowering, select_algorithm as select
candidates = [select.ExternKernelChoice(f, name=f"by_{f.__name__}", has_out_variant=False)
              for f in (torch.add, torch.sub)]
@torch.library.custom_op("test::either", mutates_args=())
def either(x: torch.Tensor) -> torch.Tensor: ...
either.register_fake(torch.empty_like)
@lowering.register_lowering(torch.ops.test.either.default)
def lower(x):
    layout = torch._inductor.ir.FixedLayout(x.get_device(), x.get_dtype(), x.get_size())
    bound = [candidate.bind((x, x), layout) for candidate in candidates]
    chosen = select.autotune_select_algorithm("either", bound, [x, x], layout)
    return chosen[0] if isinstance(chosen, tuple) else chosen

result = torch.compile(lambda x: either(x))(torch.ones(1)).item()
print(json.dumps([result, len(timed), counters["inductor"]["fxgraph_cache_hit"]]))
"""


@pytest.mark.slow
def test_a_template_comes_with_its_cached_graph_unless_another_is_pinned(tmp_path):
    (program := tmp_path / "templates.py").write_text(TEMPLATES)
    a, b = (
        machine_in(tmp_path / "a", FASTEST="by_add"),
        machine_in(tmp_path / "b", FASTEST="by_sub"),
    )
    assert a.run("cold.json", program).result == [2.0, 1, 0]
    assert a.run("warm.json", program).result == [2.0, 0, 1]
    assert a.choices("warm.json") == a.choices("cold.json")
    assert b.run("b.json", program).result == [0.0, 1, 0]
    assert a.run("pinned.json", "--pin", b.folder / "b.json", program).result == [0.0, 0, 0]
    diff = a.identity("diff", "warm.json", "pinned.json").output
    assert "either template: kernel by_add -> by_sub" in diff


@needs_triton
def test_a_winner_is_not_shared_with_a_wider_search(tmp_path):
    program = f"""
import contextlib, identity, io, os, runpy
identity.install()
with contextlib.redirect_stdout(io.StringIO()):
    runpy.run_path({str(KERNEL)!r})["no_driver"].launched.clear()
os.environ["DESCEND"] = "1"
runpy.run_path({str(KERNEL)!r})
"""
    assert machine_in(tmp_path, FASTEST="128").python("-c", program).result["XBLOCK"] == 128
