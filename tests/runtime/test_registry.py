"""The guard, the audit and `agree` get their answers about loaded code from one place."""

import pytest

import identity
from identity import audit
from identity.audit.ranks import facts
from identity.cuda.cubins import identity_of
from identity.cuda.nodes import Function
from identity.libraries import Binary
from identity.runtime import registry
from identity.runtime.registry import Loaded, Loader
from tests.support import REPO, build

LIBRARY = Binary("libtorch_cuda", "aa")


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setattr(registry, "_served", set())
    monkeypatch.setattr(registry, "_loads", {})


def test_what_a_loader_adds_is_seen_by_the_guard_the_audit_and_the_ranks():
    artifact, function = build(name="added.cu"), Function(1, 7, "k")
    for module in 7, 8:  # as on two devices
        registry.add(module, Loaded(Loader.IDENTITY, artifact.identity, artifact))
    assert registry.identify([function]) == {function: artifact.identity}
    assert [source.artifact for source in audit.report().built] == [artifact.digest]
    assert (
        dict(facts.of_this_process(False, None))["artifact added.cu"].shown == artifact.digest[:12]
    )
    registry.forget(Loader.IDENTITY)
    assert (registry.identify([function]), audit.report().built) == ({function: None}, ())


def test_a_handle_that_is_given_out_again_has_the_new_code_or_none():
    function, old, new = (
        Function(1, 7, "k"),
        *(build(f"#define V {v}", kind="cubin").data for v in "12"),
    )
    for cubin, code in (
        (old, identity_of(old)),
        (new, identity_of(new)),
        (new[:99], None),
        (None, None),
    ):
        registry.add((1, "k"), Loaded(Loader.TRITON, cubin))
        assert registry.identify([function]) == {function: code}
    assert registry.identify([other := Function(1, 7, "other")]) == {other: None}


def test_libraries_are_searched_once_and_only_for_what_no_loader_knows(monkeypatch):
    known, found, lost = (Function(number, 0, f"k{number}") for number in range(3))
    registry.add((0, "k0"), Loaded(Loader.TRITON, None))
    asked = []

    def search(symbols):
        asked.append(symbols)
        return {"k0": LIBRARY, "k1": LIBRARY, "k2": None}

    monkeypatch.setattr(registry, "search", search)
    for _ in range(2):
        assert registry.identify([known, found, lost]) == {known: None, found: LIBRARY, lost: None}
    assert asked == [["k1", "k2"]]


def test_a_search_that_fails_is_tried_again(monkeypatch):
    function, answers = Function(1, 0, "k"), [{"k": LIBRARY}]
    monkeypatch.setattr(registry, "search", lambda _: open("/no/such/library"))  # noqa: SIM115
    assert registry.identify([function]) == {function: None}
    monkeypatch.setattr(registry, "search", lambda _: answers.pop())
    assert registry.identify([function]) == {function: LIBRARY}


def test_uninstall_forgets_what_the_integrations_knew_and_keeps_our_own():
    identity.install()
    registry.add(7, ours := Loaded(Loader.IDENTITY, LIBRARY))
    registry.identify([Function(1, 0, "a_kernel_that_no_library_has_at_all")])
    assert len(registry.loaded()) == 2
    identity.uninstall()
    assert registry.loaded() == [ours]


def test_every_kernel_that_was_loaded_is_listed_once_and_digested_once(monkeypatch):
    alice, bob, edited = (
        (REPO / f"fixtures/cubins/triton-3.6-sm_90-{name}.cubin").read_bytes()
        for name in ("alice", "bob", "condition")
    )
    for code in alice, bob, alice, edited, edited[:99], None:
        registry.add_kernel(Loader.TRITON, "k", code, variant="v")
    registry.add_kernel(Loader.INDUCTOR, "k", alice, tuned=True)
    registry.add_kernel(Loader.CUPY, "k.ptx", "ab")
    registry.forget(Loader.TRITON)
    expected = [
        ("triton", "k", first := identity_of(alice).digest, False, "v"),
        ("triton", "k", identity_of(edited).digest, False, "v"),
        ("triton", "k", None, False, "v"),
        ("inductor", "k", first, True, first),
        ("cupy", "k.ptx", "ab", False, "ab"),
    ]
    assert registry.kernels() == expected
    monkeypatch.delattr(registry, "_digest")
    registry.add_kernel(Loader.TRITON, "k", alice, variant="v")
    assert registry.kernels() == expected


def test_the_revision_grows_with_each_change_and_only_then():
    def grows(change, *arguments):
        before = registry.revision()
        change(*arguments)
        return registry.revision() > before

    assert grows(registry.add, 7, Loaded(Loader.IDENTITY, LIBRARY))
    assert grows(registry.remove, 7) and not grows(registry.remove, 7)
    load = Loader.NUMBA, "k", b"cubin"
    assert grows(registry.add_kernel, *load) and not grows(registry.add_kernel, *load)
    assert not grows(registry.kernels)
