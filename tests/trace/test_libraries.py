"""Code that we did not write, run as its users run it."""

from pathlib import Path

import pytest

from tests.trace.support import diff, python, run_all

SCRIPT = Path(__file__).with_name("libraries.py")


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["lightning", "generate", "static"])
def test_equal_runs_are_equal_and_another_seed_is_named(tmp_path, task):
    pytest.importorskip("lightning" if task == "lightning" else "transformers")
    script, caches = (SCRIPT, "cuda", task), {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    plain = python(*script, cwd=tmp_path, **caches)
    assert plain.returncode == 0, plain.stderr
    operations = "--trace-ops", "0-9"
    runs = {
        "a": [*operations, *script],
        "b": ["--trace", *script],
        "c": [*operations, *script, "1"],
    }
    outputs = run_all(tmp_path, runs, **caches)
    assert {outputs[name].splitlines()[-1] for name in "ab"} == {plain.stdout.splitlines()[-1]}
    same, other = diff(tmp_path, "a", "b"), diff(tmp_path, "a", "c")["divergence"]
    print(same["notes"], other)
    assert (same["divergence"], same["steps_agreed"]) == (None, 6)
    assert same["same"], same
    assert other["cause"] == "random"
