"""The stub driver, as the loader really finds it."""

import subprocess
from pathlib import Path

import pytest

from identity.audit.collect import process, stubs
from tests.audit.support import codes, run_apart
from tests.support import finish, start


def libcuda(path, body="return 34;", *options):
    Path(path).parent.mkdir(exist_ok=True)
    names = ("cuInit", "cuGetProcAddress_v2")
    code = "".join(f"int {name}(int flags) {{ {body} }}" for name in names)
    command = ["gcc", "-shared", "-fPIC", *options, "-xc", "-", "-o", path]
    subprocess.run(command, input=code, text=True, check=True)
    return Path(path).resolve()


@pytest.mark.parametrize(
    ("body", "option", "expected"),
    [
        ("return 34;", "-O0", True),
        ("return 34;", "-O2", True),
        ("return 100;", "-O2", False),
        ("int real(int); return real(34);", "-O2", False),
    ],
)
def test_a_stub_is_known_by_its_code_and_not_by_its_folder(workdir, body, option, expected):
    content = libcuda("stubs/libcuda.so.1", body, option).read_bytes()
    assert stubs.is_stub(content) is expected
    assert not stubs.is_stub(content[: len(content) // 2])


def test_a_renamed_stub_is_found_in_a_job_even_after_it_ended(workdir):
    path = libcuda("lib/placeholder.so")
    job = start(
        "import ctypes; ctypes.CDLL(sys.argv[1]); print(flush=True); sys.stdin.read()", path
    )
    job.stdout.readline()
    seen = process.other(job.pid)
    assert stubs.mapped_by(seen) == (str(path),)
    finish(job)
    assert stubs.mapped_by(seen) == (str(path),)


def test_a_stub_that_the_loader_finds_first_is_an_error(workdir, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libcuda("lib/libcuda.so.1").parent))
    assert codes(run_apart("audit", status=1)) == ["driver-stub"]
    inside = start("import identity.audit; print(identity.audit.report().findings[0].code)")
    assert finish(inside) == "driver-stub"
