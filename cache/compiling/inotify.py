"""Which names were made, removed or renamed in a folder. The standard library has no binding."""

import contextlib
import ctypes
import os
import struct

_libc = ctypes.CDLL(None)
_NAME_EVENTS = 0x40 | 0x80 | 0x100 | 0x200  # IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE
_LOST_EVENTS = 0x4000 | 0x8000  # IN_Q_OVERFLOW, IN_IGNORED
_EVENT = struct.Struct("iIII")
# inotify does not see what another machine does, so it is trusted only on these file systems. The
# numbers are statfs's for ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x1021994, 0x794C7630, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E}


class Inotify:
    """Where it cannot watch, for whatever reason, it vouches for nothing."""

    def __init__(self) -> None:
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[str, int] = {}
        self._touched: set[tuple[int, bytes]] = set()

    def watch(self, folder: str) -> None:
        path = os.fsencode(folder)
        if _is_local(path):
            number = _libc.inotify_add_watch(self._descriptor, path, _NAME_EVENTS)
            if number >= 0:
                self._watches[folder] = number

    def is_untouched(self, folder: str, name: str) -> bool:
        """Whether this name is certain to have stayed as it was since its folder was watched."""
        with contextlib.suppress(BlockingIOError):
            while self._watches:
                self._note(os.read(self._descriptor, 1 << 16))
        number = self._watches.get(folder)
        return number is not None and (number, os.fsencode(name)) not in self._touched

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _note(self, events: bytes) -> None:
        at = 0
        while at < len(events):
            number, mask, _, size = _EVENT.unpack_from(events, at)
            at += _EVENT.size + size
            self._touched.add((number, events[at - size : at].rstrip(b"\0")))
            if mask & _LOST_EVENTS:
                self._watches.clear()


def _is_local(path: bytes) -> bool:
    status = (ctypes.c_ulong * 32)()  # This has room for a struct statfs, which starts with f_type.
    return _libc.statfs(path, status) == 0 and status[0] in _LOCAL
