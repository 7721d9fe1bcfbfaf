"""An entry with several named outputs is stored, shared and evicted as a whole."""

from pathlib import Path

import pytest

from identity import InputError
from identity.cache import get_or_build
from identity.cache.local import maintenance, store
from identity.cache.shared import bundles
from tests.support import forget

OUTPUTS = {"k.o": b"object", "k.d": b"k.o: k.cu", "empty": b""}


def built(outputs=OUTPUTS, record="k"):
    return get_or_build({"source": record}, lambda: outputs)


def served(origin):
    artifact = get_or_build({"source": "k"}, pytest.fail)
    assert (artifact.origin, artifact.data) == (origin, b"object")
    assert list(artifact.outputs.items()) == list(OUTPUTS.items())
    return artifact


def test_outputs_come_back_in_order_from_memory_and_from_disk():
    first = built({name: bytearray(data) for name, data in OUTPUTS.items()})
    assert served("memory").digest == first.digest
    forget()
    assert served("disk").digest == first.digest
    assert [entry.bytes for entry in maintenance.listing(store.current())] == [15]
    with pytest.raises(TypeError):
        first.outputs["k.d"] = b"for the next caller"


def test_outputs_travel_through_the_remote(fleet, monkeypatch):
    monkeypatch.setenv("IDENTITY_REMOTE", str(fleet.folder / "remote"))
    built()
    fleet.new_machine()
    served("remote")
    forget()
    served("disk")


def test_outputs_travel_in_a_bundle_beside_plain_entries(fleet):
    built(), built(b"plain", "other")
    bundles.export(store.current(), Path("k.bundle"))
    fleet.new_machine()
    bundles.import_(store.current(), Path("k.bundle"))
    served("disk")
    plain = get_or_build({"source": "other"}, pytest.fail)
    assert (plain.data, plain.outputs) == (b"plain", {})


def test_damage_to_one_output_is_a_miss_for_all(store_dir):
    path = store_dir / f"{built().key}.artifact"
    path.write_bytes(path.read_bytes().replace(b"k.o: k.cu", b"k.o: j.cu"))
    forget()
    assert built().origin == "compiled"
    forget()
    served("disk")


def test_the_digest_covers_every_name_and_byte():
    variants = [b"ab", {"a": b"ab"}, {"b": b"ab"}, {"a": b"a", "b": b"b"}, {"b": b"b", "a": b"a"}]
    variants += [{"a": b"a", "b": b"c"}, {"a": b"ab", "b": b""}]
    assert len({built(each, number).digest for number, each in enumerate(variants)}) == 7


def test_every_output_counts_towards_the_memory_limit(monkeypatch):
    monkeypatch.setenv("IDENTITY_MEMORY_SIZE", "1M")
    outputs = {"small": b"x", "large": bytes(2 << 20)}
    assert [built(outputs).origin for _ in range(2)] == ["compiled", "disk"]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({}, "there is no output"),
        ({"../k.o": b""}, "not a plain file name"),
        ({1: b""}, "not a plain file name"),
        ({"k.d": "text"}, "'k.d' is a str, not bytes"),
        ([b""], "returned a list"),
    ],
)
def test_outputs_that_cannot_be_stored_are_named_and_nothing_is_stored(outputs, message):
    with pytest.raises(InputError, match=message):
        built(outputs)
    assert maintenance.listing(store.current()) == []
