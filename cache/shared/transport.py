"""The seam to fsspec. Every call ends by its deadline, and no error repeats what a server said."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from identity import settings
from identity.errors import InputError, StoreError

T = TypeVar("T")

# Other fsspec protocols, and chains of them ("a::b"), take addresses from what they read.
_URL = re.compile(r"(?P<protocol>s3|gs|gcs)://(?P<path>[\w.-]+(?:/[^?#]*)?)|(?:file://)?(/.*)")
_EXTRAS = {"file": "remote", "s3": "s3", "gs": "gcs", "gcs": "gcs"}


class Unreachable(StoreError):
    """The remote did not do what it was asked, or not in time."""


class Object(NamedTuple):
    name: str
    size: int
    modified: float  # seconds since the epoch


class Listing(NamedTuple):
    objects: list[Object]
    more: bool  # whether a limit ended it early


class Transport:
    def __init__(self, url: str) -> None:
        """Contacts nothing yet. Raises InputError, without the URL: it may hold a password."""
        if "::" in url or not (match := _URL.fullmatch(url)):
            raise InputError(
                "IDENTITY_REMOTE should be s3://bucket/prefix, gs://bucket/prefix or an absolute "
                "path, with no credentials, query or chain (::) in it"
            )
        self._protocol = match["protocol"] or "file"
        self._root = (match["path"] or match[3]).rstrip("/")
        try:
            # The import happens now, so that its time does not count against the remote's timeout.
            import fsspec

            kind = fsspec.get_filesystem_class(self._protocol)
        except ImportError:
            raise InputError(f"it needs kernel-identity[{_EXTRAS[self._protocol]}]") from None
        try:
            options = _options(self._protocol, fsspec.config.apply_config(kind, {}))
        except Exception as error:
            raise InputError(f"its client's settings are wrong ({_cause(error)})") from None
        self._open = partial(kind, **options, skip_instance_cache=True, use_listings_cache=False)
        self._system: Any = None

    def list(self, folder: str, deadline: float, *, may_be_new: bool) -> list[Object]:
        """The files in a folder, newest first."""
        path = f"{self._root}/{folder}"

        def on_s3(system: Any, limit: dict[str, float]) -> list[tuple[Any, str, int]]:
            # This takes one request, whereas `ls` of an empty folder goes on to list the whole
            # cache.
            bucket, prefix = path.split("/", 1)
            page = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/", **limit)
            return [(o["LastModified"], o["Key"], o["Size"]) for o in page.get("Contents", ())]

        def elsewhere(system: Any, limit: dict[str, float]) -> list[tuple[Any, str, int]]:
            try:
                found = system.ls(path, detail=True, **limit)
            except FileNotFoundError:
                if not may_be_new:
                    # This raises if the remote is not mounted, or is misspelt.
                    system.info(self._root)
                return []
            return [(o["mtime"], o["name"], o["size"]) for o in found if o["type"] == "file"]

        found = self._call(on_s3 if self._protocol == "s3" else elsewhere, deadline)
        return [
            Object(name.rpartition("/")[2], size, _seconds(when))
            for when, name, size in sorted(found)[::-1]
        ]

    def list_all(self, most: int, deadline: float) -> Listing:
        """At most `most` of the objects below the root, newest first, named as `get` takes them."""

        def on_s3(system: Any, limit: dict[str, float]) -> Iterator[Object]:
            bucket, _, prefix = f"{self._root}/".partition("/")
            after: dict[str, str] = {}
            while time.monotonic() < deadline:
                page = system.call_s3(
                    "list_objects_v2", Bucket=bucket, Prefix=prefix, **after, **limit
                )
                for o in page.get("Contents", ()):
                    yield Object(o["Key"][len(prefix) :], o["Size"], _seconds(o["LastModified"]))
                if not (token := page.get("NextContinuationToken")):
                    return
                after = {"ContinuationToken": token}
            raise TimeoutError

        def elsewhere(system: Any, limit: dict[str, float]) -> Iterator[Object]:
            system.info(self._root)
            for _, _, files in system.walk(self._root, detail=True):
                for o in files.values():
                    yield Object(o["name"][len(self._root) + 1 :], o["size"], _seconds(o["mtime"]))

        walk = on_s3 if self._protocol == "s3" else elsewhere
        found = self._call(lambda *given: [*islice(walk(*given), most + 1)], deadline)
        newest = sorted(found[:most], key=lambda o: (o.modified, o.name), reverse=True)
        return Listing(newest, len(found) > most)

    def remove(self, name: str, deadline: float) -> None:
        """An object that is not there is no error."""

        def remove(system: Any, limit: dict[str, float]) -> None:
            with contextlib.suppress(FileNotFoundError):
                system.rm_file(f"{self._root}/{name}", **limit)

        self._call(remove, deadline)

    def get(self, name: str, most: int, deadline: float) -> bytes | None:
        """The first `most` bytes; None if it has just expired."""

        def get(system: Any, limit: dict[str, float]) -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return bytes(system.cat_file(f"{self._root}/{name}", start=0, end=most, **limit))
            return None

        return self._call(get, deadline)

    def put(self, name: str, data: bytes, deadline: float) -> None:
        """Readers see all of it or none."""
        path = f"{self._root}/{name}"

        def put(system: Any, limit: dict[str, float]) -> None:
            if self._protocol != "file":
                system.pipe_file(path, data, **limit)
                return
            temporary = f"{path}.{os.urandom(8).hex()}.tmp"
            system.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                system.pipe_file(temporary, data)
                os.replace(temporary, path)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(temporary)

        self._call(put, deadline)

    def _call(self, work: Callable[[Any, dict[str, float]], T], deadline: float) -> T:
        """Runs `work` on a daemon thread, because a hung NFS mount cannot be interrupted."""
        answer: Future[T] = Future()
        left = deadline - time.monotonic()

        def run() -> None:
            try:
                system = self._system = self._system or self._open()
                # A network client gets the timeout too, so that it stops its retries and its
                # download.
                answer.set_result(work(system, {"timeout": left} if system.async_impl else {}))
            except BaseException as error:
                answer.set_exception(error)

        try:
            if left <= 0:
                raise TimeoutError
            threading.Thread(target=run, name="identity-remote", daemon=True).start()
            return answer.result(left)
        except Exception as error:
            raise Unreachable(_cause(error)) from None


def _seconds(when: Any) -> float:
    return float(when if isinstance(when, float) else when.timestamp())


def _options(protocol: str, given: dict[str, Any]) -> dict[str, Any]:
    """The user's fsspec settings, over defaults that never ask a cloud's metadata address."""
    if protocol == "s3":
        from aiobotocore.session import AioSession

        session = AioSession(profile=given.get("profile"))
        if (settings.text("AWS_EC2_METADATA_DISABLED") or "").lower() != "false":
            session.get_component("credential_provider").remove("iam-role")
        # We retry once, not four times, so that a thousand ranks do not add to a server's overload.
        config = {"retries": {"total_max_attempts": 2}, **given.get("config_kwargs", {})}
        return {**given, "session": session, "config_kwargs": config}
    if protocol != "file":
        has_file = settings.text("GOOGLE_APPLICATION_CREDENTIALS")
        return {"token": "google_default" if has_file else "anon", **given}
    return given


def _cause(error: BaseException) -> str:
    """The kind of an error. Its text can hold a password, a key id or a signed URL."""
    if isinstance(error, TimeoutError):
        return "no answer within IDENTITY_REMOTE_TIMEOUT"
    if isinstance(error, OSError) and error.errno and not error.__cause__:
        return os.strerror(error.errno)
    cause = type(error.__cause__).__name__  # For S3, this is a name such as NoSuchBucket.
    return type(error).__name__ if cause in ("NoneType", "ClientError") else cause
