"""The outputs that a build has recorded, as the sources of a report."""

import os
from pathlib import Path

from identity.audit.collect import sources
from identity.audit.collect.sources import Build
from identity.audit.model import Source
from identity.files import FileHashes
from identity.findings import Finding, Severity
from identity.launcher.build_record import COMMAND_FIELDS, Step
from identity.records import replace


def describe(step: Step) -> Source:
    source = Source(
        name=os.path.basename(step.source),
        arch=step.arch,
        kind=step.kind,
        compiler="nvcc",
        options=step.options,
        key=step.key,
        artifact=step.sha256,
        size=step.size,
        origin=step.origin and step.origin.value,
        path=os.path.join(step.directory, step.source),
        roots=tuple(os.path.join(step.directory, root) for root in step.roots),
        findings=step.findings,
    )
    source = sources.with_inputs(source, step.inputs)
    # An output that is gone is no fault: pip removes its build folder.
    output = Path(step.directory, step.output)
    if step.sha256 and output.is_file() and FileHashes().sha256(output) != step.sha256:
        message = "this is no longer the file that the build recorded"
        remedy = "Build it again, with IDENTITY_BUILD_RECORD set."
        changed = Finding("output-changed", message, str(output), None, Severity.ERROR, remedy)
        return replace(source, findings=(*source.findings, changed))
    return source


def as_build(step: Step) -> Build:
    """What a rebuild needs."""
    names = *COMMAND_FIELDS, "directory", "variables"
    return {"compiler": "nvcc", **{name: getattr(step, name) for name in names}}
