"""Reports and differences in a terminal."""

import textwrap
from collections.abc import Iterable

import click

from identity.audit.model import Report
from identity.cli.terminal import print_table
from identity.cli.views import layout
from identity.findings import Severity
from identity.text import count, one_line, paragraph

_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.INFO: "blue"}


def show_report(report: Report) -> None:
    """Findings are printed last, so that they stay on the screen."""
    for section in layout.sections(report):
        heading(section.title)
        show_rows(section)
    if report.findings:
        heading("Findings")
    for finding in report.findings:
        severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
        place = ":".join(str(part) for part in (finding.file, finding.line) if part)
        click.echo(f"  {severity} [{one_line(finding.code)}] {one_line(place)}".rstrip())
        for text in filter(None, (finding.message, finding.remedy)):
            click.echo(f"    {paragraph(text, '    ')}")
    if report.findings:
        click.echo()
    click.echo(f"identity {report.digest}")
    click.echo(summary(report))


def show_rows(section: layout.Section) -> None:
    print_table(filter(None, (section.header, *section.rows)), indent="  ")
    click.echo()


def show_differences(sections: Iterable[layout.Section]) -> None:
    for section in sections:
        heading(section.title)
        for area, subject, before, after in (map(one_line, row) for row in section.rows):
            label = f"  {area:9} {subject}".rstrip()
            if before == after == "unknown":
                click.echo(label)
            elif len(label + before + after) < 94:
                click.echo(f"{label}: {before} -> {after}")
            else:
                click.echo(f"{label}:\n{'':14}   {before}\n{'':14}-> {after}")
        for note in section.notes:
            click.echo(textwrap.fill(note, 100, initial_indent="  ", subsequent_indent="  "))
        click.echo()


def heading(text: str) -> None:
    click.secho(one_line(text), bold=True)


def summary(report: Report) -> str:
    severities = [finding.severity for finding in report.findings]
    words = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.INFO: "note"}
    parts = [count(severities.count(s), word) for s, word in words.items() if s in severities]
    return f"{', '.join(parts) or 'No findings'}."
