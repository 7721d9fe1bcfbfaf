"""The flags that several commands share."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

FILE = click.Path(path_type=Path, dir_okay=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def listed(*names: str, are_paths: bool = False, **attributes: Any) -> Callable[[Command], Command]:
    """An option that takes a list. Its values may be given one by one, or joined by commas."""

    def parts(text: str) -> list[str]:
        # A file's name may hold a comma.
        if are_paths and ("," not in text or os.path.exists(os.path.expanduser(text))):
            return [text]
        # An empty value is kept, so that the command refuses it.
        return [*filter(None, map(str.strip, text.split(",")))] or [text]

    return _list_option(names, parts, attributes)


def targets(help: str) -> Callable[[Command], Command]:
    attributes = {"metavar": "ARCH,...", "help": help}
    return _list_option(("--arch", "arch"), lambda text: text.replace(",", " ").split(), attributes)


def _list_option(
    names: tuple[str, ...], parts: Callable[[str], list[str]], attributes: Mapping[str, Any]
) -> Callable[[Command], Command]:
    def split(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part for text in given for part in parts(text)))

    return click.option(*names, multiple=True, callback=split, **attributes)


_BUILD = (
    listed("-I", "include_dirs", are_paths=True, metavar="DIR,...", help="Include folders."),
    click.option("-D", "defines", multiple=True, metavar="NAME=VALUE", help="A macro."),
    click.option("--option", "options", multiple=True, metavar="OPT", help="For the compiler."),
    targets("Such as sm_80,sm_90.  [default: the device's]"),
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

    flagged: Command = gather
    for flag in reversed(_BUILD):
        flagged = flag(flagged)
    return flagged


def each_target(build: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """One build for each target, except that a fatbin or an object holds them all."""
    if len(build["arch"]) < 2 or build["kind"] in ("fatbin", "object"):
        yield {**build, "arch": ",".join(build["arch"]) or None}
    else:
        yield from ({**build, "arch": arch} for arch in build["arch"])
