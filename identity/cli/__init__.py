"""The command line. Exit status: 0 fine, 1 a finding or a difference, 2 it could not do its job."""

import warnings
from importlib import import_module
from typing import Any

import click

from identity.errors import IdentityError
from identity.text import printable
from identity.version import __version__

# Each is `command` in the module of its name, which is imported only when it runs.
_COMMANDS = (
    "audit",
    "bridge",
    "cache",
    "compile",
    "diff",
    "keygen",
    "ledger",
    "reproduce",
    "run",
    "selftest",
    "verify",
    "wrap",
)


class _Failure(click.ClickException):
    exit_code = 2


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"identity.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (IdentityError, OSError) as error:
            raise _Failure(printable(str(error))) from error


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Reproducible, auditable CUDA builds and runs."""
