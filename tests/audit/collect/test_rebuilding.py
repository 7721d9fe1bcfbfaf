import attrs
import pytest

from identity import toolchain
from identity.cache.local import lookup, store
from identity.errors import ToolchainError
from identity.files import FileHashes
from tests.audit.support import codes, run
from tests.support import KERNEL, REPO, build, forget, write

pytestmark = pytest.mark.usefixtures("workdir")


def rebuild(*arguments, status):
    report = run("audit", "--rebuild", "--arch", "sm_90", *arguments, "--json", status=status)
    messages = [f["message"] for f in report["findings"] if f["code"] == "not-reproducible"]
    return report, [message.partition("changes with the ")[2] for message in messages]


def test_clean_sources_are_reproduced_wherever_their_headers_lie(workdir, monkeypatch):
    includes = '#include "../up.h"\n#include <a.h>\n#include <b.h>\n#define V (UP + A + B)'
    headers = {"up.h": "#define UP 1", "rel/a.h": "#define A 2", "abs/b.h": "#define B 3"}
    write({"src/k.cu": includes + KERNEL, "other.cu": "#define V 1" + KERNEL, **headers})
    monkeypatch.chdir("src")
    report, _ = rebuild("k.cu", workdir / "other.cu", "-I../rel", "-I", workdir / "abs", status=0)
    assert [source["reproduced"] for source in report["sources"]] == [True, True]


@pytest.mark.parametrize(
    ("value", "options", "variation"),
    [
        ("__TIME__[7] + 10 * __TIME__[6]", (), "time"),
        ("__DATE__[5]", (), "time zone"),
        ("1", ("--option=-lineinfo",), "directory"),
    ],
)
def test_the_variation_that_changed_the_bytes_is_named(value, options, variation):
    write({"k.cu": f"#define V {value}" + KERNEL})
    report, variations = rebuild("k.cu", *options, status=1)
    assert (variations, report["sources"][0]["reproduced"]) == ([variation], False)


def test_nvcc_is_moved_to_another_time_zone_too(lean_nvcc):
    try:
        toolchain.select("nvcc", FileHashes())
    except ToolchainError:
        pytest.skip("needs nvcc")
    write({"k.cu": "#define V __DATE__[5]" + KERNEL})
    assert rebuild("k.cu", "--compiler", "nvcc", status=1)[1] == ["time zone"]


def test_a_cached_artifact_that_its_source_does_not_give_is_exposed():
    write({"kernel.cu": "#define V 1" + KERNEL})
    wrong = attrs.evolve(build("#define V 1"), data=build("#define V 2").data)
    lookup.save(store.current(), wrong)
    forget()
    report, _ = rebuild("kernel.cu", "--kind", "ptx", status=1)
    assert codes(report) == ["artifact-mismatch"]


def test_a_rebuild_that_gives_no_answer_proves_nothing(monkeypatch):
    write({"k.cu": "#define V 1" + KERNEL})
    monkeypatch.setenv("IDENTITY_REBUILD_TIMEOUT", "0.001")
    report, _ = rebuild("k.cu", status=1)
    assert (codes(report), report["sources"][0]["reproduced"]) == (["rebuild-failed"], False)


def test_below_the_base_folder_line_information_is_reproduced(workdir, monkeypatch):
    write({"k.cu": "#define V 1" + KERNEL})
    monkeypatch.setenv("IDENTITY_BASE_DIR", str(workdir))
    report, _ = rebuild(workdir / "k.cu", "--option=-lineinfo", status=0)
    assert report["sources"][0]["reproduced"]


@pytest.mark.slow
def test_an_include_folder_outside_the_base_folder_is_moved_too(workdir, monkeypatch):
    header = "__device__ int far(int x) { return x * x; }\n#define V far(threadIdx.x)"
    write({"base/k.cu": "#include <far.h>" + KERNEL, "outside/far.h": header})
    monkeypatch.chdir("base")
    monkeypatch.setenv("IDENTITY_BASE_DIR", str(workdir / "base"))
    _, variations = rebuild("k.cu", "-I", workdir / "outside", "--option=-lineinfo", status=1)
    assert variations == ["directory"]


def test_a_header_that_nvrtc_reads_and_the_analyser_overlooks_is_an_error(workdir, monkeypatch):
    if toolchain.select("nvrtc", FileHashes()).library.release < (13, 0):
        pytest.skip("this NVRTC does not list what it read")
    fault = "from identity.headers.analyser import Analyser\nAnalyser.run = lambda *_, **__: None"
    write({"k.cu": '#include "v.h"' + KERNEL, "v.h": "#define V 1", "site/sitecustomize.py": fault})
    monkeypatch.setenv("PYTHONPATH", f"{workdir}/site:{REPO}")
    assert "manifest-incomplete" in codes(rebuild("k.cu", status=1)[0])
