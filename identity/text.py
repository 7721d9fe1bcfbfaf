"""Counts, lists and users' text as messages give them."""

import os
import sys
from collections.abc import Sequence


def count(number: int, thing: str, things: str = "") -> str:
    return f"{number} {thing if number == 1 else things or thing + 's'}"


def abridged(lines: Sequence[str], most: int) -> list[str]:
    """The first `most` lines, and one that counts the rest."""
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"and {len(lines) - most} more"]


def some(items: Sequence[str], most: int = 6) -> str:
    """The first `most` items on one line, and a count of the rest."""
    more = len(items) - most
    return ", ".join(items[:most]) + (f" and {more} more" if more > 0 else "")


def printable(text: str) -> str:
    """`text`, with its control characters and undecodable bytes spelled out as escapes."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """`text` on one line, so that a file's name cannot start a line of its own."""
    return printable(text).replace("\n", "\\n")


def with_names_escaped(text: str) -> str:
    """Text that has lines of its own, such as a compiler's log, with no line break in a name."""
    for word in (*sys.argv, *os.environ.values()):
        for name in word.split(os.sep):
            if "\n" in name.strip():
                text = text.replace(name, one_line(name))
    return printable(text)


def paragraph(text: str, indent: str = "  ") -> str:
    """A message with its later lines indented, so that none can pass for another message."""
    return with_names_escaped(text).replace("\n", "\n" + indent)
