"""The copies on disk that Triton and Inductor load. They are made to equal what the store has."""

import atexit
import base64
import contextlib
import os
import tempfile
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from triton import knobs

from identity.cache.envelope import Damaged
from identity.cache.local.directory import PrivateDirectory, own_name
from identity.errors import StoreError
from identity.files import open_folder, path_through
from identity.toolchain.scratch import make

SCRATCH = "_IDENTITY_TRITON_SCRATCH"  # It is set in a worker, whose files its parent reads.


def place(key: str, outputs: Mapping[str, bytes]) -> dict[str, str]:
    """The path of each output. Inductor looks for them in Triton's folder for this key."""
    name = base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")
    with contextlib.suppress(OSError, StoreError):  # It is read-only, full, or someone else's.
        tritons = os.path.abspath(knobs.cache.dir)
        folder = PrivateDirectory(os.path.join(tritons, name))
        paths = _fill(folder, outputs)
        if not folder.is_exposed:
            return paths
        # Triton's folder is often a volume that others may write to. They could replace these
        # copies before they are loaded, so a second set is loaded through a descriptor.
        if held := os.environ.get(SCRATCH) or path_through(_own_folder(tritons).fileno()):
            return write(os.path.join(held, name), outputs)
    return write(os.path.join(scratch(), name), outputs)


def write(path: str, outputs: Mapping[str, bytes]) -> dict[str, str]:
    return _fill(PrivateDirectory(path), outputs)


def new_folder() -> str:
    """For a kernel that has no key. It lasts as long as this process."""
    return tempfile.mkdtemp(dir=scratch())


def scratch() -> str:
    return os.environ.get(SCRATCH) or _scratch(os.getpid())


class TemporaryFiles:
    """Stands in for `tempfile` where Triton builds, since what it builds there enters the store."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(tempfile, name)
        if name in ("NamedTemporaryFile", "TemporaryDirectory"):
            with contextlib.suppress(OSError):  # Triton then says what is wrong with the folder.
                descriptor, is_exposed = open_folder(os.path.realpath(tempfile.gettempdir()))
                os.close(descriptor)
                return partial(function, dir=scratch()) if is_exposed else function
        return function


def _fill(folder: PrivateDirectory, outputs: Mapping[str, bytes]) -> dict[str, str]:
    for name, data in outputs.items():
        if not _holds(folder, name, data):
            folder.publish(name, data, durable=False)
    return {name: os.path.join(folder.path, name) for name in outputs}


def _holds(folder: PrivateDirectory, name: str, data: bytes) -> bool:
    try:
        return folder.read(name) == data
    except (FileNotFoundError, Damaged):
        return False


@cache
def _own_folder(tritons: str) -> PrivateDirectory:
    """It is inside Triton's, because the temporary folder may not allow a launcher to be run."""
    return PrivateDirectory(os.path.join(tritons, own_name()))


@cache
def _scratch(pid: int) -> str:
    held = make("triton")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:
            held.remove()

    return str(held.path)
