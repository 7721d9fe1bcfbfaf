"""Whether any path that a compiler looked at can have led elsewhere while it ran.

A path is a chain of steps, each a name in a folder. A change to a step moves its folder's ctime,
and whatever is renamed into place gets a new ctime too. So times can prove that nothing changed.
They cannot tell a header that came and went from a log that was written beside it, but inotify can.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from identity import forks
from identity.files import SETTLING_NS, TICK_NS, rounding_ns, stamp
from identity.headers.manifest import Reader, Seen, Unreadable, read_file

if TYPE_CHECKING:
    from identity.cache.compiling.inotify import Inotify


class _Step(NamedTuple):
    folder: str  # a real path
    name: str
    folder_status: os.stat_result
    status: os.stat_result | None  # None if the folder has no such name

    @property
    def is_file(self) -> bool:
        return self.status is not None and not stat.S_ISDIR(self.status.st_mode)

    def is_suspect(self, is_new: Callable[[os.stat_result], bool]) -> bool:
        if self.status is None:
            return is_new(self.folder_status)
        # Moving a folder into place marks both it and its parent; work inside marks only one.
        return is_new(self.status) and (self.is_file or is_new(self.folder_status))

    def stayed(self, names: "Inotify | None") -> bool:
        """Whether inotify vouches for this name. It does not see a write to a file."""
        return bool(names and not self.is_file and names.is_untouched(self.folder, self.name))


class Clock:
    """Evidence from file times, for a compiler that starts after `wait`.

    The `busy` folders are expected to change, so the names in them and above them are watched too.
    """

    def __init__(self, busy: Sequence[str] = ()) -> None:
        self._names = _inotify() if busy else None
        if self._names:
            _first((f"{folder}/_" for folder in busy), lambda _: False, self._names.watch)
        self._start, self._ready = time.time_ns(), time.monotonic_ns() + TICK_NS

    def close(self) -> None:
        if self._names:
            self._names.close()

    def wait(self) -> None:
        """After this, a change gets a later time than any that was made before the clock was."""
        time.sleep(max(self._ready - time.monotonic_ns(), 0) / 1e9)

    def first_suspect(self, paths: Iterable[str]) -> str | None:
        def is_new(status: os.stat_result) -> bool:
            return status.st_ctime_ns > self._start - rounding_ns(status)

        return _first(paths, lambda step: step.is_suspect(is_new) and not step.stayed(self._names))


@contextlib.contextmanager
def watching(paths: list[str]) -> Iterator[Callable[[], str | None]]:
    """Gives a function that names a path which may have changed since the block began."""
    statuses: list[os.stat_result] = []

    def remember(step: _Step) -> bool:
        statuses.extend(filter(None, (step.folder_status, step.status)))
        return False

    with contextlib.closing(_inotify()) as names:
        unstable = _first(paths, remember, on_folder=names.watch)
        # Stamps are compared, and not times, as a file server's clock may be ahead of ours. The
        # pause makes sure that any later change gives another stamp.
        before, now = set(map(stamp, statuses)), time.time_ns()
        rounded = (s.st_ctime_ns + rounding_ns(s) - now for s in statuses if rounding_ns(s))
        time.sleep((SETTLING_NS + min(max([0, *rounded]), 2_000_000_000)) / 1e9)

        def is_suspect(step: _Step) -> bool:
            has_changed = step.is_suspect(lambda status: stamp(status) not in before)
            return has_changed and not step.stayed(names)

        yield lambda: unstable or _first(paths, is_suspect)


def _inotify() -> "Inotify":
    with forks.delayed():
        from identity.cache.compiling.inotify import Inotify
    return Inotify()


def first_changed(reader: Reader) -> str | None:
    """A path that is no longer as the reader saw it."""
    seen = ((reader.path(name), before) for name, before in reader.seen.items())
    return next((path for path, before in seen if not _is_still(path, before)), None)


def _is_still(path: str, before: Seen | None) -> bool:
    """The stamp is compared too, because an edit that was undone may still have been compiled."""
    try:
        if before is None:
            return not os.access(path, os.F_OK) or os.path.isdir(path)
        if before.settled:
            return stamp(os.stat(path)) == before.stamp
        now = read_file(path)
        return now is not None and (now.stamp, now.sha256) == (before.stamp, before.sha256)
    except (OSError, Unreadable):
        return False


class _Found(Exception):
    """Ends a walk. Its argument is the path of the step."""


def _first(
    paths: Iterable[str],
    test: Callable[[_Step], bool],
    on_folder: Callable[[str], None] = lambda folder: None,
) -> str | None:
    """Follows absolute paths, links included, to the first step that passes `test`."""

    @cache
    def enter(folder: str) -> os.stat_result:
        on_folder(folder)
        return os.stat(folder)

    @cache
    def resolve(path: str) -> str | None:
        parent, _, name = path.rpartition("/")
        if (folder := resolve(parent) if parent else "/") is None or name in ("", "."):
            return folder
        if name == "..":
            return os.path.dirname(folder)
        enter(folder)
        real = f"{folder.rstrip('/')}/{name}"
        try:
            status = os.lstat(real)
        except (FileNotFoundError, NotADirectoryError):
            status = None
        if test(_Step(folder, name, enter(folder), status)):
            raise _Found(real)
        if status and stat.S_ISLNK(status.st_mode):
            return resolve(os.path.join(folder, os.readlink(real)))
        return real if status else None

    for path in paths:
        try:
            resolve(path)
        except _Found as found:
            return str(found)
        except (OSError, RecursionError):  # The path changed under our feet.
            return path
    return None
