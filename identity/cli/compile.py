"""`identity compile`"""

from pathlib import Path
from typing import Any

import click

from identity import cache
from identity.cli import flags
from identity.cli.terminal import print_json, say, size
from identity.errors import InputError


@click.command("compile")
@click.argument("source", type=click.Path(path_type=Path))
@click.option("-o", "output", required=True, type=click.Path(path_type=Path), help="The binary.")
@flags.build
@flags.as_json
def command(source: Path, output: Path, build: dict[str, Any], as_json: bool) -> None:
    """Compile SOURCE through the cache."""
    artifact = cache.compile(source, **build)
    if output.exists() and output.samefile(source):
        raise InputError(f"{output} is the source itself; choose another name for the output")
    output.write_bytes(artifact.data)
    if artifact.log:
        say(artifact.log.rstrip(), err=True)
    if as_json:
        fields = ("name", "arch", "kind", "key", "digest", "origin", "findings", "symbols", "log")
        print_json({field: getattr(artifact, field) for field in fields})
    else:
        what = f"{artifact.kind} for {artifact.arch}, {size(len(artifact.data))}"
        say(f"{output}: {what}, {artifact.origin}, sha256 {artifact.digest:.12}")
