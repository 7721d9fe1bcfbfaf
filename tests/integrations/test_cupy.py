import importlib.util

import pytest

from tests.integrations.support import PROGRAMS, THE_LINE, finish, plain_and_installed, run, start

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy"),
]

PRELUDE = """
import json, os, pathlib, warnings
import cupy
SOURCE = '''
#include "value.h"
__constant__ int table[1];
extern "C" __global__ void k(int* o) { *o = V + table[0]; }
'''
OPTIONS = ("-I" + os.getcwd(),)
def edit(value):
    pathlib.Path("value.h").write_text(f"#define V {value}")
def launch(kernel):
    out = cupy.zeros(1, "i4")
    kernel((1,), (1,), (out,))
    return out.item()
def raw(**keywords):
    return launch(cupy.RawKernel(SOURCE, "k", OPTIONS, **keywords))
"""


def test_an_edited_header_that_plain_cupy_misses_is_picked_up(tmp_path):
    def results(value):
        program = f"{PRELUDE}edit({value}); print(raw())"
        both = start(tmp_path / "plain", program, ""), start(tmp_path / "ours", program)
        return [finish(process)[0] for process in both]

    assert results(1) == [1, 1]
    assert results(2) == [1, 2]


def test_results_are_bit_identical_and_cupys_own_headers_raise_no_warning(tmp_path):
    plain, installed, _ = plain_and_installed(tmp_path, PROGRAMS / "cupy_tour.py")
    assert installed == plain
    assert plain[4:6] == [[4, 4], [8, 8]]


def test_the_image_is_cupys_own_and_the_next_process_compiles_nothing(tmp_path):
    program = f"""{PRELUDE}
from identity.runtime import registry
edit(1); raw(); cupy.arange(4.0).sum()
artifacts = [loaded.artifact for loaded in registry.loaded()]
print(json.dumps(sorted({{artifact.origin for artifact in artifacts}})))
ours = next(a.data for a in artifacts if a.name == "k.cu")
identity.uninstall()
options = cupy._core.core.assemble_cupy_compiler_options(OPTIONS) + ("-ftz=true",)
theirs, _ = cupy.cuda.compiler.compile_using_nvrtc(SOURCE, options)
print(json.dumps(ours[:-1] == theirs))  # CuPy takes the last byte for a terminator
"""
    assert run(tmp_path, program) == [["compiled"], True]
    assert run(tmp_path, program) == [["disk"], True]


def test_within_a_process_new_objects_see_an_edit_and_those_in_use_keep_their_state(tmp_path):
    program = f"""{PRELUDE}
def generated():
    more = dict(preamble='#include "value.h"', options=OPTIONS)
    x = cupy.zeros(1, "i4")
    return [
        cupy.ElementwiseKernel("T a", "T b", "b = a + V", **more)(x).item(),
        cupy.ReductionKernel("T v", "T w", "v + V", "a + b", "w = a", "0", **more)(x).item(),
    ]
edit(1)
module = cupy.RawModule(code=SOURCE, options=OPTIONS)
cupy.ndarray(1, "i4", module.get_global("table"))[...] = 100
assert (launch(module.get_function("k")), raw(), generated()) == (101, 101, [1, 1])
edit(2)
assert (raw(), generated()) == (2, [2, 2])
assert launch(module.get_function("k")) == 101
assert launch(cupy.RawModule(code=SOURCE, options=OPTIONS).get_function("k")) == 2

uncovered = cupy._core.raw.RawModule(code=SOURCE, options=OPTIONS)
assert isinstance(uncovered, cupy.RawModule)
cupy.ndarray(1, "i4", uncovered.get_global("table"))[...] = 200
edit(3)
with warnings.catch_warnings(record=True) as caught:
    assert launch(uncovered.get_function("k")) == 202
assert "keep their code" in str(caught[0].message)
"""
    run(tmp_path, program, f"import cupy; {THE_LINE}")


def test_what_is_left_to_cupys_compiler_says_so_and_is_not_stale(tmp_path):
    for value in (1, 2):
        program = f"""{PRELUDE}
edit({value})
with warnings.catch_warnings(record=True) as caught:
    print(raw(backend="nvcc"))
assert "asks for nvcc" in str(caught[0].message)
"""
        assert run(tmp_path, program) == [value]


def test_errors_and_the_header_search_are_cupys(tmp_path):
    program = f"""{PRELUDE}
edit(1)
for kernel in cupy.RawKernel("nonsense", "k"), cupy.RawKernel(SOURCE, "k"):  # the second has no -I
    try:
        kernel.compile()
    except cupy.cuda.compiler.CompileException as error:
        print(json.dumps([error.__context__.__class__.__name__, "value.h" in str(error)]))
"""
    plain, installed, _ = plain_and_installed(tmp_path, program)
    assert installed == plain == [["NVRTCError", False], ["NVRTCError", True]]


def test_a_captured_kernel_is_identified_by_its_artifact(tmp_path):
    program = f"""{PRELUDE}
stream, out = cupy.cuda.Stream(non_blocking=True), cupy.zeros(1, "i4")
for value in (1, 2):
    edit(value)
    kernel = cupy.RawKernel(SOURCE, "k", OPTIONS).kernel
    with identity.graph.capture(stream) as graph:
        kernel((1,), (1,), (out,))
    print(json.dumps(graph.launches.kernels[0].code.digest))
"""
    first, second = run(tmp_path, program)
    assert first != second
