import pytest

from identity.cache.envelope import Damaged
from tests.cache import fuzz

# As msgpack. Put in the right place, each once raised something other than Damaged.
FOUND = {
    "bytes for a name": b"\xc4\x01k",
    "a lone surrogate in a path": b"\xa50:\xed\xa0\x80",
    "a NUL in a path": b"\xa40:v\0",
    "deep nesting": b"\x91" * 1010 + b"\x00",
}
OTHERS = {
    "no such root": b"\xa59:v.h",
    "negative": b"\xff",
    "huge": b"\xcf" + b"\xff" * 8,
    "a list that claims four billion items": b"\xdd\xff\xff\xff\xff",
    "a timestamp": b"\xd6\xff\0\0\0\0",
    "nil": b"\xc0",
}


@pytest.mark.parametrize("value", (FOUND | OTHERS).values(), ids=FOUND | OTHERS)
def test_a_good_checksum_and_signature_over_nonsense_give_a_refusal_or_an_entry(value):
    for place in range(128):
        fuzz.try_envelope(bytes([place]) + value)
        fuzz.try_bundle(bytes([place]) + value)


def test_the_fuzzers_own_bundles_get_past_the_signature():
    (artifact,) = fuzz.read(fuzz.bundled(fuzz.grafted(b"\xff")))
    assert artifact.name == "kernel.cu"
    assert fuzz.grafted(b"\x7f\xc1") == fuzz.grafted(b"\xff")  # 128 places are all of them


def test_every_cut_and_every_changed_byte_of_a_bundle_is_noticed():
    whole = fuzz.SAMPLE
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            with pytest.raises(Damaged):
                fuzz.read(data)
