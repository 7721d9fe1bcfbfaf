"""Whatever a kernel can read is in its key, or else the kernel is not cached."""

import importlib.util
import sys
import textwrap
from types import ModuleType

import pytest

from tests.integrations.tuning.support import needs_triton

pytestmark = needs_triton

HEADER = """
import collections, dataclasses, enum, functools, math, os, random, time, types
import triton, triton.language as tl
"""


@pytest.fixture
def describe(tmp_path, monkeypatch):
    from identity.integrations.triton.reads import Reads

    def load(name, text):
        path = tmp_path / f"{name}{len(list(tmp_path.iterdir()))}.py"
        path.write_text(HEADER + textwrap.dedent(text))
        module = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module

    def described(cfg, body, beside=""):
        load("cfg", cfg)
        text = f"import cfg\n{beside}\n@triton.jit\ndef kernel(x):\n    {body}"
        reads = Reads()
        reads.describe(load("kernels", text).kernel)
        return reads.found

    return described


JIT, CONSTANT = "@triton.jit\ndef", "@triton.constexpr_function\ndef"
BOUNDED = {
    "constexpr": ("V = tl.constexpr($)", "cfg.V"),
    "plain": ("V = $", "cfg.V"),
    "nested module": ("inner = types.ModuleType('inner'); inner.V = $", "cfg.inner.V"),
    "getattr": ("V = $", "getattr(cfg, 'V', 0)"),
    "hasattr": ("V$ = 0", "hasattr(cfg, 'V1')"),
    "dtype": ("V = [tl.float16, tl.bfloat16][$ - 1]", "x.to(cfg.V)"),
    "type of a number": ("V = [1, 1.0][$ - 1]", "cfg.V"),
    "sign of zero": ("V = [0.0, -0.0][$ - 1]", "cfg.V"),
    "table": ("V = {'a': (0, {$})}", "cfg.V['a']"),
    "method of a table": ("V = {'a': $}", "cfg.V.get('a')"),
    "class": ("class C:\n V = $", "cfg.C.V"),
    "whole class": ("class B:\n V = $\nclass C(B): ...", "f(cfg.C)"),
    "namespace": ("V = types.SimpleNamespace(a=$)", "f(cfg.V)"),
    "named tuple": ("V = collections.namedtuple('P', 'a')($)", "f(cfg.V)"),
    "dataclass": ("@dataclasses.dataclass(frozen=True)\nclass C:\n a: int\nV = C($)", "f(cfg.V)"),
    "slots": ("class C:\n __slots__ = 'a',\nV = C(); V.a = $", "f(cfg.V)"),
    "in a constexpr": ("V = tl.constexpr(types.SimpleNamespace(a=$))", "cfg.V.a"),
    "enum": ("class E(enum.IntEnum):\n A = $", "cfg.E.A"),
    "property": ("N = $\nclass C:\n a = property(lambda self: N)\nV = C()", "f(cfg.V)"),
    "callee": (f"V = types.SimpleNamespace(a=$)\n{JIT} g(x):\n return x * V.a", "cfg.g(x)"),
    "callee's default": (f"N = $\n{JIT} g(x=N):\n return x\ndel N", "cfg.g()"),
    "callee in a table": (f"{JIT} g():\n return $\nV = tl.constexpr([g])", "cfg.V[0]()"),
    "recursion": (f"N = $\n{JIT} g():\n return h()\n{JIT} h():\n return g() + N", "cfg.g()"),
    "closure": (
        f"def make(n):\n {JIT[:-3]} def g():\n  return n\n return g\ng = make($)",
        "cfg.g()",
    ),
    "constexpr function": (f"N = $\n{CONSTANT} g():\n return math.sqrt(N)", "cfg.g()"),
    "plain function": ("N = $\ndef g():\n return [N for _ in 'a']", "f(cfg.g)"),
    "its constants": ("def g():\n return lambda: $", "f(cfg.g)"),
    "cached function": ("@functools.cache\ndef g():\n return $", "f(cfg.g)"),
    "disguised": ("@functools.wraps(math.sqrt)\ndef g():\n return $", "f(cfg.g)"),
    "attribute of a kernel": (f"{JIT} g():\n pass\ng.scale = $", "f(cfg.g)"),
    "attribute of a function": ("def g(): ...\ng.scale = $", "f(cfg.g)"),
    "assigned global": (f"N = $\n{CONSTANT} g():\n global N\n N = N or 7\n return N", "cfg.g()"),
    "comprehension": (f"s = $\n{CONSTANT} g():\n return sum([s for s in (1, 2)]) * s", "cfg.g()"),
    "partial": ("g = functools.partial(max, $)", "f(cfg.g)"),
    "builtin of the program's": ("@tl.core.builtin\ndef g(_semantic=None):\n return $", "cfg.g()"),
    "aggregate": (
        f"N = $\n@tl.core._aggregate\nclass A:\n a: tl.tensor\n def __init__(self, a):\n  ...\n"
        f" {JIT[:-3]} def g(self):\n  return N",
        "cfg.A(x).g()",
    ),
}


@pytest.mark.parametrize(("cfg", "body"), BOUNDED.values(), ids=BOUNDED)
def test_an_edit_changes_the_description_and_a_move_does_not(describe, cfg, body):
    first, again, edited = (describe(cfg.replace("$", digit), body) for digit in "112")
    assert first == again != edited


@pytest.mark.parametrize(
    ("cfg", "body", "why"),
    [
        ("", "getattr(cfg, x)", "kernel reads cfg, the module cfg is used as a whole"),
        (f"{CONSTANT} g():\n return os.environ.get('A')", "cfg.g()", "g reads os.environ.get"),
        (f"{CONSTANT} g():\n return os.getenv('A')", "cfg.g()", "reads "),
        (f"{CONSTANT} g():\n return open('a').read()", "cfg.g()", "g reads open"),
        (f"{CONSTANT} g():\n return time.time()", "cfg.g()", "time.time"),
        (f"{CONSTANT} g():\n return random.random()", "cfg.g()", "g reads random.random"),
        (f"{CONSTANT} g():\n return globals()['A']", "cfg.g()", "builtins.globals"),
        (f"{CONSTANT} g():\n import os\n return os.sep", "cfg.g()", "os is imported inside"),
        ("def g():\n from os import sep", "f(cfg.g)", "os is imported inside"),
        ("from io import FileIO", "f(cfg.FileIO)", "FileIO is not written in Python"),
        ("V = (n for n in 'a')", "f(cfg.V)", "a generator"),
        ("V = list(range(10**5))", "f(cfg.V)", "more than 20000 values"),
    ],
)
def test_what_has_no_bound_is_named(describe, cfg, body, why):
    from identity.integrations.triton.reads import Unbounded

    with pytest.raises(Unbounded, match=why):
        describe(cfg, body)


def test_a_global_that_a_local_hides_does_not_count_unless_triton_can_read_it(describe):
    def described(value):
        return describe("", "y = y * 2", beside=f"x, y = time, {value}")

    assert described("open(os.devnull).close()") == described("time") == described("3")
    assert described("tl.constexpr(1)") != described("tl.constexpr(2)")


def test_inductors_helpers_are_all_bounded():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    from torch._inductor.runtime import triton_helpers
    from triton.runtime.jit import JITCallable

    from identity.integrations.triton.reads import Reads

    helpers = [each for each in vars(triton_helpers).values() if isinstance(each, JITCallable)]
    assert len({Reads().describe(helper) for helper in helpers}) > 20
