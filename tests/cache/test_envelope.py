import pytest
from hypothesis import given
from hypothesis import strategies as st

from identity.cache import envelope
from identity.cache.envelope import Damaged, Entry, seal, unseal
from identity.errors import StoreError

KEY = "ab" * 32
SEALED = seal(Entry(KEY, "cubin", {"log": "x"}, b"payload"))


OUTPUTS = st.dictionaries(st.text("ab.é\udcff").map("k{}".format), st.binary(), min_size=1)


@given(st.text(st.characters()), st.binary() | OUTPUTS)
def test_what_is_sealed_comes_back(text, payload):
    entry = Entry(KEY, "ptx", {"log": text + "\udcff"}, payload)
    assert unseal(seal(entry), KEY) == entry


@pytest.mark.parametrize("payload", [{}, {"../up": b""}, {"a": "text"}, {b"a": b""}, {"": b""}])
def test_outputs_that_could_not_have_been_built_are_damage(payload):
    with pytest.raises(Damaged, match="cannot be read"):
        unseal(seal(Entry(KEY, "cubin", None, payload)), KEY)


def test_every_cut_and_every_flipped_bit_is_noticed():
    cuts = [SEALED[:length] for length in range(len(SEALED))]
    number = int.from_bytes(SEALED)
    flips = [(number ^ 1 << bit).to_bytes(len(SEALED)) for bit in range(8 * len(SEALED))]
    for data in [*cuts, *flips, SEALED + b"\0", SEALED * 2]:
        with pytest.raises(Damaged):
            unseal(data, KEY)


def test_a_whole_entry_under_another_key_is_refused():
    with pytest.raises(Damaged, match="another key"):
        unseal(SEALED, "cd" * 32)


def test_a_later_format_is_not_guessed_at(monkeypatch):
    monkeypatch.setattr(envelope, "VERSIONS", (0,))
    with pytest.raises(Damaged, match="format version 1"):
        unseal(SEALED, KEY)


def test_the_size_limit_holds(monkeypatch):
    monkeypatch.setattr(envelope, "MAX_BYTES", 1 << 20)
    with pytest.raises(StoreError, match="limit of 1 MiB"):
        seal(Entry(KEY, "cubin", None, bytes(1 << 20)))
