"""Batch invariance of kernels with a fixed grid, which Python plays on the host's memory."""

import ctypes

import numpy as np
import pytest

from identity.cuda.buffers import DeviceArray
from identity.policies.ledger import file as ledger_file
from identity.runtime.kernels import Kernel
from identity.verify import check
from tests.verify.test_trial import host  # noqa: F401  # This fixture stands in for the driver.

ROWS = 16


class Played(Kernel):
    """Like a real kernel, it sees addresses and numbers, and no shapes."""

    name = "played"

    def __init__(self, body, elements):
        self._body, self._memory = body, ctypes.c_float * elements

    def __call__(self, *arguments, **_):
        self._body(*map(self._reached, arguments))

    def _reached(self, argument):
        if not isinstance(argument, DeviceArray):
            return argument
        return np.ctypeslib.as_array(self._memory.from_address(argument.address))


def checked(body, width, *numbers, **keywords):
    (result,) = check(
        Played(body, ROWS * width),
        lambda probe: (probe.normal(ROWS, width), probe.output(ROWS, width), *numbers),
        claims="batch-invariant",
        grid=ROWS,
        block=32,
        **keywords,
    )
    return f"{result.outcome}: {result.evidence}"


def elementwise(x, y, n):
    y[:n] = 2 * x[:n]


def rowwise(x, y, rows, width):
    y[: rows * width] = x[: rows * width].reshape(rows, width).cumsum(1).ravel()


@pytest.mark.parametrize("width", [5, ROWS])
def test_a_count_shrinks_with_the_batch_and_a_width_does_not(width):
    cases = [
        (elementwise, [ROWS * width], "0, 1, 2"),
        (elementwise, [np.int64(ROWS * width)], "0, 1, 2"),
        (rowwise, [ROWS, width], "0, 1, 2"),
        (lambda x, y, width, rows: rowwise(x, y, rows, width), [width, ROWS], "0, 1, 3"),
        (lambda x, y, rows, width: elementwise(x, y, rows * width), [ROWS, width], "0, 1, 2"),
    ]
    for body, numbers, expected in cases:
        found = checked(body, width, *numbers)
        assert found.startswith("pass"), found
        assert found.endswith(f"sizes from 1 to {ROWS}; batched arguments: {expected}")


@pytest.mark.parametrize("width", [5, ROWS])
def test_without_a_count_a_pass_says_that_the_size_was_not_varied(width):
    found = checked(lambda x, y, width: rowwise(x, y, ROWS, width), width, width)
    assert found.startswith("pass")
    assert "the size was not varied" in found


def test_a_kernel_that_depends_on_its_count_fails():
    def averaged(x, y, n):
        y[:n] = x[:n] / n

    assert checked(averaged, 5, ROWS * 5).startswith("fail: row 0 depends on the batch's size")


def test_a_kernel_that_reads_past_its_count_fails():
    def overreads(x, y, n):
        y[:n] = x[:n] + x[-1]

    assert checked(overreads, 5, ROWS * 5).startswith("fail: row 0 depends on the batch's size")


def test_without_a_count_dependence_on_other_rows_is_still_found():
    def centred(x, y):
        y[:] = x - x.mean()

    assert checked(centred, 5).startswith("fail: row 0 depends on the other rows")


def test_a_plain_callable_sees_the_smaller_shapes_and_its_result_is_recorded():
    shapes = set()

    def code(x, y, stream):
        shapes.add(x.shape)
        Played(rowwise, ROWS * 5)(x, y, *x.shape)

    probes = lambda probe: (probe.normal(ROWS, 5), probe.output(ROWS, 5))  # noqa: E731
    claims = ["bit-stable", "batch-invariant"]
    check(code, probes, claims=claims, arrays="plain", ledger="l.json").require()
    assert shapes >= {(1, 5), (7, 5), (ROWS, 5)}
    keys = [entry.key for entry in ledger_file.read("l.json").entries]
    assert {(key.claim, key.platform.device) for key in keys} == {(c, "Host") for c in claims}


def test_the_claim_is_not_checked_unless_it_is_asked_for():
    verdict = check(
        Played(elementwise, 8), lambda p: (p.normal(8), p.output(8), 8), grid=1, block=8
    )
    assert [result.claim for result in verdict] == ["bit-stable", "within-bound", "graph-replay"]
