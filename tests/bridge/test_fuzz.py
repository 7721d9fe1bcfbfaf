"""The fuzzer's targets, on inputs that reach past the first check."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bridge import fuzz

VALUES = rb'"[^"]*"|[\d.]+|null'
ODD = [b"null", b"true", b"-1", b"1e999", b"NaN", b"[[]]", b"{}", rb'"\ud800\u001b"', b"9" * 5000]


@given(st.sampled_from(fuzz.SEEDS["job"]), st.integers(0, 120), st.binary(max_size=16))
def test_an_edited_job_is_refused_or_stays_in_its_ranges(seed, at, edit):
    fuzz.try_job(seed[:at] + edit + seed[at + len(edit) :])


@pytest.mark.parametrize("odd", ODD, ids=lambda odd: odd[:16])
def test_any_value_anywhere_in_a_ledger_is_refused_or_usable(odd):
    for value in re.finditer(VALUES, fuzz.TWICE):
        fuzz.try_ledger(fuzz.TWICE[: value.start()] + odd + fuzz.TWICE[value.end() :])
