"""Reports and differences as one self-contained page, with no script."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import jinja2

from identity.audit.comparison.alignment import align
from identity.audit.comparison.changes import Change
from identity.audit.comparison.cubins import CubinComparison
from identity.audit.comparison.groups import Comparison
from identity.audit.model import Graph, Report
from identity.cli.views import layout, picture, spread
from identity.cli.views.text import summary
from identity.findings import Finding, Severity
from identity.graph.launches import LaunchSet
from identity.text import printable, some
from identity.trace.divergence.result import Outcome


class Part(NamedTuple):
    title: str
    sections: Sequence[layout.Section] = ()
    pictures: Sequence[picture.Picture] = ()


def of_report(report: Report, baseline: tuple[str, Report, Sequence[Change]] | None = None) -> str:
    parts: list[Part] = []
    if baseline:
        name, before, changes = baseline
        parts += _difference(f"Since {name}", changes, (name, before), ("this report", report))
    pictures = [
        picture.of_launches(f"Graph {number}, captured at {graph.place}", graph.launches)
        for number, graph in enumerate(_graphs(report), 1)
    ]
    return _render(
        title=f"Audit of {report.runtime.host.name}",
        subtitle=f"{report.created} · identity {report.digest}",
        verdict=summary(report),
        tone=next((f.severity for f in report.findings if f.severity is not Severity.INFO), "good"),
        findings=dict.fromkeys(report.findings, ""),
        parts=[*parts, Part("", pictures=pictures), Part("", layout.sections(report))],
    )


def of_comparison(
    comparison: Comparison, reports: Mapping[str, Report], outcome: Outcome | None = None
) -> str:
    holders: dict[Finding, list[str]] = {}
    for name, report in reports.items():
        for finding in report.findings:
            holders.setdefault(finding, []).append(name)
    parts = [Part("", [layout.groups(comparison)])] if len(reports) > 2 else []
    for before, after, changes in layout.pairs(comparison):
        title = f"{after} against {before}" if len(reports) > 2 else ""
        parts += _difference(title, changes, (before, reports[before]), (after, reports[after]))
    order = list(Severity)
    tone = "good" if comparison.same else "error"
    if outcome and outcome.is_same and not comparison.same:
        tone = "warning"  # The headline says that the bits agree, but the reports differ.
    return _render(
        outcome._replace(notes=comparison.notes) if outcome else None,
        title="Difference",
        subtitle=some(list(reports)),
        verdict=comparison.verdict,
        tone=tone,
        findings={
            finding: "in all" if len(names) == len(reports) else f"in {some(names)}"
            for finding, names in sorted(holders.items(), key=lambda f: order.index(f[0].severity))
        },
        parts=parts,
    )


def of_traces(outcome: Outcome, subtitle: str) -> str:
    return _render(
        outcome,
        title="Difference",
        subtitle=subtitle,
        verdict=outcome.summary,
        tone="good" if outcome.is_same else "error",
        findings={},
        parts=[],
    )


def of_cubins(comparison: CubinComparison, before: str, after: str) -> str:
    return _render(
        title="Difference",
        subtitle=f"{before}, {after}",
        verdict=comparison.verdict,
        tone="good" if comparison.same else "error",
        findings={},
        parts=[Part("", layout.differences(comparison.changes, before, after))],
    )


def _difference(
    title: str, changes: Sequence[Change], before: tuple[str, Report], after: tuple[str, Report]
) -> Iterator[Part]:
    pictures = []
    for number, pair in enumerate(zip_longest(_graphs(before[1]), _graphs(after[1])), 1):
        steps = align(*(graph.launches if graph else LaunchSet(()) for graph in pair))
        pictures.append(picture.of_steps(f"Graph {number}", steps, before[0], after[0]))
    sections = layout.differences(changes, before[0], after[0])
    if sections or pictures:
        yield Part(title, sections[:1], pictures)
        yield Part("", sections[1:])


def _graphs(report: Report) -> tuple[Graph, ...]:
    return report.runtime.live.graphs if report.runtime.live else ()


def _printable(value: object) -> object:
    """What a macro gives is already escaped, and it must stay marked as such."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text else value


def _render(outcome: Outcome | None = None, **values: object) -> str:
    engine = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    engine.globals["some"] = some
    return engine.get_template("page.html.j2").render(
        **values,
        outcome=outcome,
        grid=spread.of_outcome(outcome) if outcome else None,
        width=picture.COLUMNS * picture.PITCH,
        side=picture.MARK,
    )
