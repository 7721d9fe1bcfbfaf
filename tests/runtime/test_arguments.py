import ctypes
import struct

import numpy
import pytest

from identity.cuda.demangling import Type
from identity.runtime import arguments


@pytest.mark.parametrize(
    ("argument", "size", "declared", "raw"),
    [
        (1.5, 4, Type.OPAQUE, struct.pack("f", 1.5)),
        (1.5, 8, Type.OPAQUE, struct.pack("d", 1.5)),
        (2, 4, Type.FLOAT, struct.pack("f", 2)),
        (-1, 4, Type.OPAQUE, b"\xff" * 4),
        (2**64 - 1, 8, Type.UNSIGNED, b"\xff" * 8),
        (True, 1, Type.UNSIGNED, b"\1"),
        (None, 8, Type.POINTER, bytes(8)),
        (numpy.float16(1), 2, Type.OPAQUE, b"\0\x3c"),
        (numpy.int32(7), 4, Type.INT, struct.pack("i", 7)),
        (ctypes.c_float(2), 4, Type.FLOAT, struct.pack("f", 2)),
    ],
)
def test_a_number_takes_the_size_of_its_parameter(argument, size, declared, raw):
    value, _ = arguments.convert(argument, size, declared)
    assert struct.pack("q", value)[:size] == raw


@pytest.mark.parametrize(
    ("argument", "size", "declared"),
    [
        (1.5, 4, Type.INT),
        (1.5, 8, Type.POINTER),
        (2**31, 4, Type.INT),
        (-1, 4, Type.UNSIGNED),
        (1e300, 4, Type.FLOAT),
        (None, 4, Type.OPAQUE),
        (numpy.int64(1), 4, Type.INT),
        (numpy.zeros(2, "f"), 8, Type.POINTER),
        ("text", 8, Type.OPAQUE),
    ],
)
def test_an_argument_that_does_not_fit_is_refused(argument, size, declared):
    with pytest.raises((TypeError, OverflowError)):
        arguments.convert(argument, size, declared)
