"""`identity cache warm`, `export` and `import`"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from identity import settings
from identity.cache.local import store as stores
from identity.cli import flags
from identity.cli.terminal import amount, print_json, say
from identity.errors import InputError
from identity.text import one_line, paragraph

if TYPE_CHECKING:
    from identity.cache.compiling.warming import Warmed
    from identity.cache.shared.bundles import Summary


@click.command("warm", short_help="Compile the project's listed kernels ahead of its jobs.")
@click.option("--rules", "path", metavar="FILE", help="[default: the nearest pyproject.toml]")
@flags.targets("In place of those listed.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="[default: one for each core]")
@flags.as_json
def warm(path: str | None, arch: tuple[str, ...], jobs: int | None, as_json: bool) -> None:
    """Compile the project's listed kernels for each of their architectures.

    With a remote and a signing key, push them too. Exit status 1 if one is left out.
    """
    from identity.cache.compiling import warming

    settings.check()
    builds = _builds(path, arch)
    results = []
    for count, result in enumerate(warming.warm(builds, jobs), 1):
        results.append(result)
        what = " ".join(filter(None, (result.source, *result.options, result.arch)))
        line = one_line(f"[{count}/{len(builds)}] {what}: {_state(result)}")
        click.echo(f"{line}: {paragraph(result.error)}" if result.error else line, err=True)
    if as_json:
        print_json({"kernels": sorted(results, key=lambda r: (r.source, r.options, str(r.arch)))})
    else:
        states = Counter(map(_state, results))
        shared = sum(result.shared for result in results)
        counts = ", ".join(f"{count} {word}" for word, count in sorted(states.items()))
        say(counts + (f"; {shared} on the remote." if shared else "."))
    is_reader = settings.text("IDENTITY_REMOTE") and not settings.text("IDENTITY_SIGNING_KEY")
    if is_reader and any(result.origin == "compiled" for result in results):
        say("Nothing was pushed, as IDENTITY_SIGNING_KEY is not set.", err=True)
    raise SystemExit(any(result.error for result in results))


def _state(result: "Warmed") -> str:
    words = {"compiled": "compiled", "remote": "fetched"}
    return "failed" if result.error else words.get(str(result.origin), "cached")


def _builds(path: str | None, targets: tuple[str, ...]) -> list[dict[str, Any]]:
    from identity.policies import rules

    project = rules.read(path) if path else rules.find()
    if not project.kernels:
        raise InputError(
            f"{project.path or 'this project'} lists no kernels; add [[tool.identity.kernels]] "
            "with a `source` to pyproject.toml, or pass --rules"
        )
    return [build for kernel in project.kernels for build in kernel.builds(targets)]


@click.command("export")
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("--key", metavar="FILE", help="A private key.  [default: IDENTITY_SIGNING_KEY]")
@flags.listed("--name", "names", are_paths=True, metavar="NAME,...", help="Such as 'gemm*'.")
@flags.targets("Only for these targets.")
@flags.as_json
def export(
    bundle: Path, key: str | None, names: tuple[str, ...], arch: tuple[str, ...], as_json: bool
) -> None:
    """Write the cache's entries to BUNDLE, one signed file."""
    from identity.cache.shared import bundles

    _report("Exported", bundles.export(stores.current(), bundle, key, names, arch), as_json)


@click.command("import")
@click.argument("bundle", type=click.Path(path_type=Path))
@flags.listed(
    "--trust", are_paths=True, metavar="KEY.pub,...", help="[default: IDENTITY_TRUSTED_KEYS]"
)
@flags.as_json
def import_(bundle: Path, trust: tuple[str, ...], as_json: bool) -> None:
    """Check all of BUNDLE, and then store its entries."""
    from identity.cache.shared import bundles

    _report("Imported", bundles.import_(stores.current(), bundle, trust), as_json)


def _report(verb: str, summary: "Summary", as_json: bool) -> None:
    if as_json:
        print_json(summary)
    else:
        entries = amount(summary.entries, summary.bytes)
        say(f"{verb} {entries}, signed by the key {summary.signer:.16}.")
