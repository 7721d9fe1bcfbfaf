"""The launcher's process, which a build tool must not be able to tell from nvcc's."""

import contextlib
import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

from identity.text import paragraph

# A shell gives these statuses for a program that it cannot run, and for one that it cannot find.
NOT_RUN, NOT_FOUND = 126, 127
_ENDING = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def prepare() -> None:
    """From here on, a signal that ends a build reaches the compiler, and raises Interrupted."""
    # A hit is mostly imports, which make many objects and no garbage.
    gc.set_threshold(100_000)
    warnings.showwarning = lambda message, *_, **__: say(str(message))
    for number in _ENDING:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"identity: {paragraph(message)}\n".encode(errors="replace"))


def environment() -> dict[str, str]:
    """The variables that the process was given. Python adds LC_CTYPE to them in the C locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
    return {name: value for name, _, value in (e.partition("=") for e in entries) if name}


def become(words: Sequence[str]) -> NoReturn:
    # Python ignores the last two, and a program that it becomes would inherit that.
    for number in (*filter(_is_ours, _ENDING), signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], list(words), environment())
    except (OSError, ValueError) as error:
        say(f"{words[0]} cannot be run: {getattr(error, 'strerror', error)}")
        end(NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUN)


def end(status: int) -> NoReturn:
    """A negative status is the signal that ended nvcc. Python's own exit takes a tenth of a hit."""
    if status < 0:
        die(-status)
    os._exit(status)


def die(number: int) -> NoReturn:
    """End by this signal, as nvcc would have, and leave no temporary folder."""
    if scratch := sys.modules.get("identity.toolchain.scratch"):
        scratch.remove_all()
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)


def _is_ours(number: int) -> bool:
    return signal.getsignal(number) is _interrupt


def _interrupt(number: int, _: object) -> None:
    for pid in list(_descendants(os.getpid())):
        with contextlib.suppress(OSError):
            os.kill(pid, number)
    raise Interrupted(number)


def _descendants(ancestor: int) -> Iterator[int]:
    """nvcc does not pass a signal on, so the programs that it runs are told too."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(
                int(pid)
            )
    waiting = [ancestor]
    while waiting:
        yield from (found := children.get(waiting.pop(), []))
        waiting += found
