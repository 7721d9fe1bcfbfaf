"""`identity diff`"""

import textwrap
from pathlib import Path

import click

from identity.audit import document
from identity.audit.comparison import cubins
from identity.audit.comparison.groups import group
from identity.cli import flags
from identity.cli.flags import FILE
from identity.cli.outputs import check_outputs, spare_other_files
from identity.cli.terminal import print_json, say
from identity.cli.views import layout, page
from identity.cli.views.text import heading, show_differences, show_rows
from identity.cuda.cubins import MAGIC
from identity.errors import InputError


@click.command("diff")
@click.argument("files", nargs=-1, required=True, type=FILE, metavar="A B [C]...")
@flags.as_json
@click.option("--html", type=FILE, help="Save the differences as a page.")
def command(files: tuple[Path, ...], as_json: bool, html: Path | None) -> None:
    """Say what differs between reports, or between two cubins.

    Exit status 1 if the cubins differ, or the reports in what can change results.
    """
    if len(files) < 2:
        raise click.UsageError("Give two files or more.")
    check_outputs([html], files)
    spare_other_files(page=html)
    contents: dict[str, bytes] = {}
    for position, path in enumerate(files, 1):
        contents[f"{path} ({position})" if str(path) in contents else str(path)] = (
            document.contents(path)
        )
    binaries = sum(data.startswith(MAGIC) for data in contents.values())
    if binaries and not binaries == len(files) == 2:
        raise InputError("a cubin can be compared only with one other cubin")
    same = (_cubins if binaries else _reports)(contents, as_json, html)
    raise SystemExit(0 if same else 1)


def _reports(contents: dict[str, bytes], as_json: bool, html: Path | None) -> bool:
    reports = {name: document.from_bytes(data, name) for name, data in contents.items()}
    result = group(reports)
    if html:
        html.write_text(page.of_comparison(result, reports), "utf-8")
    if as_json:
        print_json(result)
        return result.same
    if len(reports) > 2:
        show_rows(layout.groups(result))
    for before, after, changes in layout.pairs(result):
        if changes:
            heading(f"{before} -> {after}")
            say()
            show_differences(layout.differences(changes, before, after))
    for line in result.verdict.splitlines():
        say(textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False))
    return result.same


def _cubins(contents: dict[str, bytes], as_json: bool, html: Path | None) -> bool:
    before, after = contents
    result = cubins.compare(contents[before], contents[after], (before, after))
    if html:
        html.write_text(page.of_cubins(result, before, after), "utf-8")
    if as_json:
        print_json(result)
    else:
        show_differences(layout.differences(result.changes, before, after))
        say(result.verdict)
    return result.same
