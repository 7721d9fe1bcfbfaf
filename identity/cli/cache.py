"""`identity cache`"""

import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from identity import settings
from identity.artifacts import Origin
from identity.cache import Artifact, described
from identity.cache.compiling.arguments import choose, make_job
from identity.cache.compiling.dry_run import Explanation, ReadOnlyStore, explain_job
from identity.cache.local import maintenance
from identity.cache.local import store as stores
from identity.cache.local.eviction import Removal
from identity.cache.local.store import Store
from identity.cli import flags, fleet
from identity.cli.group import Group
from identity.cli.terminal import amount, print_json, print_table, say, size
from identity.errors import InputError, ToolchainError
from identity.launcher import command as commands
from identity.launcher import jobs
from identity.launcher.command import Declined
from identity.text import count
from identity.toolchain.nvcc.arguments import ShellSyntax

if TYPE_CHECKING:
    from identity.cache.shared.inventory import Inventory


@click.group("cache", cls=Group, commands=[fleet.warm, fleet.export, fleet.import_])
def command() -> None:
    """Inspect and look after the compile cache."""


@command.command("stats")
@flags.as_json
def stats(as_json: bool) -> None:
    """Show the size and the counters."""
    stats = maintenance.stats(stores.current())
    if as_json:
        return print_json(stats)
    cap = f" of {size(stats.cap)}" if stats.cap else ""
    return print_table(
        [
            ("store", stats.path),
            ("entries", stats.entries),
            ("size", size(stats.bytes) + cap),
            *((f"hits, {origin}", n) for origin, n in stats.hits.items()),
            ("misses", stats.misses),
            *((f"not cached: {code}", n) for code, n in stats.uncached.items()),
            ("evictions", stats.evictions),
            ("damaged entries met", stats.damaged),
            ("I/O errors", stats.io_errors),
            ("remote errors", stats.remote_errors),
        ]
    )


@command.command("list", short_help="List the entries, here and on the remote.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    metavar="N",
    help="List this many of the remote's objects.",
)
@flags.as_json
def list_entries(limit: int | None, as_json: bool) -> None:
    """List the entries, most recently used first, and then those of the remote.

    With --limit 0 the remote is not asked.
    """
    entries = maintenance.listing(stores.current())
    has_remote = bool(settings.text("IDENTITY_REMOTE")) and limit != 0
    if as_json:
        of_remote = {"remote": _as_document(_inventory(limit))} if has_remote else {}
        return print_json({"entries": entries, **of_remote})
    if entries:
        rows = (
            (e.key[:12], e.name, e.kind, e.arch or "", size(e.bytes), e.headers, e.last_used)
            for e in entries
        )
        print_table([("key", "name", "kind", "target", "size", "headers", "last used"), *rows])
    else:
        say("The local cache is empty." if has_remote else "The cache is empty.")
    return _show_remote(_inventory(limit)) if has_remote else None


def _inventory(limit: int | None) -> "Inventory":
    from identity.cache.shared import inventory

    most = limit or inventory.MOST_LISTED
    return inventory.take(most, most)


def _as_document(found: "Inventory") -> dict[str, object]:
    problem = found.setting_problem or found.read_problem or found.key_problem
    return {"url": found.url, "problem": problem, "more": found.more, "entries": found.entries}


def _show_remote(found: "Inventory") -> None:
    name, entries = f"The remote {found.url or ''}".rstrip(), found.entries
    say()
    if not entries and (problem := found.setting_problem or found.read_problem):
        say(f"{name} cannot be listed: {problem}. `identity audit` says what to do.")
        return
    if found.more:
        say(f"{name} holds more than is listed here; --limit lists more.")
    else:
        say(f"{name} holds {count(len(entries), 'entry', 'entries')}.")
    rows = (
        (e.key[:12], e.name or "", e.kind or "", e.arch or "", size(e.bytes), e.pushed, e.signer,
         f"{e.state}: {e.problem}" if e.problem else e.state)
        for e in entries
    )  # fmt: skip
    if entries:
        print_table([("key", "name", "kind", "target", "size", "pushed", "signer", "state"), *rows])
    if unread := sum(entry.state == "unread" for entry in entries):
        limits = "they are gone, or the time or the bytes for reading ran out"
        say(f"{unread} not read: {found.key_problem or found.read_problem or limits}.")


@command.command("explain", short_help="Say whether a source would hit, and if not, why.")
@click.argument("source")
@click.argument("arguments", nargs=-1, metavar="[ARGS]...")
@flags.build
@flags.as_json
def explain_source(
    source: str, arguments: tuple[str, ...], build: dict[str, Any], as_json: bool
) -> None:
    """Say whether SOURCE would hit, here or on the remote, and if not, why. Changes nothing.

    For the name of a Triton kernel, or a Python file of them, say why each was last compiled. For a
    command of a build, give it after two dashes: explain -- nvcc -c k.cu
    """
    if arguments and source.endswith(".cu"):
        raise click.UsageError("Give one SOURCE, or two dashes and then a command of nvcc.")
    if not arguments and (builds := _of_triton(stores.current(), Path(source))):
        return _explain_builds(stores.current(), builds, as_json)
    store = ReadOnlyStore()
    if arguments:
        answers = [_of_command(store, [source, *arguments])]
    else:
        each = list(flags.each_target(build))
        answers = [
            (f"{source} for {one['arch']}" if each[1:] else source, _of_file(store, source, one))
            for one in each
        ]
    if as_json:
        documents = [answer for _, answer in answers]
        if len(documents) == 1:
            return print_json(documents[0])
        return print_json({"targets": dict(zip(build["arch"], documents, strict=True))})
    for subject, answer in answers:
        _show_explanation(subject, answer)
    is_bare = not (arguments or build["include_dirs"] or build["options"])
    if is_bare and not all(answer.hit for _, answer in answers):
        _show_listed_flags(source)
    return None


def _show_listed_flags(source: str) -> None:
    """`warm` builds a listed kernel with its listed flags, which a user easily leaves out here."""
    from identity.policies import rules

    with contextlib.suppress(InputError):  # Faulty rules are for `audit` and `warm` to report.
        project = rules.find()
        for kernel in project.kernels:
            build = next(kernel.builds())
            words = [word for folder in build["include_dirs"] for word in ("-I", folder)]
            words += [f"--option={option}" for option in build["options"]]
            if words and os.path.realpath(kernel.source) == os.path.realpath(source):
                say(f"{project.path} lists it with: {shlex.join(words)}")


def _show_explanation(subject: str, answer: Explanation) -> None:
    if answer.hit:
        where = " on the remote" if answer.origin is Origin.REMOTE else ""
        say(f"{subject} hits {answer.nearest:.12}{where}.")
        return
    nearest = f" Compared with {answer.nearest:.12}:" if answer.nearest else ""
    say(f"{subject} misses.{nearest}")
    for line in (*answer.reasons, *(f"cannot be cached: {finding}" for finding in answer.findings)):
        say(f"  {line}")
    if answer.setting:
        say(f"A compile would fail, because {answer.setting} is set.")


def _of_file(store: ReadOnlyStore, source: str, build: dict[str, Any]) -> Explanation:
    asked = build["arch"], build["kind"], build["options"]
    tools, build["options"] = choose(build.pop("compiler"), store.hashes, *asked)
    job = make_job(tools, Path(source), name=None, headers=None, **build)
    return explain_job(store, tools, job)


def _of_command(store: ReadOnlyStore, words: list[str]) -> tuple[str, Explanation]:
    try:
        command, options = commands.read(words)
        commands.check(command, options, os.environ)
        with jobs.prepared(command, store, os.environ) as (tools, job, _):
            return command.source, explain_job(store, tools, job)
    except (Declined, ShellSyntax, ToolchainError) as error:  # The launcher hands these over.
        reason = str(error).partition("\n")[0]
        return "This command", Explanation(False, None, (f"it is left to nvcc: {reason}",))


def _of_triton(store: Store, source: Path) -> list[Artifact]:
    if source.suffix != ".py" and source.is_file():
        return []
    store.require()
    if source.suffix != ".py":
        return [*filter(None, [described.latest(store, str(source))])]
    try:
        names = re.findall(r"^\s*def (\w+)", source.read_text(errors="replace"), re.MULTILINE)
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}") from None
    if builds := [*filter(None, (described.latest(store, name) for name in dict.fromkeys(names)))]:
        return builds
    raise InputError(f"the cache has no Triton kernel of {source}; run it under identity.install()")


def _explain_builds(store: Store, builds: list[Artifact], as_json: bool) -> None:
    reasons = [described.reasons(store, b.name, b.described or {}, str(b.key)) for b in builds]
    pairs = list(zip(builds, reasons, strict=True))
    if as_json:
        kernels = [{"name": build.name, "key": build.key, "reasons": why} for build, why in pairs]
        return print_json({"kernels": kernels})
    for build, why in pairs:
        say(f"{build.name} was last compiled as {build.key:.12}, because:")
        for reason in why:
            say(f"  {reason}")
    return None


@command.command("verify")
@click.option("--repair", is_flag=True, help="Remove what is damaged.")
@flags.as_json
def check(repair: bool, as_json: bool) -> None:
    """Check every entry. Exit status 1 if one is damaged."""
    result = maintenance.check(stores.current(), repair=repair)
    if as_json:
        print_json(result)
    else:
        for name, reason in result.damaged.items():
            say(f"{name}: {reason}")
        say(f"{result.checked} files checked, {len(result.damaged)} damaged.")
        if result.damaged:
            say("They were removed." if repair else "They are never served; --repair removes them.")
    raise SystemExit(1 if result.damaged else 0)


@command.command("prune")
@click.option("--max-size", metavar="SIZE", help="Such as 500M.  [default: IDENTITY_CACHE_SIZE]")
@flags.as_json
def prune(max_size: str | None, as_json: bool) -> None:
    """Evict the least recently used entries, and abandoned files."""
    limit = None if max_size is None else settings.parse_size(max_size, "--max-size")
    _report(maintenance.prune(stores.current(), limit), as_json)


@command.command("clear")
@flags.as_json
def clear(as_json: bool) -> None:
    """Remove every entry, and zero the counters."""
    _report(maintenance.clear(stores.current()), as_json)


def _report(removal: Removal, as_json: bool) -> None:
    if as_json:
        print_json(removal._asdict())
    else:
        say(f"Removed {amount(removal.entries, removal.bytes)}; {size(removal.bytes_left)} left.")
