"""The host's side of known_answers.cu: its answers, and timed launches of its kernels."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from identity.cuda import device
from identity.cuda.buffers import DeviceArray
from identity.cuda.images import Shape
from identity.errors import DriverError
from identity.runtime.kernels import Kernel

SOURCE = Path(__file__).with_name("known_answers.cu")
LETTER = b"the little gpu man says you've got mail"
N, CHECKSUM = 1 << 20, 392344090.5  # of the sum of `operands()`

_CHUNK = 1 << 20

Floats = NDArray[np.float32]


def gpu(purpose: str) -> device.Device:
    if not (found := device.devices()):
        raise DriverError(f"{purpose} needs a GPU, and the NVIDIA driver is missing or finds none")
    return found[device.current_ordinal()]


def operands() -> tuple[Floats, Floats]:
    i = np.arange(N)
    return (i % 1000 * 0.5).astype(np.float32), (i % 997 * 0.25).astype(np.float32)


def wrong_sums(a: Floats, b: Floats, c: Floats) -> int:
    """Any two NaNs count as equal, because GPUs and CPUs give them different bits."""
    with np.errstate(all="ignore"):
        right = a + b
    return int(np.count_nonzero((c != right) & ~(np.isnan(c) & np.isnan(right))))


def wrong_letters(text: NDArray[np.uint8]) -> int:
    right = np.frombuffer(LETTER.ljust(text.size, b"\0"), np.uint8, text.size)
    return int(np.count_nonzero(text != right))


def checksum(c: Floats) -> float:
    """The sum in order, as a client's loop would make it. NumPy's pairwise sum rounds otherwise."""
    total = np.zeros(1)
    with np.errstate(all="ignore"):
        for start in range(0, c.size, _CHUNK):
            total = np.concatenate([total, c[start : start + _CHUNK]]).cumsum()[-1:]
    return float(total[0])


def timed(kernel: Kernel, arrays: Sequence[DeviceArray], n: int, shape: Shape) -> int:
    """Launch, wait, and return the kernel's nanoseconds. Raises DriverError."""
    values = [*(ctypes.c_uint64(array.address) for array in arrays), ctypes.c_uint32(n)]
    return kernel.entry_point.timed(values, shape)
