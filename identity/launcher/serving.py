"""One command: answered from the cache, compiled into it, or declined and counted."""

import contextlib
from collections.abc import Mapping, Sequence

from identity import settings
from identity.cache import Artifact, outcomes
from identity.cache.compiling.compilation import obtain
from identity.cache.local import counters
from identity.cache.local import store as stores
from identity.cache.local.store import Store
from identity.errors import (
    CacheMissError,
    CompileError,
    InputError,
    ToolchainError,
    UncacheableError,
)
from identity.launcher import command as commands
from identity.launcher import jobs, outputs, process
from identity.launcher.command import Command, Declined, Reason
from identity.toolchain import confinement, placement
from identity.toolchain.nvcc import Nvcc
from identity.toolchain.nvcc.arguments import ShellSyntax

# Every launcher of a build saves its counts, and each holds their lock for about a millisecond.
_SECONDS_FOR_COUNTS = 5


def serve(words: Sequence[str]) -> int | None:
    """The exit status, or None if nvcc is to take over."""
    confinement.is_in_foreground, outcomes.warns_of_findings = True, False
    store, variables, command = stores.for_compiling(), process.environment(), None
    records = settings.text("IDENTITY_BUILD_RECORD")
    records = records and settings.expand_home(records)
    try:
        command, options = commands.read(words)
        commands.check(command, options, variables)
        artifact = _answer(command, store, variables)
        if records:
            from identity.launcher import build_record

            build_record.add(records, command, artifact)
        return 0
    except Declined as declined:
        store.counts[f"uncached.{declined.reason}"] += 1
        if not (records and command):
            return None
        from identity.launcher import build_record

        return build_record.run(records, words, command, declined)
    except (CacheMissError, UncacheableError):
        raise
    except Exception:
        store.counts[f"uncached.{Reason.LAUNCHER_FAULT}"] += 1
        raise
    finally:
        with contextlib.suppress(InputError):  # A compile reports a bad setting.
            counters.flush(store, _SECONDS_FOR_COUNTS)


def _answer(command: Command, store: Store, variables: Mapping[str, str]) -> Artifact:
    try:
        with jobs.prepared(command, store, variables) as (tools, job, base):
            artifact = obtain(store, tools, job, {}, strict=None)
    except ShellSyntax as error:
        raise Declined(Reason.SHELL_SYNTAX, str(error)) from None
    except CompileError:
        raise Declined(Reason.COMPILE_FAILED, f"{command.source} does not compile") from None
    except ToolchainError as error:
        raise Declined(Reason.UNSUPPORTED_COMPILER, str(error).partition("\n")[0]) from None
    # The output comes last, since a build tool takes it to mean that the command has finished.
    if command.depfile:
        given = placement.paths_in(command.options)
        respelt = dict(zip(placement.paths_in(job.options), given, strict=True))
        respelt[""] = base and f"{base}/"
        is_gcc = not isinstance(tools, Nvcc) or tools.installed.is_gcc
        headers = outputs.headers_of(artifact, respelt, is_gcc=is_gcc)
        outputs.write(command.depfile.path, outputs.rules(command.depfile, command.source, headers))
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(outputs.log_for(artifact.log, variables))
    outputs.write(command.output, artifact.data)
    return artifact
