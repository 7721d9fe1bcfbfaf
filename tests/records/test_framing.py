import enum
import hashlib
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from identity.errors import InputError
from identity.records import diff, digest, incidental, record


@record("test.pair")
class Pair:
    left: Any
    right: Any = None
    note: str = incidental(default="")


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(0, 2)
    | st.sampled_from([0.0, -0.0, 1.0, "", "1", b"", b"1"]),
    lambda inner: (
        st.lists(inner, max_size=2).map(tuple)
        | st.dictionaries(st.sampled_from(["", "a"]), inner).map(lambda d: dict(sorted(d.items())))
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=4,
)


def test_the_framing_is_as_documented():
    framed = (
        b"\x09\0\0\0\0\0\0\0test.pair"
        b"\x04\0\0\0\0\0\0\0left\x01s\x02\0\0\0\0\0\0\0\xc3\xa9"
        b"\x05\0\0\0\0\0\0\0right\x00"
    )
    assert digest(Pair("é")) == hashlib.sha256(framed).hexdigest()


def test_the_digest_of_every_type_is_pinned():
    everything = Pair((None, True, -7, 0.5, "x", b"y"), {"b": Pair(1), "a": []})
    assert digest(everything) == "991080ce831984815feee707fc2a37b3bf69ebf1d761e3c8acfed31b94a122a4"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (Pair("ab", "c"), Pair("a", "bc")),
        (Pair(None), Pair("")),
        (Pair(None), Pair(())),
        (Pair(()), Pair({})),
        (Pair(("a", "b")), Pair((("a",), "b"))),
        (Pair(1), Pair(True)),
        (Pair(1), Pair(1.0)),
        (Pair(1), Pair("1")),
        (Pair("1"), Pair(b"1")),
        (Pair(0.0), Pair(-0.0)),
        (Pair({"a": None}), Pair({})),
        (Pair("\udcc3\udca9"), Pair("é")),
    ],
)
def test_near_twins_differ(a, b):
    assert digest(a) != digest(b)
    assert diff(a, b)


@given(values, values)
def test_digests_and_diffs_agree_on_what_is_the_same(a, b):
    same = repr(a) == repr(b)
    assert (digest(Pair(a)) == digest(Pair(b))) == same
    assert (not diff(Pair(a), Pair(b))) == same


def test_the_domain_keeps_like_records_apart():
    @record("test.other")
    class Other:
        left: Any
        right: Any = None

    assert digest(Other(1)) != digest(Pair(1))


def test_incidental_fields_mapping_order_and_enum_wrappers_do_not_count():
    one = enum.Enum("Number", "ONE").ONE
    assert digest(Pair({"a": 1, "b": 2}, 1, "x")) == digest(Pair({"b": 2, "a": 1}, one, "y"))


@pytest.mark.parametrize("value", [{1, 2}, object(), {1: 2}, type("Undeclared", (Pair,), {})(1)])
def test_a_value_without_a_framing_is_refused(value):
    with pytest.raises(InputError, match="cannot be part of an identity"):
        digest(Pair(value))
