"""Printing. Whatever comes from users' files stays text: no markup, no control sequences."""

import json
from collections.abc import Iterable, Sequence

import click

from identity.records import to_json


def printable(text: str) -> str:
    """`text`, with its control characters and undecodable bytes spelled out as escapes."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def say(text: str = "", *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def print_json(value: object) -> None:
    click.echo(json.dumps(to_json(value), indent=2))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    titles = header or [""] * max(map(len, cells), default=0)
    columns = (Column(title, overflow="fold") for title in titles)
    table = Table(*columns, box=None, show_header=bool(header), pad_edge=False)
    for row in cells:
        table.add_row(*row)
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a row stays on one line, for grep
    console.print(table)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
