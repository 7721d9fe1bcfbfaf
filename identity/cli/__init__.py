"""The command line.

Exit status: 0 fine, 1 a finding or a difference, 2 it could not do its job, 130 interrupted.
"""

import contextlib
import io
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NoReturn

import click

from identity.cli.group import Group
from identity.errors import IdentityError
from identity.text import one_line, paragraph
from identity.version import __version__

INTERRUPTED = 130

# Each is `command` in the module of its name. The summaries stand here, so that neither the help
# nor one command waits for the imports of all.
_TASKS = {
    "Find out why runs differ": {
        "reproduce": "Run a script twice, and name the first operation that differs.",
        "diff": "Compare two runs, machines or cubins.",
    },
    "Run a job": {
        "run": "Run a script with its graphs guarded, and keep a report.",
    },
    "Build faster, and never stale": {
        "wrap": "Cache an nvcc command, as CMake's or Make's launcher.",
        "compile": "Compile one CUDA source through the cache.",
        "cache": "Explain a miss; list, warm, export or prune the cache.",
    },
    "Audit and sign": {
        "audit": "Report on this machine, a running job or a build.",
        "keygen": "Make a key pair, to sign reports and kernels.",
        "verify": "Check the signature of a report.",
    },
    "Test kernels and GPUs": {
        "selftest": "Check that this GPU gives known answers.",
        "ledger": "Show which claims about kernels were verified.",
        "bridge": "Run the self-test's kernels for a client that has no GPU.",
    },
}
_COMMANDS = sorted(name for commands in _TASKS.values() for name in commands)


class _Failure(click.ClickException):
    exit_code = 2


class _Main(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"identity.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for task, commands in _TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), text) for name, text in commands.items()])

    def invoke(self, ctx: click.Context) -> Any:
        with _as_exit_status(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return super().invoke(ctx)


@contextlib.contextmanager
def _as_exit_status() -> Iterator[None]:
    """Click would give status 1 for each of these, which here stands for a finding."""
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nInterrupted.", err=True)
        raise SystemExit(INTERRUPTED) from None
    except BrokenPipeError:
        raise
    except (IdentityError, OSError) as error:
        raise _Failure(paragraph(str(error))) from error
    except UnicodeEncodeError as error:
        advice = f"cannot be written in {error.encoding}; use a UTF-8 locale, or set PYTHONUTF8=1"
        raise _Failure(f"{error.object!r:.200} {advice}") from error
    except click.UsageError as error:
        if "\n" in error.message:  # Click repeats an argument that it does not expect.
            raise click.UsageError(one_line(error.message), error.ctx) from error
        raise


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {paragraph(str(message))}", err=True)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Reproducible, auditable CUDA builds and runs."""


def start(name: str | None) -> None:
    """Run the command as this process's program."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(prog_name=name)
    except SystemExit as end:
        if end.code == INTERRUPTED and threading.active_count() > 1:
            _leave_now()
        raise


def _leave_now() -> NoReturn:
    """Python would wait for the threads that compile, which can take minutes."""
    from identity.toolchain import programs, scratch

    programs.kill_all()
    scratch.remove_all()
    os._exit(INTERRUPTED)
