"""`identity bridge`"""

import contextlib
from functools import partial
from pathlib import Path

import click

from identity.cli.terminal import say

_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)


@click.command("bridge")
@click.option("--job", required=True, type=_PATH, help="Where the client writes job records.")
@click.option("--done", required=True, type=_PATH, help="Where the bridge answers.")
@click.option("--ram", type=_PATH, help="Version 1: the guest's memory, grown to 4 GiB.")
@click.option("--bridge", "version_2", is_flag=True, help="Speak version 2, with --in and --out.")
@click.option("--in", "source", type=_PATH, help="Version 2: the input data.")
@click.option("--out", "target", type=_PATH, help="Version 2: the output data.")
@click.option("--once", is_flag=True, help="Exit after one job.")
@click.option(
    "--poll-ms", type=click.IntRange(0, 3_600_000), help="[default: 10; 50 with --bridge]"
)
def command(
    job: Path,
    done: Path,
    ram: Path | None,
    version_2: bool,
    source: Path | None,
    target: Path | None,
    once: bool,
    poll_ms: int | None,
) -> None:
    """Run the self-test's kernels for a client that has no GPU, through job and done files."""
    # These imports are slow, and listing the commands imports this module, so they are made here.
    from identity.bridge import server, transport
    from identity.cache import compile
    from identity.verify import known_answers

    files: transport.Ram | transport.Files
    if version_2 and source and target and not ram:
        files = transport.Files(job, done, source, target)
    elif ram and not (version_2 or source or target):
        files = transport.Ram(job, done, ram)
    else:
        raise click.UsageError(
            "give --ram for version 1, or --bridge, --in and --out for version 2"
        )
    if poll_ms is None:
        poll_ms = 50 if version_2 else 10
    if ram and not ram.exists():
        raise click.UsageError(f"the RAM file {ram} must exist")
    gpu = known_answers.gpu("the bridge")
    execute = partial(server.on_gpu, compile(known_answers.SOURCE).load())
    done.parent.stat()
    files.prepare()
    _log(f"serving {job} in version {files.version} on {gpu.name}")
    server.Bridge(files, execute, gpu.name, _log).serve(poll_ms / 1000, once)


def _log(line: str) -> None:
    # A closed pipe or a full disk must not cost a job its answer.
    with contextlib.suppress(OSError):
        say(line, err=True)
