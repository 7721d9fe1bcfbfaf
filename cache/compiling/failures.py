"""What is wrong with the install, as far as it can explain why a compile failed."""

import os
import re
from pathlib import Path

from identity.findings import Finding
from identity.headers.manifest import Reader
from identity.toolchain import releases
from identity.toolchain.job import Analysis, Toolchain

# NVIDIA's front end writes "k.cu(3): error", and GCC writes "k.cu:3:10: fatal error".
_ERROR = re.compile(r"^(.+?)(?:\(\d+\)|:\d+(?::\d+)?): (?:\w+ )?error\b", re.MULTILINE)


def causes(tools: Toolchain, reader: Reader, analysis: Analysis, log: str) -> tuple[Finding, ...]:
    """`reader` and `analysis` are what the analyser made of the job that failed."""

    def resolve(path: str) -> Path:
        return Path(os.path.realpath(os.path.join(reader.directory, path)))

    # The log was decoded as UTF-8, whatever encoding the locale gives the names of files.
    named = _ERROR.findall(os.fsdecode(log.encode(errors="replace")))
    blamed = [resolve(path) for path in named if "\0" not in path]
    read = {os.path.dirname(reader.path(name)) for name, seen in reader.seen.items() if seen}
    folders = sorted({*map(resolve, read), *(file.parent for file in blamed)})
    # Headers that were not read cannot be at fault, unless it is for lacking the one asked for.
    lacks_one = any(finding.code == "missing-header" for finding in analysis.findings)
    folders += [
        root
        for root in map(resolve, reader.roots)
        if lacks_one or any(folder.is_relative_to(root) for folder in folders)
    ]
    found = tuple(releases.header_mismatches(tools.compiler, map(str, folders)))

    # Parts that do not fit fail in the toolkit's headers, or after the source has been accepted.
    toolkit = [resolve(folder) for folder in tools.include_dirs]
    if blamed and not any(map(blamed[0].is_relative_to, toolkit)):
        return found
    return (*releases.part_mismatches(tools), *found)
