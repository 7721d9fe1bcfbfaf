"""Runs NVRTC in worker processes.

Inside the caller's process, NVRTC's output would follow that process's floating-point modes, its
variables and its working directory, which any thread can change. A crash would end the process,
and a child that was forked during a compile would hang in its first one.
"""

import ctypes
import fcntl
import marshal
import os
import select
import socket
import sys
import time
import weakref
from collections.abc import Hashable
from typing import Any

from identity import forks
from identity.errors import ToolchainError, is_the_callers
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


class _Descriptor:
    """A program that becomes a daemon closes or replaces descriptors, so this one checks itself."""

    def __init__(self, number: int) -> None:
        """Takes `number` over, and moves it clear of the standard streams."""
        self.number = -1
        try:
            self.number = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3)
            self._status = os.fstat(self.number)
        finally:
            os.close(number)

    def is_ours(self) -> bool:
        try:
            return self.number >= 0 and os.path.samestat(os.fstat(self.number), self._status)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.number)
        self.number = -1


class _Worker:
    def __init__(self, library: Library, environment: dict[str, str]) -> None:
        """Raises OSError or ToolchainError if it does not start."""
        self._files: list[_Descriptor] = []
        command = [_PYTHON, "-ISB", "-Xfaulthandler", worker.__file__, *library.paths()]
        with forks.delayed():
            _all.add(self)
            self._files += [_Descriptor(end.detach()) for end in socket.socketpair()]
            self._files.append(_Descriptor(worker.memory_file()))
            self._socket, theirs, self._printed = (file.number for file in self._files)
            # A default timeout for sockets would have made them non-blocking.
            for end in (self._socket, theirs):
                os.set_blocking(end, True)
            streams = theirs, self._printed, self._printed
            actions = [(os.POSIX_SPAWN_DUP2, old, new) for new, old in enumerate(streams)]
            pid = os.posix_spawn(_PYTHON, command, environment, file_actions=actions, setpgroup=0)
            self._files.pop(1).close()
        _reap(pid)
        _orphans.add(self.exchange(b""))
        _reap_orphans()

    def is_usable(self) -> bool:
        is_awake = time.monotonic() - self._idle_since < worker.IDLE_SECONDS
        return is_awake and all(file.is_ours() for file in self._files)

    def close(self) -> None:
        """The worker ends when it sees that."""
        for file in self._files:
            file.close()

    __del__ = close

    def exchange(self, message: bytes) -> Any:
        """Raises ToolchainError if the worker crashes or outlasts the timeout, and then ends it."""
        try:
            self._send(message)
            poll, timeout = select.poll(), confinement.timeout()
            poll.register(self._socket, select.POLLIN)
            if not poll.poll(timeout and min(1000 * timeout, 2**31 - 1)):
                raise ToolchainError(f"NVRTC {confinement.stopped_after(timeout or 0)}")
            reply = marshal.loads(self._read(int.from_bytes(self._read(worker.LENGTH_BYTES))))
        except (EOFError, BrokenPipeError, ConnectionResetError):
            printed = os.pread(self._printed, 2000, 0).decode(errors="replace")
            self.close()
            raise _Crashed(f"NVRTC crashed or was killed\n{printed}".strip()) from None
        except BaseException:
            self.close()
            raise
        self._idle_since = time.monotonic()
        return reply

    def _send(self, message: bytes) -> None:
        # A plain write would kill a program that has not ignored SIGPIPE.
        if message:
            with forks.delayed(), socket.socket(fileno=os.dup(self._socket)) as connection:
                connection.setblocking(True)
                connection.sendall(message, socket.MSG_NOSIGNAL)

    def _read(self, size: int) -> bytearray:
        # A buffered file has a lock, which a forked child would find taken when it closes the file.
        data = bytearray()
        while len(data) < size:
            if not (part := os.read(self._socket, min(size - len(data), 1 << 20))):
                raise EOFError
            data += part
        return data


def _reap(pid: int, flags: int = 0) -> bool:
    """Whether it is no longer a child of this process, or never was."""
    try:
        return bool(os.waitpid(pid, flags)[0])
    except ChildProcessError:
        return True


def _reap_orphans() -> None:
    """The first process of a container adopts every orphan, our workers among them."""
    _orphans.difference_update([pid for pid in _orphans.copy() if _reap(pid, os.WNOHANG)])


_orphans: set[int] = set()
_all: weakref.WeakSet[_Worker] = weakref.WeakSet()
_idle: dict[_Worker, Hashable] = {}


def run(
    library: Library, request: Request, directory: str = "/", pwd: str = "", group: Hashable = ()
) -> Reply:
    """Raises Unavailable, or ToolchainError. Only requests of one `group` share a worker."""
    environment = confinement.environment(library.environment)
    wanted = library, group, os.geteuid(), *environment.items()
    directory = directory or f"/proc/{os.getpid()}/cwd"
    message = marshal.dumps((os.fsencode(directory), os.fsencode(pwd), request))
    if chosen := _take(wanted):
        try:
            reply: Reply = chosen.exchange(message)
        except _Crashed:
            chosen = None  # It may have ended before the request came, so a new one tries again.
    if not chosen:
        chosen = _start(library, environment)
        reply = chosen.exchange(message)
        # This comes last, so that the compile need not wait for the library to be hashed.
        if not library.is_unchanged():
            raise Unavailable(f"{library.path} was replaced after it was loaded")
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
        is_gone = not candidate.is_usable()
        # Of several threads, only the one whose pop succeeds has the worker.
        if (is_gone or kind == wanted) and _idle.pop(candidate, None) and not is_gone:
            return candidate
    return None


def _start(library: Library, environment: dict[str, str]) -> _Worker:
    try:
        return _Worker(library, environment)
    except (OSError, _Crashed) as error:
        if is_the_callers(error):
            raise
        reason = str(error).splitlines()[-1]
        raise Unavailable(f"no process can be started for NVRTC: {reason}") from error


def _forget_in_child() -> None:
    """The workers are the parent's, and must see it hang up."""
    _idle.clear()
    _orphans.clear()
    for inherited in _all:
        inherited.close()


os.register_at_fork(after_in_child=_forget_in_child)
