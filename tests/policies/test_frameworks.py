"""Settings are read on a thread of ours, and the program must not be able to tell."""

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from identity import policies, record
from identity.policies import declared, frameworks
from tests.support import finish, start, write

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")

ELSEWHERE = """
        import json, os, warnings
        from concurrent.futures import ThreadPoolExecutor
        from identity.policies import frameworks
        other = ThreadPoolExecutor(1)
        elsewhere = lambda: other.submit(frameworks.settings).result()
"""


def printed(code):
    return json.loads(finish(start(ELSEWHERE + code)))


def test_no_framework_is_imported():
    code = """
        print(json.dumps([elsewhere(), list({"torch", "jax", "numpy"} & sys.modules.keys())]))
    """
    assert printed(code) == [{}, []]


def test_a_framework_that_is_half_imported_is_left_out(monkeypatch):
    module = ModuleType("torch")
    module.__version__, module.__spec__ = "2.13", ModuleSpec("torch", None)
    module.__spec__._initializing = True
    monkeypatch.setitem(sys.modules, "torch", module)
    assert [name for name in frameworks.settings() if name.startswith("torch")] == []
    assert declared.known() == ()


def test_a_lazy_module_is_not_made_to_run(workdir, monkeypatch):
    write({"jax.py": "open('ran', 'w').close()"})
    spec = importlib.util.spec_from_file_location("jax", workdir / "jax.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    monkeypatch.setitem(sys.modules, "jax", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    frameworks.settings()
    assert not (workdir / "ran").exists()


def test_a_policy_for_each_device_is_known_only_once_it_has_been_worked_out(monkeypatch):
    @record("tests.tiles")
    class Tiles:
        revision: int

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(declared.device, "describe", lambda ordinal: ordinal)
    policies.declare("tiles", lambda ordinal: Tiles(ordinal))
    assert declared.known() == ()
    policies.get("tiles", 3)
    assert declared.known() == policies.live(3)


@needs_torch
def test_every_thread_is_given_the_main_threads_settings():
    code = """
        identity.install()
        import torch
        seen = [elsewhere(), frameworks.settings()]
        torch.set_num_threads(3), torch.set_default_dtype(torch.float64)
        torch.backends.mkldnn.enabled = False
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        torch.set_flush_denormal(True)
        print(json.dumps([*seen, elsewhere(), frameworks.settings()]))
    """
    first, on_main, second, on_main_again = printed(code)
    assert (first, second) == (on_main, on_main_again)
    assert {"torch cpu_capability", "numpy cpu_features"} <= first.keys()
    assert {
        "torch num_threads": "3",
        "torch default_dtype": "float64",
        "torch mkldnn_enabled": "False",
        "torch mkldnn_matmul_precision": "bf16",
        "torch flush_denormal": "True",
    }.items() <= second.items()


@needs_torch
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86")
def test_the_program_can_still_choose_its_instruction_set_after_a_reading():
    code = """
        identity.install()
        import torch
        elsewhere()
        os.environ["ATEN_CPU_CAPABILITY"] = "default"
        said = elsewhere()["torch cpu_capability"]
        print(json.dumps([said, torch.backends.cpu.get_cpu_capability()]))
    """
    assert printed(code) == ["DEFAULT", "DEFAULT"]


@needs_jax
def test_jaxs_options_are_those_of_the_process_and_no_back_end_is_started():
    code = """
        import jax
        from jax._src import xla_bridge
        jax.config.update("jax_enable_x64", True)
        warnings.simplefilter("error")
        with jax.default_matmul_precision("highest"):
            print(json.dumps([frameworks.settings(), elsewhere(), list(xla_bridge._backends)]))
    """
    here, elsewhere, backends = printed(code)
    assert (here, backends) == (elsewhere, [])
    assert (here["jax enable_x64"], here["jax default_matmul_precision"]) == ("True", "default")
    assert here["jax default_prng_impl"] == "threefry2x32"
