"""A folder on a shared file system."""

import contextlib
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from identity.cache.shared.transport.storage import Listing, Object, time_left


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def list(self, prefix: str, most: int, deadline: float) -> Listing:
        found = [*islice(self._walk(prefix, deadline), most + 1)]
        if not found:
            self._root.stat()  # This raises if the remote is not mounted, or is misspelt.
        return Listing(found[:most], len(found) > most)

    def _walk(self, prefix: str, deadline: float) -> Iterator[Object]:
        # Any file or folder may be removed while it is listed.
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            for entry in entries:
                time_left(deadline)
                # A file system keeps folders of its own, such as .snapshot, which few may read.
                if entry.name.startswith((".", "lost+found")):
                    continue
                if entry.is_dir():
                    yield from self._walk(f"{prefix}{entry.name}/", deadline)
                elif entry.is_file():
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        yield Object(prefix + entry.name, status.st_size, status.st_mtime)

    def get(self, name: str, most: int, deadline: float) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(self._root / name, "rb") as file:
            return file.read(most)
        return None

    def put(self, name: str, data: bytes, deadline: float) -> None:
        temporary = self._root / f"{name}.{os.urandom(8).hex()}.tmp"
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(data)
            time_left(deadline)
            temporary.replace(self._root / name)
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self, name: str, deadline: float) -> None:
        (self._root / name).unlink(missing_ok=True)
