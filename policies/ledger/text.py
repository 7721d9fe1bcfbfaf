"""The ledger as JSON that is fit for git, with one entry a line.

    ledger = HEAD entry ("," LF entry)* END

An entry is added in place, in two writes. The first extends the file with tabs, which JSON
ignores, so a full disk shows before anything has changed. The second goes over END and the tabs. A
file that still ends in a tab therefore has an unfinished entry, which is left out. Any other file
that ends too early is damaged.
"""

import contextlib
import json
import re
from collections import Counter

from identity.errors import InputError
from identity.policies.ledger.entries import Entry, Ledger
from identity.records import from_json, to_json

FORMAT, VERSION = "identity.ledger", 1
MAX_BYTES = 32 << 20
HEAD = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": ['.encode()
END = b"\n]}\n"
PADDING = b"\t"

_CONFLICT = re.compile(rb"^([<=>|])\1{6}", re.MULTILINE)
# This is all before the last addition, whose comma is followed by a line break or the rest of END.
_FINISHED = re.compile(rb".*\}(?=,(?:\n|\]\}\n))", re.DOTALL)


def parse(data: bytes) -> Ledger:
    """The entries in the file's order. Raises InputError. An empty file is an empty ledger."""
    check_size(data)
    if not data:
        return Ledger()
    if marker := _CONFLICT.search(data):
        line = data.count(b"\n", 0, marker.start()) + 1
        raise InputError(
            f"it has a merge conflict at line {line}; "
            "keep the entries of both sides, with a comma between any two"
        )
    try:
        document = json.loads(data, object_pairs_hook=_once_each)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        if data.startswith(HEAD) and data.endswith(PADDING) and (whole := _FINISHED.match(data)):
            return parse(whole[0] + END)
        raise InputError(f"it is not JSON ({error}); mend it, or restore it from git") from error
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise InputError("it is some other JSON file")
    if (version := document.pop("version", None)) != VERSION:
        raise InputError(f"it has version {version!r:.20}, and this release reads {VERSION}")
    return from_json(Ledger, document)


def render(ledger: Ledger) -> bytes:
    """One entry a line, so that no merge can pair one entry's key with another's outcome."""
    return HEAD + b",".join(map(_line, ledger.entries)) + END


def addition(entry: Entry) -> bytes:
    """What takes the place of END, in a ledger that has entries, to add one more."""
    parse(HEAD + (line := _line(entry)) + END)  # We never write what cannot be read back.
    return b"," + line + END


def additions(before: bytes, after: bytes) -> tuple[Entry, ...] | None:
    """The entries that were added in place to the ledger `before`; None if more has changed."""
    shared = len(before) - len(END)
    if (
        before.startswith(HEAD)
        and before.endswith(b"}" + END)
        and after.startswith(b",\n{", shared)
        and after.endswith(END)
        and after.startswith(memoryview(before)[:shared])
    ):
        with contextlib.suppress(InputError):  # `parse` then says where in the file the fault is.
            return parse(HEAD + after[shared + 1 :]).entries
    return None


def check_size(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise InputError(f"it is past the limit of {MAX_BYTES >> 20} MiB")


def _line(entry: Entry) -> bytes:
    return f"\n{json.dumps(to_json(entry))}".encode()


def _once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a repeated name. json would keep the last, and the next write would lose data."""
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise InputError(f"it has {Counter(names).most_common(1)[0][0]!r:.60} twice")
    return dict(pairs)
