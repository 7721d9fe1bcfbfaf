"""The code that a job ran: its extensions, and its own Python."""

import shutil
import subprocess
from pathlib import Path

import pytest

from identity import audit
from tests.audit.running.support import RUN, differences, modules, report_of
from tests.audit.support import extension, run
from tests.support import write

pytestmark = pytest.mark.usefixtures("workdir")

LOAD = "import ctypes; ctypes.CDLL('./myext.so')"


def test_one_project_in_two_folders_is_the_same_until_a_module_is_edited():
    def report(folder, text):
        write({f"{folder}/model/__init__.py": "", f"{folder}/model/layers.py": text})
        variables = {"HOME": str(Path(folder).absolute()), "TRITON_CACHE_DIR": folder}
        return report_of("import attrs, json, model.layers", folder=folder, **variables)

    alice, bob, edited = report("alice", "N = 1"), report("bob", "N = 1"), report("c", "N = 2")
    assert modules(alice.runtime) == ["__main__", "model", "model.layers"]
    assert alice.digest == bob.digest
    assert differences(alice, edited) == ["code model.layers (layers.py)"]
    said = " ".join(run("diff", "alice/report.json", "bob/report.json").split())
    compared, _, left = said.partition("These were not compared: ")
    assert "the project's code" in compared and left.startswith("the results themselves")


@pytest.mark.parametrize(
    "script",
    [
        "import runpy; runpy.run_path('lib/tool.py', run_name='__main__')",
        "import cProfile, sys; sys.argv[1:] = '-o', 'profile', 'lib/tool.py'; cProfile.main()",
        "import sys; sys.path.insert(0, 'lib.zip'); import tool",
    ],
    ids=["runpy", "profiler", "zip"],
)
def test_an_edit_is_a_difference_however_the_file_is_run(script):
    def report(text):
        write({"lib/tool.py": text})
        shutil.make_archive("lib", "zip", "lib")
        return report_of(script)

    assert differences(report("N = 1"), report("N = 2")) == ["code tool (tool.py)"]


def test_a_script_on_stdin_is_unknown():
    subprocess.run([*RUN, "-o", "r.json", "-"], input=b"pass", check=True)
    assert "unknown" in run("diff", "r.json", "r.json", status=1)


def test_a_variable_that_was_unset_for_a_while_is_a_difference():
    script = "import os; name = 'NCCL_ALGO'; os.environ[name] = os.environ.pop(name)"
    assert report_of(script, NCCL_ALGO="Ring").runtime.live.history == {"NCCL_ALGO": ("not set",)}


def test_a_file_is_recorded_as_it_ran_and_not_as_it_was_left():
    script = "import sys, model; open('model.py', 'w').write(sys.argv[1]); open(__file__, 'w')"
    reports = []
    for later in "N = 2", "N = 3":
        write({"model.py": "N = 1"})
        reports.append(report_of(script, later))
    assert differences(*reports) == []
    assert differences(reports[0], report_of(f"{script}  # edited", "")) == [
        "code job.py (the script)",
        "code model (model.py)",
    ]


def test_a_variable_that_was_changed_back_is_a_difference():
    script = "import os, sys\nfor value in sys.argv[1:]: os.environ['NCCL_ALGO'] = value"
    plain, back = report_of(script, "Ring", "Ring"), report_of(script, "Ring", "Tree", "Ring")
    assert differences(plain, back) == ["setting NCCL_ALGO, earlier in the run"]


def test_rules_add_a_sites_own_variables():
    write({"rules.toml": 'variables = ["SITE_*", "!NCCL_NET"]'})
    variables = {"SITE_MODE": "fast", "SITE_TOKEN": "hunter2", "NCCL_NET": "IB"}
    ruled = report_of("", options=["--rules", "rules.toml"], **variables)
    assert {*variables} & {*ruled.runtime.environment} == {"SITE_MODE"}
    changes = audit.compare(ruled, report_of("", **variables))
    assert {(c.subject, c.matters, c.recorded) for c in changes} == {
        ("SITE_MODE", False, False),
        ("NCCL_NET", False, False),
    }


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_extension_differs_when_its_code_does_and_not_when_it_is_only_built_again():
    def report(factor):
        write({"k.cu": f"__global__ void scale(float* o) {{ *o *= {factor}; }}"})
        Path("myext.so").unlink(missing_ok=True)
        subprocess.run(
            ["nvcc", "-shared", "-Xcompiler", "-fPIC", "k.cu", "-o", "myext.so"], check=True
        )
        return report_of(LOAD)

    first, again, edited = map(report, (2, 2, 3))
    assert differences(first, again) == []
    assert differences(first, edited) == ["library myext"]


def test_an_extension_is_named_as_it_is_imported_and_one_without_device_code_is_left_out():
    write({"ops/__init__.py": ""})
    extension("ops/_C.abi3.so", 2), extension("libplain.so", 2, section=".rodata.plain")
    report = report_of("import ctypes; ctypes.CDLL('ops/_C.abi3.so'); ctypes.CDLL('./libplain.so')")
    assert [library.name for library in report.runtime.libraries] == ["ops._C"]


def test_a_short_job_that_compiles_has_its_report_and_can_make_its_own_at_exit():
    script = """
    import atexit, identity
    atexit.register(lambda: identity.audit.write(identity.audit.report(), "own.json"))
    identity.compile("__global__ void k() {}", arch="sm_90")
    """
    report = report_of(script)
    assert "libnvrtc" in [library.name for library in report.runtime.libraries]
    assert differences(report, audit.read("own.json")) == []
