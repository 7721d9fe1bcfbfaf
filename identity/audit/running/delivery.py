"""The report at the end of a job: its first process asks the monitor, or else makes it itself."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterator

from identity.audit.collect.snapshots import Folder, Snapshot
from identity.audit.running.orders import Orders
from identity.text import one_line

# The monitor takes these from the job, to find the store and the ledger that the job uses.
SETTINGS = (
    "HOME",
    "IDENTITY_CACHE_DIR",
    "IDENTITY_CACHE_SIZE",
    "IDENTITY_LEDGER",
    "IDENTITY_NO_CACHE",
    "XDG_CACHE_HOME",
)
WRITTEN = b"written"
_STARTED = time.time()


@contextlib.contextmanager
def address(folder: Folder) -> Iterator[str]:
    """That of the monitor's socket. Its path may be longer than an address can be."""
    descriptor = os.open(folder.path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def deliver(
    orders: Orders, main: Snapshot, folder: Folder | None, is_saved: bool, timeout: float | None
) -> None:
    if not (folder and is_saved and _ask_monitor(folder, timeout)):
        from identity.audit import document, jobs

        others = None
        if folder and folder.path.is_dir():
            others = [snapshot for snapshot in folder.read() if snapshot.key != main.key]
        unfinished = jobs.unfinished([other for other in others or () if not other.is_final])
        document.write(jobs.Job().report(main, others, unfinished), orders.report)
    if orders.announce:
        _say(f"identity: the report is in {orders.report}")


@contextlib.contextmanager
def excusing(orders: Orders) -> Iterator[None]:
    """The exit status must stay the script's own, whatever happens to the report."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if orders.pid == os.getpid():
            _say(f"identity: {orders.report} was not written: {str(error) or repr(error)}")
            _remove_earlier(orders.report)
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        # Python dies of SIGINT if the last code that it ran from text was interrupted, and our
        # imports may have run some since.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _remove_earlier(report: str) -> None:
    """It would be taken for this run's. A link stays, as /dev/stdout is one."""
    with contextlib.suppress(OSError):
        if (
            not os.path.islink(report)
            and os.path.isfile(report)
            and os.path.getmtime(report) < _STARTED
        ):
            os.remove(report)


def _ask_monitor(folder: Folder, timeout: float | None) -> bool:
    """Whether it has written the report, or is left to."""
    try:
        with address(folder) as path, socket.socket(socket.AF_UNIX) as monitor:
            monitor.settimeout(timeout)
            monitor.connect(path)
            return monitor.recv(len(WRITTEN)) == WRITTEN
    except OSError as error:
        return isinstance(error, TimeoutError)


def _say(text: str) -> None:
    # A signal may have come in the middle of a write to sys.stderr.
    with contextlib.suppress(OSError):
        os.write(2, f"{one_line(text)}\n".encode())
