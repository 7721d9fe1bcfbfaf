"""Each cause, planted in an eager, a compiled and a graphed program on a real GPU."""

import pytest

from tests.trace.support import PLANTED, diff, identity, line_of, python, run_all

pytestmark = pytest.mark.gpu

FORMS = ["eager", "compiled", "graphed", "both"]
# For each cause: a part of the operation's name, its module, and the comment on its line.
EXPECTED = {
    "nondeterministic": ("index_add", "mixer", "the atomics"),
    "kernel": ("total", "mixer", "the sum"),
    "setting": ("mm", "first", "the first layer"),
    "input": ("", None, None),
    "random": ("", None, None),
    "program": ("", None, None),
    "unseen-write": ("mm", "last", None),
}


@pytest.fixture(scope="module", params=FORMS)
def runs(request, tmp_path_factory):
    cwd, script = tmp_path_factory.mktemp(request.param), (PLANTED, "cuda", request.param)
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": str(cwd / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    plain = python(*script, cwd=cwd, **caches)  # It makes the tuning choices, for all the others.
    assert plain.returncode == 0, plain.stderr
    plants = {name: name for name in [*EXPECTED, "logging", "none"]}
    plants |= {"again": "none", "nondeterministic-again": "nondeterministic"}
    wanted = {name: ["--trace-ops", "3-4", *script, plant] for name, plant in plants.items()}
    wanted |= {f"steps-{name}": ["--trace", *script, name] for name in ("none", "input")}
    wanted["whole"] = ["--trace-ops", "0-9", *script]
    return cwd, plain.stdout, run_all(cwd, wanted, **caches)


@pytest.mark.parametrize("cause", EXPECTED)
def test_a_planted_cause_is_named(runs, cause):
    baseline = "nondeterministic-again" if cause == "nondeterministic" else "none"
    found = diff(runs[0], baseline, cause)["divergence"]
    print(found)
    operation, module, comment = EXPECTED[cause]
    assert (found["step"], found["cause"], found["file"]) == (4, cause, str(PLANTED))
    assert operation in found["operation"]
    assert module is None or found["module"] == module
    assert comment is None or found["line"] == line_of(PLANTED, comment)


@pytest.mark.parametrize("other", ["again", "logging", "steps-none", "whole"])
def test_equal_runs_are_called_equal(runs, other):
    found = diff(runs[0], "none", other)
    assert (found["divergence"], found["steps_agreed"]) == (None, 7)
    assert found["same"], found


def test_the_step_is_found_without_operations(runs):
    found = diff(runs[0], "steps-none", "steps-input")["divergence"]
    assert (found["step"], found["cause"], found["operation"]) == (4, "input", None)


def test_tracing_changes_no_result(runs):
    _, plain, outputs = runs
    assert {outputs[name] for name in ("none", "steps-none", "whole")} == {plain}


@pytest.mark.parametrize("form", FORMS)
def test_reproduce_names_the_atomics(tmp_path, form):
    done = identity("reproduce", PLANTED, "cuda", form, "nondeterministic", cwd=tmp_path)
    print(done.stdout)
    assert done.returncode == 1, done.stderr
    step, where, why, remedy, *_ = done.stdout.splitlines()
    assert step == "The runs part at step 4."
    assert "index_add" in where
    assert where.endswith(f"in mixer (Mixer), planted.py:{line_of(PLANTED, 'the atomics')}")
    assert why == "  Same inputs, same kernel, different output: it is nondeterministic."
    assert "use_deterministic_algorithms(True)" in remedy
