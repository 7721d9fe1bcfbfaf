"""What holds without a GPU."""

import importlib
import importlib.util
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

import identity
from identity import integrations
from identity.errors import InputError
from identity.integrations.imports import ImportHook
from identity.patching import Unrecognised, wrap
from tests.integrations.support import run
from tests.support import write


@pytest.fixture
def packages(workdir, monkeypatch):
    """Modules that are written into the working directory can be imported."""
    monkeypatch.syspath_prepend(workdir)
    before = dict(sys.modules)
    yield
    identity.uninstall()
    for name in ("late", "triton"):
        sys.modules.pop(name, None)
    sys.modules.update(before)


def test_install_imports_no_framework(tmp_path):
    program = """
    import json, sys
    identity.install(on_stale="warn")
    print(json.dumps(list({"torch", "cupy", "triton", "numpy"} & sys.modules.keys())))
    """
    assert run(tmp_path, program) == [[]]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_it_works_before_and_after_the_import_is_harmless_twice_and_can_be_undone(tmp_path):
    program = """
    import sys
    from identity.runtime import registry
    import torch
    cls = torch.cuda.CUDAGraph
    plain = cls.replay.__wrapped__
    assert "identity" not in repr([torch.__loader__, torch.__spec__.loader])
    for _ in range(2):
        identity.install(), identity.install()
        assert cls.replay.__wrapped__ is plain
        identity.uninstall(), identity.uninstall()
        assert cls.replay is plain and not hasattr(cls.capture_end, "__wrapped__")
        assert "identity.integrations" not in repr(sys.meta_path)
        assert registry.search is None
    """
    run(tmp_path, program)


def test_a_version_that_is_not_recognised_is_left_alone_with_a_warning(packages):
    write({"triton/__init__.py": "__version__ = '2.0'"})
    sys.modules.pop("triton", None)
    identity.install()
    with pytest.warns(identity.IdentityWarning, match="triton 2.0 is not recognised.*knobs"):
        assert importlib.import_module("triton").__version__ == "2.0"


def test_a_bad_keyword_installs_nothing(packages):
    before = list(sys.meta_path)
    for keywords in ({"on_stale": "ignore"}, {"watch": 0.5, "on_stale": "warn"}):
        with pytest.raises(InputError):
            identity.install(**keywords)
    assert (sys.meta_path, integrations.installation.options) == (before, {})


def test_a_module_is_heard_of_once_it_has_run_and_not_when_it_is_looked_for_or_fails(packages):
    heard = []
    watch = ImportHook({"late": lambda module: heard.append(module.VALUE)})
    watch.start()
    write({"late.py": "raise KeyError"})
    assert importlib.util.find_spec("late").loader.get_source("late") == "raise KeyError"
    with pytest.raises(KeyError):
        importlib.import_module("late")
    assert heard == []
    Path("late.py").write_text("VALUE = 1234567")
    importlib.reload(importlib.import_module("late"))
    watch.stop()
    assert heard == [1234567]


def test_undoing_keeps_the_wrapper_that_another_tool_added_later():
    owner = SimpleNamespace(f=lambda x: x)
    with ExitStack() as undo:
        with pytest.raises(Unrecognised, match=r"f takes \(x\)"):
            wrap(undo, owner, "f", print, "y")
        wrap(undo, owner, "f", lambda original, x: original(x) + 1, "x")
        ours = owner.f
        owner.f = lambda x: ours(x) * 10
        assert owner.f(1) == 20
    assert owner.f(1) == 10
