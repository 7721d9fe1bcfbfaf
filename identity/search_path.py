"""Where our own imports are looked for. A project may have a click.py, json.py or cuda.py."""

import os
from collections.abc import Iterable

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def without_project(folders: Iterable[str], script: str = "") -> list[str]:
    """`folders`, less the working directory and the script's, unless we need what is in them."""
    try:
        project = {os.getcwd(), os.path.dirname(os.path.realpath(script or "-"))}
    except OSError:  # The working directory has been removed.
        return list(folders)
    needed = os.path.realpath(_HOME), os.path.realpath(os.path.dirname(os.__file__))
    project = {name for name in project if name not in needed and not name.endswith("-packages")}
    return [folder for folder in folders if os.path.realpath(folder) not in project]
