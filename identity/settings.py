"""Reading `IDENTITY_*` variables. They are read at each use, so a change takes effect at once."""

import os
import pwd
import re
from collections.abc import Callable
from functools import partial

from identity.errors import InputError

# These variables hold the rank and the number of ranks, under torchrun, Open MPI, MPICH and srun.
RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(?:iB|i|B)?|B)?", re.IGNORECASE)
_LONGEST_WAIT = 2_000_000  # This is 23 days. poll() takes at most 2**31 milliseconds.
_LARGEST_SIZE = 1 << 62  # A report stores sizes as 64-bit numbers.
# This dict is behind the real os.environ, whose `get` takes seven times as long to learn that a
# variable is unset. A cache hit asks about ten.
_PROCESS: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
_REAL = os.environ if getattr(os.environ, "_data", None) is _PROCESS else None


def text(name: str) -> str | None:
    """The variable's value in `os.environ`, which tests may replace; None if unset or empty."""
    if os.environ is _REAL and name.encode() not in _PROCESS:
        return None
    return os.environ.get(name) or None


def native(name: str) -> Callable[[], bytes | None]:
    """Reads a variable as a C library sees it, whatever `os.environ` has been replaced with."""
    return partial(_PROCESS.get, name.encode())


def reader(*names: str) -> Callable[[], tuple[object, ...]]:
    """A quick way to learn whether any of these variables changed: its result then differs."""
    encoded = [name.encode() for name in names]
    return lambda: tuple(map(_PROCESS.get, encoded) if os.environ is _REAL else map(text, names))


def expand_home(path: str) -> str:
    """The path with a leading ~ or ~user replaced. Raises InputError if there is no such home.

    os.path.expanduser would leave the ~ in place, and it accepts an empty or relative HOME.
    """
    if not path.startswith("~"):
        return path
    user, _, rest = path[1:].partition("/")
    home = "" if user else text("HOME") or ""
    if not os.path.isabs(home):
        try:
            home = (pwd.getpwnam(user) if user else pwd.getpwuid(os.getuid())).pw_dir
        except KeyError:
            home = ""
    if not os.path.isabs(home):
        who = f"user {user}" if user else f"HOME is unset or relative, and uid {os.getuid()}"
        raise InputError(f"{path} cannot be expanded: {who} has no home folder")
    return os.path.join(home, rest.lstrip("/"))


def flag(name: str) -> bool:
    if (value := text(name)) is None:
        return False
    try:
        return _FLAGS[value.strip().lower()]
    except KeyError:
        raise InputError(f"{name} is {value!r}; set it to 1 or 0") from None


def seconds(name: str, default: float) -> float:
    if (value := text(name)) is None:
        return default
    if not re.fullmatch(r"\d+(\.\d+)?", value.strip()):
        raise InputError(f"{name} is {value!r}; set it to a number of seconds, such as 30")
    return min(float(value), _LONGEST_WAIT)


def size(name: str, default: int) -> int:
    return default if (value := text(name)) is None else parse_size(value, name)


def check() -> None:
    """Raises InputError now for a value that would otherwise fail only when it is first needed."""
    for name in (
        "IDENTITY_FAIL_ON_MISS",
        "IDENTITY_NO_CACHE",
        "IDENTITY_NO_COMPILER",
        "IDENTITY_STRICT",
    ):
        flag(name)
    for name in "IDENTITY_COMPILE_TIMEOUT", "IDENTITY_LOCK_TIMEOUT", "IDENTITY_REBUILD_TIMEOUT":
        seconds(name, 0)
    for name in "IDENTITY_CACHE_SIZE", "IDENTITY_MEMORY_SIZE":
        size(name, 0)


def parse_size(value: str, what: str) -> int:
    """Bytes from text such as "512M" or "5 GiB". Units are powers of 1024."""
    if not (match := _SIZE.fullmatch(value.strip())):
        raise InputError(f"{what} is {value!r}; set it to a size, such as 512M or 5G")
    unit: int = 1024 ** " KMGT".index((match[2] or " ").upper())
    return int(min(float(match[1]) * unit, _LARGEST_SIZE))
