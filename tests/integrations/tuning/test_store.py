"""Triton's kernels in the store, with the real Triton and its real ptxas."""

import json
import shutil
import stat
from importlib.util import find_spec
from pathlib import Path

import pytest

from identity import audit
from tests.integrations.support import PROGRAMS, THE_LINE
from tests.integrations.tuning.support import (
    PTXAS,
    Ended,
    Machine,
    counting_ptxas,
    lines_of,
    needs_triton,
    real_ptxas,
)

pytestmark = needs_triton

CFG = """
import os, triton
import values

@triton.constexpr_function
def scale():
    return {}
"""


def machine_in(folder, scale="values.SCALE", line=THE_LINE, **variables):
    machine = Machine(folder, PYTHONPYCACHEPREFIX="", **variables)
    (folder / "__pycache__").touch()  # Python would miss an edit within one second.
    (folder / "kernel.py").write_text(f"{line}\n{(PROGRAMS / 'triton_kernel.py').read_text()}")
    (folder / "cfg.py").write_text(CFG.format(scale))
    (folder / "values.py").write_text("SCALE = 2.0")
    return machine


def build(machine, *sizes, **variables):
    return machine.python("kernel.py", *sizes, **variables).result


def hits(machine, *sizes, **variables):
    return [kernel["hit"] for kernel in build(machine, *sizes, **variables)]


@pytest.fixture
def machine(tmp_path):
    return machine_in(tmp_path)


def test_the_cubin_is_tritons_own_and_a_second_process_is_served(machine):
    (cold,), (warm,) = build(machine), build(machine)
    assert not cold["hit"] and warm == cold | {"hit": True}
    program = machine.folder / "kernel.py"
    program.write_text(program.read_text().replace(THE_LINE, "#" * len(THE_LINE)))
    # The line table has the size and the time of the source file.
    plain = build(machine, TRITON_DISABLE_LINE_INFO="1")
    program.write_text(program.read_text().replace("#" * len(THE_LINE), THE_LINE))
    assert build(machine, TRITON_DISABLE_LINE_INFO="1") == plain


def test_an_edit_to_another_modules_value_takes_effect_and_is_explained(machine):
    build(machine, 128, 256)
    (machine.folder / "values.py").write_text("SCALE = 3.0")
    refused = machine.python("kernel.py", IDENTITY_FAIL_ON_MISS="1").errors
    assert "CacheMissError" in refused and "scale reads values.SCALE 2.0 -> 3.0" in refused
    assert [kernel["scale"] for kernel in build(machine, 128, 256)] == [3.0, 3.0]
    assert machine.identity("cache", "explain", "total").output.endswith(
        "because:\n  scale reads values.SCALE 2.0 -> 3.0\n"
    )
    (told,) = machine.identity("cache", "explain", "kernel.py", "--json").printed["kernels"]
    assert told["name"] == "total"
    assert "has no Triton kernel" in machine.identity("cache", "explain", "values.py").errors

    (machine.folder / "values.py").write_text("SCALE = 2.0")
    assert [(k["scale"], k["hit"]) for k in build(machine)] == [(2.0, True)]


def test_damaged_files_are_replaced_and_never_loaded(machine):
    expected = [kernel | {"hit": True} for kernel in build(machine, 128, 256)]
    folder = machine.folder / "triton"
    before = {path: path.read_bytes() for path in folder.rglob("total.*")}
    assert {stat.S_IMODE(path.stat().st_mode) for path in before} == {0o600}
    first, second = folder.rglob("*.cubin")
    first.write_bytes(before[second]), second.write_bytes(b"")
    first.with_suffix(".json").write_text("{")
    second.with_suffix(".ttir").unlink()
    assert build(machine, 128, 256) == expected
    assert {path: path.read_bytes() for path in folder.rglob("total.*")} == before

    entry = next((machine.folder / "store").glob("*.artifact"))
    entry.write_bytes(entry.read_bytes()[:-1])
    assert sorted(hits(machine, 128, 256)) == [False, True]


def test_a_folder_of_tritons_that_cannot_be_used_does_no_harm(machine):
    (machine.folder / "triton").write_text("a file")
    (scratch := machine.folder / "tmp").mkdir()
    assert hits(machine, TMPDIR=str(scratch)) + hits(machine, TMPDIR=str(scratch)) == [False, True]
    assert list(scratch.iterdir()) == []


def test_ptxas_and_libdevice_count_by_content_and_not_by_path(machine):
    own = Path(find_spec("triton").origin).parent / "backends" / "nvidia"
    ptxas, libdevice = machine.folder / "ptxas", machine.folder / "libdevice.bc"
    shutil.copy(real_ptxas(), ptxas), shutil.copy(own / "lib" / "libdevice.10.bc", libdevice)
    copies = {**dict.fromkeys(PTXAS, str(ptxas)), "TRITON_LIBDEVICE_PATH": str(libdevice)}
    assert hits(machine) + hits(machine, **copies) == [False, True]
    for tool in ptxas, libdevice:
        with tool.open("ab") as file:
            file.write(b"\0" * 4)
        assert hits(machine, **copies) == [False]
        assert f"\n  {tool.stem} " in machine.identity("cache", "explain", "total").output


def test_a_knob_that_is_not_in_the_environment_counts(machine):
    build(machine)
    program = machine.folder / "kernel.py"
    knob = (
        "hits = []; triton.knobs.propagate_env = False; triton.knobs.language.fp32_default = 'ieee'"
    )
    program.write_text(program.read_text().replace("hits = []", knob))
    assert hits(machine) == [False]


def test_eight_cold_processes_compile_each_kernel_once(machine):
    log = machine.folder / "compiles"
    variables = counting_ptxas(log)
    started = [machine.start("kernel.py", 128, 256, **variables) for _ in range(8)]
    cubins = {kernel["cubin"] for process in started for kernel in Ended(process).result}
    assert len(cubins) == len(lines_of(log)) == 2


def test_a_moved_environment_hits_through_the_remote_and_through_a_bundle(tmp_path):
    pytest.importorskip("fsspec")
    alice, bob, carol = (machine_in(tmp_path / name) for name in ("alice", "bob", "carol"))
    alice.identity("keygen", "key")
    key, remote = alice.folder / "key", {"IDENTITY_REMOTE": f"file://{tmp_path}/remote"}
    (built,) = build(alice, **remote, IDENTITY_SIGNING_KEY=str(key))

    original = Path(find_spec("triton").origin).parent
    shutil.copytree(original, bob.folder / "triton-moved" / "triton", copy_function=_link_if_big)
    moved = f"{bob.folder}/triton-moved:{bob.variables['PYTHONPATH']}"
    served = build(bob, **remote, IDENTITY_TRUSTED_KEYS=f"{key}.pub", PYTHONPATH=moved)
    assert served == [built | {"hit": True}] and bob.stats()["hits"]["remote"] == 1

    alice.identity("cache", "export", "bundle", "--key", key, "--arch", "sm_90")
    carol.identity("cache", "import", alice.folder / "bundle", "--trust", f"{key}.pub")
    assert build(carol, IDENTITY_FAIL_ON_MISS="1") == served


def _link_if_big(source, copy):
    big = Path(source).stat().st_size > 1 << 20
    Path(copy).symlink_to(source) if big else shutil.copy(source, copy)


def test_an_evicted_kernel_is_compiled_although_its_files_are_left(machine):
    build(machine)
    assert "Removed 1 entry" in machine.identity("cache", "prune", "--max-size", "1").output
    assert hits(machine) == [False]


def test_what_cannot_be_bounded_is_compiled_with_a_finding(tmp_path):
    machine = machine_in(tmp_path, scale="float(values.read())")
    (tmp_path / "values.py").write_text(
        "import os, triton\n@triton.constexpr_function\ndef read():\n    return os.environ['SCALE']"
    )
    first = machine.python("kernel.py", SCALE="2")
    assert "cfg.scale, scale reads values.read, read reads os.environ" in first.errors
    second = machine.run("report.json", "kernel.py", SCALE="3")
    assert [ended.printed[0]["scale"] for ended in (first, second)] == [2.0, 3.0]
    assert "triton-unbounded" in {f.code for f in audit.read(tmp_path / "report.json").findings}
    stats = machine.stats()
    assert (stats["entries"], stats["uncached"]) == (0, {"triton-unbounded": 2})
    assert "UncacheableError" in machine.run("r.json", "--strict", "kernel.py", SCALE="2").errors


def test_a_value_that_changes_during_the_compile_is_not_stored(tmp_path):
    machine = machine_in(tmp_path, scale="[values.SCALES][0].pop()")
    (tmp_path / "values.py").write_text("SCALES = [2.0, 3.0]")
    assert build(machine)[0]["scale"] == 3.0 and machine.stats()["entries"] == 0


def test_an_error_is_tritons_own(machine):
    errors = machine.python("kernel.py", 100).errors
    assert "CompilationError" in errors and "power of 2" in errors and "Identity" not in errors


def test_a_release_that_is_not_recognised_keeps_its_own_cache(tmp_path):
    line = f"import triton; triton.__version__ = '4.0.0'; {THE_LINE}"
    machine = machine_in(tmp_path, line=line)
    ended = machine.python("kernel.py", 128)
    assert "triton 4.0.0 is not recognised, and is left alone" in ended.errors
    assert ended.printed[0]["scale"] == 2.0 and machine.stats()["entries"] == 0


def test_uninstall_gives_triton_its_own_cache_back(tmp_path):
    line = f"{THE_LINE}; import triton; identity.uninstall()"
    line += "; assert not hasattr(triton.runtime.Autotuner, 'cache_results')"
    machine = machine_in(tmp_path, line=line)
    assert hits(machine) + hits(machine) == [False, True] and machine.stats()["entries"] == 0


LAUNCHER = f"""{THE_LINE}
from triton.runtime.build import compile_module_from_src
source = '''#include <Python.h>
static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "__triton_launcher", "7"}};
PyMODINIT_FUNC PyInit___triton_launcher(void) {{ return PyModule_Create(&module); }}'''
print(compile_module_from_src(source, "__triton_launcher").__doc__)
"""


def test_a_launcher_is_built_once_and_a_damaged_one_is_replaced(machine):
    assert machine.python("-c", LAUNCHER).result == 7
    (module,) = (machine.folder / "triton").rglob("*.so")
    module.write_bytes(module.read_bytes()[:4200])  # Loading this would be a bus error.
    assert machine.python("-c", LAUNCHER, CC="false").result == 7
    listed = json.loads(machine.identity("cache", "list", "--json").output)["entries"]
    assert [entry["name"] for entry in listed] == ["__triton_launcher"]


def test_an_image_with_tritons_cache_filled_needs_no_c_compiler(machine):
    machine.python("-c", LAUNCHER.replace(THE_LINE, ""))
    ended = machine.python("-c", LAUNCHER, CC="false")
    assert ended.printed == 7 and "loaded unchecked" in ended.errors


SWAPPING = """
import os, shutil, tempfile
from triton.runtime import build
load = build._load_module_from_path

def swap_and_load(name, path):
    assert os.path.dirname(tempfile.mkdtemp()) == os.environ["TMPDIR"]
    with build.tempfile.TemporaryDirectory() as folder:
        assert folder.startswith("/proc/")
    os.rename("triton", "moved")
    shutil.copytree("moved", "triton", copy_function=lambda _, copy: open(copy, "w").close())
    return load(name, path)

build._load_module_from_path = swap_and_load
"""


def test_a_launcher_is_ours_although_its_folder_is_replaced_before_the_load(machine):
    machine.folder.chmod(0o2777)
    program = LAUNCHER.replace(THE_LINE, THE_LINE + SWAPPING)
    assert machine.python("-c", program, TMPDIR=str(machine.folder)).result == 7
