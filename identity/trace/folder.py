"""The folder beside a report, which has a trace for each process of the run."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from identity.errors import InputError
from identity.trace.file import SUFFIX, Trace
from identity.trace.model import process_label
from identity.trace.plan import Plan

_FILE = re.compile(rf"([0-9a-f]{{16}})\.\d+\.\d+{re.escape(SUFFIX)}")


def begin(report: Path, operations: Sequence[tuple[int, int]] = ()) -> Plan:
    """The plan for a run whose report will take this one's place. Raises OSError."""
    folder = report.absolute().with_name(f"{report.stem}.trace")
    if folder.name == report.name or (folder.exists() and not folder.is_dir()):
        raise InputError(f"{folder} is in the way of the trace's folder; give -o another name")
    folder.mkdir(exist_ok=True)
    _remove_replaced(folder, report)
    return Plan(str(folder), os.urandom(8).hex(), operations)


def _remove_replaced(folder: Path, report: Path) -> None:
    """Only the trace of the report that is being replaced goes, unless a copy still leads to it."""
    files = [(match[1], path) for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))]
    runs = {run for run, _ in files}
    replaced = _mentioned(runs, report)
    for other in report.parent.iterdir() if replaced else ():
        if other.name != report.name and ".json" in other.name:
            replaced -= _mentioned(replaced, other)
    for run, path in files:
        if run in replaced:
            path.unlink(missing_ok=True)


def _mentioned(runs: set[str], report: Path) -> set[str]:
    with contextlib.suppress(OSError):
        if runs and report.is_file():
            data = report.read_bytes()
            return {run for run in runs if run.encode() in data}
    return set()


def traces(link: str, report: Path) -> dict[int | str, Trace] | None:
    """By rank, or else by role. None if the folder is gone.

    It is looked for beside the report too, since both may have been copied or renamed.
    """
    recorded, _, run = link.rpartition("/")
    places = (
        report.with_name(Path(recorded).name or "."),
        report.with_suffix(".trace"),
        Path(recorded),
    )
    folders = [folder for folder in places if folder.is_dir()]
    for folder in folders:
        matches = ((_FILE.fullmatch(path.name), path) for path in sorted(folder.iterdir()))
        if paths := [path for match, path in matches if match and match[1] == run]:
            return _by_name([Trace(path) for path in paths if path.stat().st_size])
    return {} if folders else None


def _by_name(found: Sequence[Trace]) -> dict[int | str, Trace]:
    """Processes of one name, as after a restart, are numbered in the order that they began."""
    named: dict[int | str, Trace] = {}
    counts = Counter[int | str]()
    for trace in found:
        name = trace.role if trace.rank is None else trace.rank
        counts[name] += 1
        named[name if counts[name] == 1 else f"{process_label(name)} ({counts[name]})"] = trace
    return named
