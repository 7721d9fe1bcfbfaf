"""Where the program is, and where it last changed something that a graph depends on."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from identity.runtime import imported

_PLUMBING = ("identity", "torch", "contextlib")


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """A thread's frames, by default this one's, without ours and PyTorch's."""
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
            yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    """Whether it runs the program's own code, and not an installed library's."""
    return imported.is_own_code(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)


def place(innermost: FrameType | None = None) -> str | None:
    """The file and line that the program is at. It is a library's only if none is the user's."""
    frame = next(filter(is_users, frames(innermost)), None) or next(frames(innermost), None)
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def of_capture() -> str:
    """Inductor captures a backward pass on autograd's thread, which the main thread waits for."""
    main = threading.main_thread().ident or 0
    return place() or place(sys._current_frames().get(main)) or "unknown place"


# For each of PyTorch's settings, the line that last set it while a graph was alive.
settings: dict[str, str | None] = {}
