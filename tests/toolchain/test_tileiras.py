import io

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


def test_the_probe_agrees_with_the_list():
    tileiras = tools("tileiras")
    assert tileiras._probed() == tileiras.bytecode_versions
    assert "bytecode 13.1" in tileiras.compiler.version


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
