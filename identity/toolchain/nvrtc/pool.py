"""Runs NVRTC in worker processes.

Inside the caller's process, NVRTC's output would follow that process's floating-point modes, its
variables and its working directory, which any thread can change. A crash would end the process,
and a child that was forked during a compile would hang in its first one.
"""

import contextlib
import ctypes
import marshal
import os
import socket
import sys
import time
import weakref
from collections.abc import Hashable

from identity import forks
from identity.errors import ToolchainError
from identity.toolchain import confinement
from identity.toolchain.nvrtc import worker
from identity.toolchain.nvrtc.library import Library
from identity.toolchain.nvrtc.worker import Reply, Request

# sys.executable will not do: where Python is embedded, it is the application.
_PYTHON = "{}/bin/python{}.{}".format(sys.base_exec_prefix, *sys.version_info)


class Unavailable(Exception):
    """No worker can be started with the NVRTC that this process has loaded."""


class _Crashed(ToolchainError):
    pass


class _Worker:
    def __init__(self, library: Library, environment: dict[str, str]) -> None:
        """Raises OSError or ToolchainError if it does not start."""
        self._files = contextlib.ExitStack()
        command = [_PYTHON, "-ISB", "-Xfaulthandler", worker.__file__, *library.paths()]
        with forks.delayed():
            self._socket, theirs = socket.socketpair()
            with theirs:
                theirs.setblocking(True)
                self._files.callback(self._socket.close)
                self._printed = os.memfd_create("nvrtc")
                self._files.callback(os.close, self._printed)
                _all.add(self)
                streams = theirs.fileno(), self._printed, self._printed
                actions = [(os.POSIX_SPAWN_DUP2, old, new) for new, old in enumerate(streams)]
                pid = os.posix_spawn(
                    _PYTHON, command, environment, file_actions=actions, setpgroup=0
                )
        with contextlib.suppress(ChildProcessError):  # The program may reap all children itself.
            os.waitpid(pid, 0)
        self.exchange(b"")

    def close(self) -> None:
        """The worker ends when it sees that."""
        self._files.close()

    __del__ = close

    def exchange(self, message: bytes) -> Reply:
        """Raises ToolchainError if the worker crashes or outlasts the timeout, and then ends it."""
        timeout = confinement.timeout()
        try:
            self._socket.settimeout(timeout)
            if message:
                self._socket.sendall(message, socket.MSG_NOSIGNAL)
            reply: Reply = marshal.loads(
                self._read(int.from_bytes(self._read(worker.LENGTH_BYTES)))
            )
        except BaseException as error:
            printed = os.pread(self._printed, 2000, 0).decode(errors="replace").strip()
            self.close()
            if isinstance(error, TimeoutError) and timeout:
                raise ToolchainError(f"NVRTC {confinement.stopped_after(timeout)}") from None
            if isinstance(error, EOFError | ConnectionError):
                raise _Crashed(f"NVRTC crashed or was killed\n{printed}".strip()) from None
            raise
        self.idle_since = time.monotonic()
        return reply

    def _read(self, size: int) -> bytearray:
        # A buffered file has a lock, which a forked child would find taken when it closes the file.
        data = bytearray()
        while len(data) < size:
            if not (part := self._socket.recv(min(size - len(data), 1 << 20))):
                raise EOFError
            data += part
        return data


_all: weakref.WeakSet[_Worker] = weakref.WeakSet()
_idle: dict[_Worker, Hashable] = {}


def run(
    library: Library, request: Request, directory: str = "/", pwd: str = "", group: Hashable = ()
) -> Reply:
    """Raises Unavailable, or ToolchainError. Only requests of one `group` share a worker."""
    environment = confinement.environment(library.environment)
    wanted = library, group, os.geteuid(), *environment.items()
    message = marshal.dumps((os.fsencode(directory or os.getcwd()), os.fsencode(pwd), request))
    if chosen := _take(wanted):
        try:
            reply = chosen.exchange(message)
        except _Crashed:
            chosen = None  # It may have ended before the request came, so a new one tries again.
    if not chosen:
        chosen = _start(library, environment)
        reply = chosen.exchange(message)
    _idle[chosen] = wanted
    return reply


def run_here(library: Library, request: Request) -> Reply:
    """The last resort. It compiles under the default floating-point modes, as a worker does."""
    libm, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(512)
    with forks.delayed():
        libm.fegetenv(saved)
        try:
            libm.fesetenv(ctypes.c_void_p(-1))  # This is glibc's FE_DFL_ENV.
            return worker.answer(library.dll, request)
        finally:
            libm.fesetenv(saved)


def _take(wanted: Hashable) -> _Worker | None:
    for candidate, kind in _idle.copy().items():
        is_gone = time.monotonic() - candidate.idle_since > worker.IDLE_SECONDS
        # Of several threads, only the one whose pop succeeds has the worker.
        if (is_gone or kind == wanted) and _idle.pop(candidate, None) and not is_gone:
            return candidate
    return None


def _start(library: Library, environment: dict[str, str]) -> _Worker:
    try:
        started = _Worker(library, environment)
    except (OSError, ToolchainError) as error:
        reason = str(error).splitlines()[-1]
        raise Unavailable(f"no process can be started for NVRTC: {reason}") from error
    if not library.is_unchanged():
        raise Unavailable(f"{library.path} was replaced after it was loaded")
    return started


def _forget_in_child() -> None:
    """The workers are the parent's, and must see it hang up."""
    _idle.clear()
    for inherited in _all:
        inherited.close()


os.register_at_fork(after_in_child=_forget_in_child)
