"""`identity wrap`"""

import click

from identity import launcher


@click.command("wrap", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="NVCC [ARGS]...")
def command(words: tuple[str, ...]) -> None:
    """Run nvcc's own command line through the cache.

    A compile is cached, and gives the same bytes each time. Anything else is passed to NVCC
    unchanged. The exit status is nvcc's. identity-nvcc ARGS... is the same as one executable.
    """
    launcher.wrap(words)
