"""The seam to storage. Every call ends by its deadline, and no error repeats what a server said."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from identity.cache.shared.transport.faults import explain
from identity.cache.shared.transport.folder import Folder
from identity.cache.shared.transport.storage import Listing, Object, Storage, Unreachable, time_left
from identity.errors import InputError

__all__ = ["Object", "Transport", "Unreachable"]

T = TypeVar("T")

# A folder holds the builds of one request, and storage lists them by name, not by age.
MAX_OBJECTS_OF_FOLDER = 10_000

_URL = re.compile(
    r"(?P<protocol>s3|gs|gcs)://(?P<bucket>[\w.-]+)(?:/(?P<root>[^?#]*))?|(?:file://)?(?P<path>/.*)"
)


class Transport:
    """Each method raises Unreachable."""

    def __init__(self, url: str) -> None:
        """Contacts nothing yet. Raises InputError, without the URL: it may hold a password."""
        if "::" in url or not (match := _URL.fullmatch(url)):
            raise InputError(
                "IDENTITY_REMOTE should be s3://bucket/prefix, gs://bucket/prefix or an absolute "
                "path, with no credentials, query or chain (::) in it"
            )
        self.folder = Path(match["path"]) if match["path"] else None  # None for a bucket
        self._storage: Storage
        if self.folder:
            self._storage = Folder(self.folder)
        else:
            self._storage = _bucket(match["protocol"], match["bucket"], match["root"] or "")

    def list(self, folder: str, deadline: float, *, may_be_new: bool) -> list[Object]:
        """The files in a folder, newest first."""
        prefix = f"{folder}/"

        def listed() -> Listing:
            try:
                return self._storage.list(prefix, MAX_OBJECTS_OF_FOLDER, deadline)
            except FileNotFoundError:
                if may_be_new and self.folder:
                    return Listing([], more=False)
                raise

        below = _newest_first(_call(listed, deadline)).objects
        named = (found._replace(name=found.name.removeprefix(prefix)) for found in below)
        return [found for found in named if "/" not in found.name]

    def list_all(self, folder: str, most: int, deadline: float) -> Listing:
        """At most `most` of the objects below a folder, newest first, named as `get` takes them."""
        listed = _call(lambda: self._storage.list(f"{folder}/", most, deadline), deadline)
        return _newest_first(listed)

    def get(self, name: str, most: int, deadline: float) -> bytes | None:
        """The first `most` bytes; None if it has just expired."""
        return _call(lambda: self._storage.get(name, most, deadline), deadline)

    def put(self, name: str, data: bytes, deadline: float) -> None:
        """Readers see all of it or none."""
        _call(lambda: self._storage.put(name, data, deadline), deadline)

    def remove(self, name: str, deadline: float) -> None:
        """An object that is not there is no error."""
        _call(lambda: self._storage.remove(name, deadline), deadline)


def _bucket(protocol: str, name: str, root: str) -> Storage:
    # The imports happen now, so that their time does not count against the remote's timeout.
    try:
        from identity.cache.shared.transport.bucket import Bucket

        if protocol == "s3":
            from identity.cache.shared.transport.s3 import S3

            return Bucket(S3(name), root.rstrip("/"))
        from identity.cache.shared.transport.gcs import GCS

        return Bucket(GCS(name), root.rstrip("/"))
    except ImportError:
        extra = "s3" if protocol == "s3" else "gcs"
        raise InputError(f"it needs kernel-identity[{extra}]") from None
    except Exception as error:
        raise InputError(f"its client's settings are wrong ({explain(error).cause})") from None


def _newest_first(listing: Listing) -> Listing:
    objects = sorted(listing.objects, key=lambda found: (found.modified, found.name), reverse=True)
    return Listing(objects, listing.more)


def _call(work: Callable[[], T], deadline: float) -> T:
    """Runs `work` on a daemon thread, because a hung NFS mount cannot be interrupted."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(work())
        except BaseException as error:
            answer.set_exception(error)

    try:
        left = time_left(deadline)
        threading.Thread(target=run, name="identity-remote", daemon=True).start()
        return answer.result(left)
    except Exception as error:
        if isinstance(error, TimeoutError) and time.monotonic() >= deadline:
            raise Unreachable("timed out: no answer within IDENTITY_REMOTE_TIMEOUT") from None
        raise Unreachable(explain(error).cause) from None
