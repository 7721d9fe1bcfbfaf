"""`identity audit`"""

from pathlib import Path
from typing import Any

import click

from identity.audit import document, gather, layout
from identity.audit.model import Report
from identity.cli import flags
from identity.cli.terminal import print_json, print_table, say, size
from identity.findings import Severity


@click.command("audit")
@click.argument("sources", nargs=-1, type=click.Path(path_type=Path), metavar="[SOURCE]...")
@flags.build
@flags.as_json
@click.option("-o", "output", type=click.Path(path_type=Path), help="Save the report as JSON.")
@click.option("--pid", type=click.IntRange(min=1), help="Describe this running process.")
def command(
    sources: tuple[Path, ...],
    build: dict[str, Any],
    as_json: bool,
    output: Path | None,
    pid: int | None,
) -> None:
    """Report the compiler, driver, devices and cache, and what each SOURCE compiles to."""
    builds = [{**build, "source": source} for source in sources]
    report = gather.report(pid) if pid else gather.of_machine(builds, build["compiler"])
    if output:
        document.write(report, output)
    if as_json:
        print_json(document.to_document(report))
    else:
        _show(report)
    raise SystemExit(any(finding.severity is Severity.ERROR for finding in report.findings))


def _show(report: Report) -> None:
    for section in layout.sections(report, size):
        say(section.title)
        print_table((("", *row) for row in section.rows), section.header and ("", *section.header))
        say()
    for finding in report.findings:
        say(f"{finding.severity}: {finding}\n  {finding.remedy}")
    say(f"identity {report.digest}")
