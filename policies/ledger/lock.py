"""Turns at writing a file, for the processes of any number of machines.

`flock` is of no use here: Lustre refuses it, or with `localflock` excludes only within a node, and
nothing tells that case from a real lock. So a writer makes a *token* with a new name beside the
file, and has the lock if it then sees no other token.

Nobody can tell a dead holder from a slow one. A token that outstays its lease is therefore removed,
and that is safe even if its holder goes on:

- The token is also the draft of a new file, so without it the holder cannot replace the file.
- Whoever removes a token first replaces the file with a copy, so a descriptor that the holder has
  open writes to a file that no longer counts.
- The holder finds its token gone when it releases the lock, and does its work again.
"""

import contextlib
import os
import random
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path

# In seconds. It doubles whenever a lock is lost, so that slow work gets done in the end.
FIRST_LEASE = 2
_LONGEST_PAUSE = 0.1
_chance = random.SystemRandom()  # The program's own generator may be seeded, and must not move.


class Lock:
    def __init__(self, path: Path, lease: int) -> None:
        self.path = path
        self.token = path.with_name(f".{path.name}.{lease}s-{os.urandom(8).hex()}.lock")
        self._is_spent = False
        self.token.touch(exist_ok=False)

    def confirm(self) -> None:
        """Raises OSError if the lock was lost. A descriptor opened before this may be written."""
        os.utime(self.token)  # NFS could answer a stat from its cache.

    def replace(self, data: bytes) -> None:
        """Give the file these bytes and release the lock, in one step. Raises OSError."""
        with open(self.token, "r+b") as draft:
            # Opening the file to write makes sure that a read-only one stays as it is.
            with contextlib.suppress(FileNotFoundError), open(self.path, "r+b", 0) as old:
                os.fchmod(draft.fileno(), stat.S_IMODE(os.fstat(old.fileno()).st_mode))
            draft.write(data)
            draft.flush()
            os.fsync(draft.fileno())
        self.token.replace(self.path)
        self._is_spent = True

    def release(self) -> bool:
        """Whether the lock was held to the end."""
        try:
            if not self._is_spent:
                self.token.unlink()
        except FileNotFoundError:
            return False
        return True


def hold(path: Path, work: Callable[[Lock], None], contents: Callable[[], bytes]) -> None:
    """Call `work` under the lock, as often as it takes to hold that throughout.

    `contents` reads the file, for the copy that shuts out a holder who is overdue.
    """
    lease = FIRST_LEASE
    while True:
        lock, overdue = _acquire(path, lease)
        if overdue:
            _take_over(lock, overdue, contents)
        elif _run(lock, work):
            return
        lease *= 2


def _run(lock: Lock, work: Callable[[Lock], None]) -> bool:
    try:
        work(lock)
    except BaseException as error:
        if lock.release() or not isinstance(error, OSError):
            raise
        return False
    return lock.release()


def _take_over(lock: Lock, overdue: set[str], contents: Callable[[], bytes]) -> None:
    """If this fails, our token stays, so that the next writer makes the copy."""
    for name in overdue:
        lock.path.with_name(name).unlink(missing_ok=True)
    # The overdue holder may be in the middle of a write, of which one read can see a mixture.
    data = contents()
    while data != (again := contents()):
        data = again
    try:
        lock.replace(data)
    except OSError:
        if lock.token.name in _tokens(lock.path):  # Otherwise we were overdue in turn.
            raise


def _acquire(path: Path, lease: int) -> tuple[Lock, set[str]]:
    """The lock, and the overdue tokens beside it. Only this machine's own clock is consulted."""
    due: dict[str, float] = {}
    pause = 0.001
    while True:
        now = time.monotonic()
        due = {name: due.get(name, now + seconds) for name, seconds in _tokens(path).items()}
        if all(deadline <= now for deadline in due.values()):
            lock = Lock(path, lease)
            if (rivals := _tokens(path).keys() - {lock.token.name}) <= due.keys():
                return lock, rivals
            lock.release()
        time.sleep(_chance.uniform(0, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _tokens(path: Path) -> dict[str, int]:
    """The name and the lease of each."""
    pattern = re.compile(rf"\.{re.escape(path.name)}\.(\d{{1,5}})s-[0-9a-f]{{16}}\.lock")
    matches = filter(None, map(pattern.fullmatch, os.listdir(path.parent)))
    return {match[0]: int(match[1]) for match in matches}
