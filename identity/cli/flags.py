"""The flags that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

FILE = click.Path(path_type=Path, dir_okay=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")

_BUILD = (
    click.option("-I", "include_dirs", multiple=True, metavar="DIR", help="An include folder."),
    click.option("-D", "defines", multiple=True, metavar="NAME=VALUE", help="A macro."),
    click.option("--option", "options", multiple=True, metavar="OPT", help="For the compiler."),
    click.option("--arch", metavar="ARCH", help="Such as sm_90.  [default: the device's]"),
    click.option(
        "--kind",
        type=click.Choice(["cubin", "ptx", "ltoir", "fatbin", "object"]),
        default="cubin",
        show_default=True,
    ),
    click.option(
        "--compiler",
        type=click.Choice(["nvrtc", "nvcc", "tileiras"]),
        default="nvrtc",
        show_default=True,
    ),
    click.option("--name-expression", "names", multiple=True, metavar="EXPR", help="As in k<int>."),
)


def build(command: Command) -> Command:
    """Add the flags that say how to compile. They arrive as `build`: keywords for `compile`."""

    @functools.wraps(command)
    def gather(defines: tuple[str, ...], options: tuple[str, ...], **given: Any) -> None:
        keywords = ("include_dirs", "arch", "kind", "compiler", "names")
        build = {name: given.pop(name) for name in keywords}
        build["options"] = (*(f"-D{define}" for define in defines), *options)
        command(build=build, **given)

    return functools.reduce(lambda inner, flag: flag(inner), reversed(_BUILD), gather)
