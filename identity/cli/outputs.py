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
        taken.add(os.path.realpath(output))
