"""`identity reproduce`"""

import signal
import sys
import tempfile
from pathlib import Path

import click

from identity.audit import document
from identity.audit.comparison import runs
from identity.audit.reproducing.search import Search
from identity.cli import flags
from identity.cli.flags import FILE
from identity.cli.outputs import check_outputs, check_script, spare_other_files
from identity.cli.terminal import print_json, say
from identity.cli.views import divergence, page
from identity.errors import InputError
from identity.text import one_line


@click.command("reproduce", context_settings={"allow_interspersed_args": False})
@click.option(
    "--against",
    metavar="REPORT",
    type=click.Path(exists=True, path_type=Path),
    help="Compare with this traced run, or this folder of a job's reports, and not with itself.",
)
@click.option("--steps", type=click.IntRange(min=1), help="Compare only the first so many steps.")
@flags.as_json
@click.option("--html", type=FILE, help="Save the answer as a page.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    against: Path | None,
    steps: int | None,
    as_json: bool,
    html: Path | None,
    is_module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT twice, and name the first operation at which the bits part.

    Exit status 0 if the bits repeat, and 1 if they do not.
    """
    if script == "-":
        raise InputError("a script on the standard input cannot be run twice; save it as a file")
    check_script(script, is_module)
    check_outputs([html], [script, *args, against])
    spare_other_files(page=html)
    for number in signal.SIGTERM, signal.SIGHUP:  # The script must not outlive us.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    run = [*(["-m"] if is_module else []), "--", script, *args]
    with tempfile.TemporaryDirectory(prefix="reproduce-", ignore_cleanup_errors=True) as scratch:
        search = Search(run, Path(scratch), steps, _show_progress)
        try:
            outcome = (
                search.against(_job(against), str(against)) if against else search.between_runs()
            )
        finally:
            _show_progress("", True)
    if html:
        html.write_text(page.of_traces(outcome, script), "utf-8")
    if as_json:
        print_json(
            {
                "same": outcome.is_same,
                "verdict": outcome.summary,
                "divergence": outcome.divergence,
                "steps_agreed": outcome.agreed,
                "nondeterministic": outcome.nondeterministic,
                "notes": outcome.notes,
            }
        )
    else:
        for line in divergence.lines(outcome):
            say(line)
    raise SystemExit(0 if outcome.is_same else 1)


def _job(path: Path) -> list[runs.Saved]:
    if path.is_dir():
        return list(runs.in_folder(path).values())
    return [runs.Saved(str(path), path, document.read(path))]


def _show_progress(text: str, is_passing: bool) -> None:
    """A log has no use for a line that is written over."""
    if sys.stderr.isatty():
        click.echo("\r\x1b[K" + (f"  {one_line(text)}\r" if is_passing else ""), nl=False, err=True)
    if not is_passing:
        say(text, err=True)
