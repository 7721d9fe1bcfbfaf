"""The copies on disk that Triton and Inductor load. They are made to equal what the store has."""

import atexit
import base64
import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from functools import cache

from triton import knobs

from identity.cache.envelope import Damaged
from identity.cache.local.directory import PrivateDirectory
from identity.errors import StoreError

SCRATCH = "_IDENTITY_TRITON_SCRATCH"  # It is set in a worker, whose files its parent reads.


def place(key: str, outputs: Mapping[str, bytes]) -> dict[str, str]:
    """The path of each output. Inductor looks for them in Triton's folder for this key."""
    name = base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")
    with contextlib.suppress(OSError, StoreError):  # It is read-only, full, or someone else's.
        return write(os.path.join(os.path.abspath(knobs.cache.dir), name), outputs)
    return write(os.path.join(scratch(), name), outputs)


def write(path: str, outputs: Mapping[str, bytes]) -> dict[str, str]:
    # Triton's folder is often a volume that anyone may write to, and it works there without us.
    folder = PrivateDirectory(path, check_ancestors=False)
    for name, data in outputs.items():
        if not _holds(folder, name, data):
            folder.publish(name, data, durable=False)
    return {name: os.path.join(path, name) for name in outputs}


def new_folder() -> str:
    """For a kernel that has no key. It lasts as long as this process."""
    return tempfile.mkdtemp(dir=scratch())


def scratch() -> str:
    return os.environ.get(SCRATCH) or _scratch(os.getpid())


def _holds(folder: PrivateDirectory, name: str, data: bytes) -> bool:
    try:
        return folder.read(name) == data
    except (FileNotFoundError, Damaged):
        return False


@cache
def _scratch(pid: int) -> str:
    path = tempfile.mkdtemp(prefix="identity-triton-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:
            shutil.rmtree(path, ignore_errors=True)

    return path
