"""Clearing old pointers from the stack before a capture."""

import ctypes


class _Zeros(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char * (128 * 1024)),)


_getpid = ctypes.CDLL(None).getpid


def scrub_stack() -> None:
    """Zero this thread's stack below the caller, as conservative garbage collectors do.

    Kernel arguments are built there, and their padding keeps what earlier calls left, such as
    pointers to tensors that the graph has nothing to do with. Passing a large struct by value, to
    a function that ignores it, overwrites them.
    """
    _getpid(_Zeros())
