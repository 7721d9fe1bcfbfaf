"""`identity compile`"""

import os
from pathlib import Path
from typing import Any

import click

from identity import cache, settings
from identity.cli import flags
from identity.cli.outputs import check_outputs
from identity.cli.terminal import print_json, say, size
from identity.errors import InputError
from identity.headers.manifest import locate
from identity.text import with_names_escaped


@click.command("compile")
@click.argument("source", type=click.Path(path_type=Path))
@click.option("-o", "output", required=True, type=flags.FILE, metavar="FILE", help="The binary.")
@flags.build
@flags.as_json
def command(source: Path, output: Path, build: dict[str, Any], as_json: bool) -> None:
    """Compile SOURCE through the cache."""
    settings.check()
    check_outputs([output], [source])
    # `compile -o *.cu` would otherwise overwrite the first source.
    if output.suffix == ".cu" and output.exists():
        raise InputError(f"{output} exists and is a source; choose another name")
    build, *others = flags.each_target(build)
    if others:
        raise InputError(
            f"a {build['kind']} has one target; for several in {output}, "
            "add --compiler nvcc --kind fatbin"
        )
    artifact = cache.compile(source, **build)
    if output.exists() and artifact.inputs:
        headers = (locate(name, artifact.roots) for name in artifact.inputs.manifest.files)
        if any(map(output.samefile, filter(os.path.exists, headers))):
            raise InputError(f"{output} is a header of {source}; choose another name")
    output.write_bytes(artifact.data)
    if artifact.log:
        click.echo(with_names_escaped(artifact.log.rstrip()), err=True)
    if as_json:
        fields = ("name", "arch", "kind", "key", "digest", "origin", "findings", "symbols", "log")
        print_json({field: getattr(artifact, field) for field in fields})
    else:
        what = f"{artifact.kind} for {artifact.arch}, {size(len(artifact.data))}"
        say(f"{output}: {what}, {artifact.origin}, sha256 {artifact.digest:.12}")
