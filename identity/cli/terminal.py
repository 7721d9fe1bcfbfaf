"""Printing. Whatever comes from users' files stays text: no markup, no control sequences."""

import json
import textwrap
from collections.abc import Iterable, Sequence

import click

from identity.records import to_json
from identity.text import one_line, with_names_escaped


def say(text: str = "", *, err: bool = False) -> None:
    """Print one line."""
    click.echo(one_line(text), err=err)


def say_wrapped(prose: str) -> None:
    for line in with_names_escaped(prose).splitlines():
        click.echo(textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False))


def print_json(value: object) -> None:
    click.echo(json.dumps(to_json(value), indent=2))


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """A row is one line at any width, so that a path can be copied and searched for."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo((indent + "  ".join(map(str.ljust, row, widths))).rstrip())


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def amount(entries: int, total_bytes: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'} ({size(total_bytes)})"
