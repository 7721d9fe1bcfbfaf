"""`identity diff`"""

from pathlib import Path

import click

from identity.audit import document
from identity.audit.comparison import cubins, runs
from identity.cli import flags
from identity.cli.flags import FILE
from identity.cli.outputs import check_outputs, spare_other_files
from identity.cli.terminal import print_json, say, say_wrapped
from identity.cli.views import divergence, layout, page
from identity.cli.views.text import heading, show_differences, show_rows
from identity.cuda.cubins import MAGIC
from identity.errors import InputError


@click.command("diff")
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="A B [C]..."
)
@flags.as_json
@click.option("--html", type=FILE, help="Save the differences as a page.")
def command(files: tuple[Path, ...], as_json: bool, html: Path | None) -> None:
    """Say what differs between reports, two jobs' folders of them, or two cubins.

    For traced runs, say where their bits part. Exit status 1 if the cubins or the traces differ, or
    the reports in what can change results.
    """
    if len(files) < 2:
        raise click.UsageError("Give two files or more.")
    check_outputs([html], files)
    spare_other_files(page=html)
    if folders := [path for path in files if path.is_dir()]:
        if not len(folders) == len(files) == 2:
            raise InputError(f"{folders[0]} is a folder; it can be compared only with one other")
        raise SystemExit(_show(runs.of_jobs(*folders), as_json, html))
    contents: dict[str, bytes] = {}
    for position, path in enumerate(files, 1):
        contents[f"{path} ({position})" if str(path) in contents else str(path)] = (
            document.contents(path)
        )
    binaries = sum(data.startswith(MAGIC) for data in contents.values())
    if binaries and not binaries == len(files) == 2:
        raise InputError("a cubin can be compared only with one other cubin")
    if binaries:
        raise SystemExit(0 if _cubins(contents, as_json, html) else 1)
    saved = [
        runs.Saved(name, path, document.from_bytes(data, name))
        for path, (name, data) in zip(files, contents.items(), strict=True)
    ]
    raise SystemExit(_show(runs.of_reports(saved), as_json, html))


def _show(result: runs.Result, as_json: bool, html: Path | None) -> int:
    """Gives the exit status."""
    comparison, reports, outcome = result
    status = 0 if comparison.same else 1
    if outcome and not (outcome.is_same or outcome.divergence) and len(comparison.groups) == 1:
        status = 2  # Nothing is known to differ, and the traces could not be compared.
    if html:
        html.write_text(page.of_comparison(comparison, reports, outcome), "utf-8")
    if as_json:
        print_json(comparison)
        return status
    if len(reports) > 2:
        show_rows(layout.groups(comparison))
    for before, after, changes in layout.pairs(comparison):
        if changes:
            heading(f"{before} -> {after}")
            say()
            show_differences(layout.differences(changes, before, after))
    say_wrapped(comparison.verdict.removeprefix(f"{outcome.summary}\n" if outcome else ""))
    if outcome:
        say()
    for line in (
        divergence.lines(outcome._replace(notes=comparison.notes)) if outcome else comparison.notes
    ):
        say(line)
    return status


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
