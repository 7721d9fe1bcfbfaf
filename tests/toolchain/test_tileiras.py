import io
import sys

import pytest

import identity
from identity.errors import InputError
from tests.headers.support import tools

ct = pytest.importorskip("cuda.tile")


@ct.kernel
def increment(a, b):
    index = (ct.bid(0),)
    ct.store(b, index=index, tile=ct.load(a, index=index, shape=(16,)) + 1)


@pytest.fixture(scope="module")
def bytecode():
    from cuda.tile import compilation

    tools("tileiras")
    array = compilation.ArrayConstraint(
        ct.float32,
        1,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
    )
    convention = compilation.CallingConvention.cutile_python_v1()
    compilation.export_kernel(
        increment,
        [compilation.KernelSignature([array, array], convention, symbol="increment")],
        output := io.BytesIO(),
        gpu_code="sm_100",
        output_format="tileir_bytecode",
        bytecode_version="13.1",
    )
    return output.getvalue()


def build(source, *options):
    return identity.compile(source, "k.tilebc", "sm_100", options=options, compiler="tileiras")


def test_bytecode_becomes_a_cubin_that_is_cached_and_reproducible(bytecode, monkeypatch):
    first, hit = build(bytecode), build(bytecode)
    monkeypatch.setenv("IDENTITY_NO_CACHE", "1")
    assert (first.findings, hit.origin, hit.data) == ((), "memory", build(bytecode).data)
    assert hit.data.startswith(b"\x7fELF")
    assert b".text.increment" in hit.data


def test_each_setting_has_a_key_and_a_cubin_of_its_own(bytecode):
    settings = [[], ["-O0"], ["--lineinfo"], ["-g", "-O0"], ["--sanitize=memcheck"]]
    artifacts = [build(bytecode, *options) for options in settings]
    assert len({a.key for a in artifacts} - {None}) == len({a.data for a in artifacts}) == 5


def test_newer_bytecode_is_refused_with_both_versions(bytecode):
    with pytest.raises(InputError, match=r"bytecode 13\.99, but tileiras .* accepts 13\.1"):
        build(bytecode[:9] + bytes([99]) + bytecode[10:])


@pytest.fixture
def old_tileiras(tmp_path, monkeypatch):
    """Installs a tileiras with no --list-versions, which fails on kernels of the given minors."""
    real = tools("tileiras").compiler.parts[0].path

    def install(release, failing):
        script = f"""#!{sys.executable} -S
import subprocess, sys
if "--version" in sys.argv:
    sys.exit(print("Cuda compilation tools, release {release}, V{release}.0"))
if "--list-versions" in sys.argv:
    sys.exit(1)
status = subprocess.call([{real!r}, *sys.argv[1:]])
if not status and "-o" in sys.argv:
    source, _, cubin = sys.argv[-3:]
    if open(source, "rb").read()[9] in {failing} and b".text." in open(cubin, "rb").read():
        sys.exit("error: failed to compile Tile IR program")
sys.exit(status)
"""
        (path := tmp_path / "tileiras").write_text(script)
        path.chmod(0o755)
        monkeypatch.setenv("IDENTITY_TILEIRAS", str(path))

    return install


@pytest.mark.parametrize(
    ("release", "failing", "accepted"),
    [("13.1", [], "13.1"), ("13.2", [], "13.1, 13.2"), ("13.2", [2], "13.1")],
)
def test_the_probe_finds_the_versions_that_kernels_compile_in(
    old_tileiras, release, failing, accepted
):
    old_tileiras(release, failing)
    assert tools("tileiras").compiler.version == f"{release}.0 (bytecode {accepted})"


def test_a_failure_of_a_tileiras_that_fails_the_probe_has_the_remedy(old_tileiras, bytecode):
    old_tileiras("13.2", [1, 2])
    assert tools("tileiras").compiler.version == "13.2.0 (bytecode none)"
    with pytest.raises(InputError, match=r"(?s)libnvvm of its own release.*failed to compile"):
        build(bytecode)


def test_a_version_that_the_probe_did_not_pass_is_still_tried(old_tileiras, bytecode):
    old_tileiras("13.1", [])
    tools("tileiras").bytecode_versions = ()
    with pytest.warns(identity.IdentityWarning):  # The stand-in has no ptxas beside it.
        assert build(bytecode).data.startswith(b"\x7fELF")


def test_an_override_of_the_versions_wins(bytecode, monkeypatch):
    monkeypatch.setenv("IDENTITY_TILEIRAS_BYTECODE", "13.2, 13.3")
    with pytest.raises(InputError, match=r"bytecode 13\.1, but .* accepts 13\.2, 13\.3\."):
        build(bytecode)
    monkeypatch.setenv("IDENTITY_TILEIRAS_BYTECODE", "newest")
    with pytest.raises(InputError, match="IDENTITY_TILEIRAS_BYTECODE is 'newest'"):
        build(bytecode)


def test_other_bytes_are_refused_with_the_reason(bytecode):
    with pytest.raises(InputError, match="not Tile IR bytecode"):
        build(b"__global__ void k() {}")
    with pytest.raises(identity.CompileError, match="section"):
        build(bytecode[:100])
