"""Reading `IDENTITY_*` variables. They are read at each use, so a change takes effect at once."""

import os
import re

from identity.errors import InputError

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(?:i?B)?|B)?", re.IGNORECASE)
_ENVIRON: type = type(os.environb)


def raw(name: str) -> str | bytes | None:
    """The variable's value, perhaps not decoded; None if it is unset.

    `os.environ.get` takes seven times as long for an unset variable, and a cache hit asks about
    ten. So the dict behind it is read, unless the program has replaced `os.environ`, as tests do.
    """
    if type(environ := os.environ) is not _ENVIRON:
        return environ.get(name)
    value: bytes | None = environ._data.get(name.encode())  # type: ignore[attr-defined]
    return value


def text(name: str) -> str | None:
    """The variable's value; None if it is unset or empty."""
    return os.fsdecode(value) if (value := raw(name)) else None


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
    if not re.fullmatch(r"\d{1,7}(\.\d+)?", value.strip()):
        raise InputError(f"{name} is {value!r}; set it to a number of seconds, such as 30")
    return float(value)


def size(name: str, default: int) -> int:
    return default if (value := text(name)) is None else parse_size(value, name)


def parse_size(value: str, what: str) -> int:
    """Bytes from text such as "512M" or "5 GiB". Units are powers of 1024."""
    if not (match := _SIZE.fullmatch(value.strip())):
        raise InputError(f"{what} is {value!r}; set it to a size, such as 512M or 5G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
