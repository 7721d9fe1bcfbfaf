"""Making sure, before the work, that its results can be written and destroy nothing."""

import os
from collections.abc import Iterable
from pathlib import Path

from identity.errors import InputError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    taken = {os.path.realpath(path) for path in inputs if path}
    for output in filter(None, outputs):
        if os.path.realpath(output) in taken:
            raise InputError(f"{output} is also an input or another output; choose another name")
        if not output.parent.is_dir():
            raise InputError(f"{output} cannot be written: there is no folder {output.parent}")
        if not os.access(output if output.exists() else output.parent, os.W_OK):
            raise InputError(f"{output} cannot be written: permission denied; choose another name")
        taken.add(os.path.realpath(output))


def check_script(script: str, is_module: bool) -> None:
    if not (is_module or script == "-" or os.path.exists(script)):
        raise InputError(f"{script} cannot be run: there is no such file")


def spare_other_files(*, report: Path | None = None, page: Path | None = None) -> None:
    """A slip such as `audit -o *.cu` or `diff --html *.json` must not overwrite an input."""
    for output, what, beginning in ((report, "report", b"{"), (page, "page", b"<")):
        if output and output.is_file():
            with open(output, "rb") as file:
                if file.read(1) not in (b"", beginning):
                    raise InputError(f"{output} exists and is not a {what}; choose another name")
