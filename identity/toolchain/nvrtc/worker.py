"""The calls that make NVRTC compile, and a program that makes them for another process.

    python -I -S worker.py LIBRARY...

Its standard input is a socket. It sends its pid once the libraries are loaded, and then answers
each request with a reply, as marshalled values. It imports nothing of ours, for speed.
"""

import _thread
import ctypes
import marshal
import os
import select
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p

IDLE_SECONDS = 5  # An idle worker ends after this time, and so returns the memory that NVRTC took.
LENGTH_BYTES = 8  # Each reply comes after its length.
_MFD_CLOEXEC = 1

# source, name, headers, options, name expressions, and the outputs that are wanted
Request = tuple[bytes, bytes, dict[bytes, bytes], list[bytes], list[bytes], list[str]]
# nvrtcResult, log, outputs, and the mangled names
Reply = tuple[int, bytes, list[bytes], list[bytes]]
# This output is what the front end writes in one of its preprocessing modes.
PREPROCESSED = "Preprocessed"


def answer(nvrtc: ctypes.CDLL, request: Request) -> Reply:
    source, name, headers, options, names, wanted = request
    if wanted == [PREPROCESSED]:
        # The front end writes only to a regular file, and this one needs no temporary folder.
        with open(memory_file(), "rb") as file:
            to_file = b"-Xcudafe=--output=/proc/self/fd/%d" % file.fileno()
            status, log, _, _ = answer(nvrtc, (source, name, headers, [*options, to_file], [], []))
            return status, log, [file.read()], []

    program = c_void_p()
    texts, header_names = _array(list(headers.values())), _array(list(headers))
    if status := nvrtc.nvrtcCreateProgram(
        byref(program), source, name, len(headers), texts, header_names
    ):
        return status, b"", [], []
    try:
        for expression in names:
            status = status or nvrtc.nvrtcAddNameExpression(program, expression)
        status = status or nvrtc.nvrtcCompileProgram(program, len(options), _array(options))
        log = _get(nvrtc, program, "ProgramLog").rstrip(b"\0")
        if status:
            return status, log, [], []
        outputs = [_get(nvrtc, program, what) for what in wanted]
        return 0, log, outputs, [_mangled(nvrtc, program, expression) for expression in names]
    except _Failed as failed:
        return failed.args[0], b"", [], []
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def memory_file() -> int:
    """os.memfd_create is missing from Pythons that were built for an old glibc, such as conda's."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"nvrtc", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class _Failed(Exception):
    """Its argument is the nvrtcResult."""


def _check(status: int) -> None:
    if status:
        raise _Failed(status)


def _get(nvrtc: ctypes.CDLL, program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _check(getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        _check(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return buffer.raw


def _mangled(nvrtc: ctypes.CDLL, program: c_void_p, expression: bytes) -> bytes:
    lowered = c_char_p()
    _check(nvrtc.nvrtcGetLoweredName(program, expression, byref(lowered)))
    return lowered.value or b""


def _array(texts: list[bytes]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*texts)


def _serve(libraries: list[str]) -> None:
    os.closerange(3, 1 << 16)
    # The worker is not left as a child of the caller, whose `os.wait()` would otherwise find it.
    if os.fork():
        return
    _thread.start_new_thread(_exit_when_the_caller_hangs_up, ())
    os.chdir("/")  # The run path of NVRTC 12.9 makes the loader search the working directory.
    *_, nvrtc = map(ctypes.CDLL, libraries)
    reply: int | Reply = os.getpid()
    with open(0, "rb") as requests, open(0, "wb", closefd=False) as replies:
        while True:
            os.chdir("/")  # An idle worker must not keep a volume from being unmounted.
            data = marshal.dumps(reply)
            replies.write(len(data).to_bytes(LENGTH_BYTES) + data)
            replies.flush()
            if not select.select([0], [], [], IDLE_SECONDS)[0]:
                return
            directory, os.environb[b"PWD"], request = marshal.load(requests)
            # The caller stores no result that depends on a folder which cannot be entered.
            if os.access(directory, os.X_OK):
                os.chdir(directory)
            reply = answer(nvrtc, request)


def _exit_when_the_caller_hangs_up() -> None:
    """This ends a compile whose caller was interrupted or killed."""
    poll = select.poll()
    poll.register(0, 0)  # A hang-up is reported without being asked for.
    poll.poll()
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1:])
    os._exit(0)
