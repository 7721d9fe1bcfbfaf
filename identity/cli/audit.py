"""`identity audit`"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from identity import settings
from identity.audit import document, gather
from identity.audit.checks import enforcement
from identity.audit.collect.sources import Build
from identity.audit.comparison import scope
from identity.audit.comparison.reports import compare
from identity.audit.model import Report, Source
from identity.cli import flags
from identity.cli.flags import FILE
from identity.cli.outputs import check_outputs, spare_other_files
from identity.cli.terminal import print_json, say, say_wrapped
from identity.cli.views.text import show_report
from identity.policies import rules as project


@click.command("audit")
@click.argument("sources", nargs=-1, type=FILE, metavar="[SOURCE]...")
@flags.build
@flags.as_json
@click.option("-o", "output", type=FILE, metavar="REPORT", help="Save the report as JSON.")
@click.option("--html", type=FILE, help="Save the report as a page.")
@click.option("--pid", type=click.IntRange(min=1), metavar="PID", help="Audit a running process.")
@click.option("--from", "saved", type=FILE, metavar="REPORT", help="Audit a saved report.")
@click.option(
    "--build",
    "recorded",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="FOLDER",
    help="Audit the build that IDENTITY_BUILD_RECORD left here.",
)
@click.option("--rules", "rules_file", type=FILE, help="[default: those in pyproject.toml]")
@click.option("--against", type=FILE, metavar="REPORT", help="Fail on drift from this report.")
@click.option("--rebuild", is_flag=True, help="Check that fresh builds give the same bytes.")
@click.option("--sign", "key_file", type=FILE, metavar="KEY", help="Sign what -o or --json gives.")
def command(
    sources: tuple[Path, ...],
    build: dict[str, Any],
    as_json: bool,
    output: Path | None,
    html: Path | None,
    pid: int | None,
    saved: Path | None,
    recorded: Path | None,
    rules_file: Path | None,
    against: Path | None,
    rebuild: bool,
    key_file: Path | None,
) -> None:
    """Report what runs here, and what each SOURCE compiles to.

    With no SOURCE, the kernels that the rules list are audited. Exit status 1 if there is an
    error-level finding.
    """
    if sum(map(bool, (sources or (rebuild and not recorded), pid, saved, recorded))) > 1:
        raise click.UsageError("Give only one of SOURCE or --rebuild, --pid, --from and --build.")
    if (pid or saved or recorded) and _typed(*build, "defines"):
        raise click.UsageError(
            "With --pid, --from or --build nothing is compiled; drop those flags."
        )
    if key_file and not (output or as_json):
        raise click.UsageError("--sign needs -o or --json, to put the signed report somewhere.")

    # The arguments are checked before the builds, which may take minutes.
    settings.check()
    rules = project.read(rules_file) if rules_file else project.find()
    enforcement.validate(rules)
    typed = [{**each, "source": source} for source in sources for each in flags.each_target(build)]
    builds = typed or _listed(rules, build)
    if rebuild and not (builds or recorded):
        raise click.UsageError("--rebuild needs a SOURCE, or rules that list kernels.")
    inputs = [*(each["source"] for each in builds), saved, rules.path, against, key_file]
    check_outputs([output, html], inputs)
    spare_other_files(report=output, page=html)
    baseline = document.read(against) if against else None
    to_document = _signer(key_file) if key_file else document.to_document

    if saved:
        report = document.read(saved)
    elif pid:
        report = gather.of_process(pid, rules.variables)
    elif recorded:
        from identity.launcher import build_record

        steps = build_record.read(recorded)
        with _progress(len(steps), rebuild) as then:
            report = gather.of_build(steps, then, rules.variables)
    elif builds:
        with _progress(len(builds), rebuild) as then:
            report = gather.of_machine(builds, then=then, patterns=rules.variables)
    else:
        report = gather.of_machine(compiler=build["compiler"], patterns=rules.variables)
    changes = compare(baseline, report) if baseline else ()
    if baseline:
        report = enforcement.with_drift(report, changes, str(against))
    if rules.path:
        report = enforcement.enforce(report, rules)

    answer = to_document(report) if output or as_json else None
    if output:
        document.save(answer, output)
    if html:
        from identity.cli.views import page

        since = (str(against), baseline, changes) if baseline else None
        html.write_text(page.of_report(report, since), "utf-8")
    if as_json:
        print_json(answer)
    else:
        show_report(report)
        if baseline and not any(change.matters for change in changes):
            say(f"No drift from {against}.")
            say_wrapped(scope.statement([baseline, report]))
    raise SystemExit(1 if report.has_errors else 0)


def _listed(rules: project.Rules, given: Build) -> Sequence[Build]:
    """The project's kernels. Flags that can be repeated add to theirs, and the others replace."""
    replaced = {name: given[name] for name in _typed("kind", "compiler")}
    return [
        build
        | replaced
        | {name: (*build[name], *given[name]) for name in ("include_dirs", "options", "names")}
        for kernel in rules.kernels
        for build in kernel.builds(given["arch"])
    ]


def _typed(*parameters: str) -> list[str]:
    source = click.get_current_context().get_parameter_source
    return [name for name in parameters if source(name) is ParameterSource.COMMANDLINE]


def _signer(key_file: Path) -> Callable[[Report], dict[str, Any]]:
    from identity import signing
    from identity.audit import provenance

    key = signing.private_key(key_file)
    return lambda report: provenance.sign(report, key)


@contextlib.contextmanager
def _progress(total: int, rebuild: bool) -> Iterator[Callable[[Build, Source], Source]]:
    """What to do with each source once it is built: rebuild it if asked, and move the bar on."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from identity.audit.collect import rebuilding

    with Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("Rebuilding" if rebuild else "Building", total=total)

        def then(build: Build, source: Source) -> Source:
            source = rebuilding.rebuild(build, source) if rebuild else source
            bar.advance(task)
            return source

        yield then
