"""What S3 and GCS have in common: the retry, the pages of a listing, and the deadline.

A client makes one request for each call, and all the retrying happens here. The libraries' own
retries lie in layers that multiply.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from fsspec.asyn import get_loop

from identity.cache.shared.transport.faults import StatusError, explain
from identity.cache.shared.transport.storage import Listing, Object, Unreachable, time_left

T = TypeVar("T")

PAGE_OBJECTS = 1000  # the most that S3 and GCS put on a page
# A server may give short or empty pages, so a listing may take this many more than full ones would.
SPARE_PAGES = 50
# A full page of the longest names, escaped, has about 4 MiB.
MAX_ANSWER_BYTES = 8 << 20
_LONGEST_PAUSE = 0.5  # seconds before the retry


class Page(NamedTuple):
    objects: list[Object]
    more: bool
    token: str | None  # asks for the next page


class Client(Protocol):
    """Names are whole keys. A failure that the server reports is raised as a StatusError."""

    def prepare(self) -> None:
        """Does what may block before a request, since the event loop also serves the user."""

    async def page(self, prefix: str, token: str | None) -> Page: ...

    async def get(self, name: str, most: int) -> bytes: ...

    async def put(self, name: str, data: bytes) -> None: ...

    async def remove(self, name: str) -> None: ...


class Bucket:
    def __init__(self, client: Client, root: str) -> None:
        self._client, self._root = client, f"{root}/" if root else ""

    def list(self, prefix: str, most: int, deadline: float) -> Listing:
        found: dict[str, Object] = {}
        token, prefix = None, self._root + prefix
        for _ in range(most // PAGE_OBJECTS + SPARE_PAGES):
            page = self._request(partial(self._client.page, prefix, token), deadline)
            for listed in page.objects:
                # A name that ends with a slash is the mark that a console makes for a folder.
                if listed.name.startswith(prefix) and not listed.name.endswith("/"):
                    found[listed.name] = listed._replace(name=listed.name[len(self._root) :])
            if not page.more or len(found) >= most or page.token in (None, "", token):
                break
            token = page.token
        if page.more and not found:
            raise Unreachable("its listing has only empty pages, and does not end")
        return Listing([*found.values()][:most], page.more or len(found) > most)

    def get(self, name: str, most: int, deadline: float) -> bytes | None:
        try:
            return self._request(partial(self._client.get, self._root + name, most), deadline)
        except StatusError as error:
            if error.status == 416:  # No range lies within an empty object.
                return b""
            if not _is_missing(error):
                raise
        return None

    def put(self, name: str, data: bytes, deadline: float) -> None:
        self._request(partial(self._client.put, self._root + name, data), deadline)

    def remove(self, name: str, deadline: float) -> None:
        try:
            self._request(partial(self._client.remove, self._root + name), deadline)
        except StatusError as error:
            if not _is_missing(error):
                raise

    def _request(self, send: Callable[[], Awaitable[T]], deadline: float) -> T:
        """It retries only once, so that a thousand ranks do not add to a server's overload."""

        async def until_deadline() -> T:
            async with asyncio.timeout(time_left(deadline)):
                return await send()

        def attempt() -> T:
            self._client.prepare()
            return asyncio.run_coroutine_threadsafe(until_deadline(), get_loop()).result()

        try:
            return attempt()
        except Exception as error:
            # The program may have seeded `random`, and its ranks should not pause alike.
            pause = random.SystemRandom().uniform(0, _LONGEST_PAUSE)
            if not explain(error).transient or time.monotonic() + pause >= deadline:
                raise
        time.sleep(pause)
        return attempt()


def _is_missing(error: StatusError) -> bool:
    return error.status == 404 and error.code != "NoSuchBucket"


async def read_at_most(read: Callable[[int], Awaitable[bytes]], most: int) -> bytes:
    """The start of a body. A server may ignore Range, and need not say how much it will send."""
    data = bytearray()
    while len(data) < most and (chunk := await read(most - len(data))):
        data += chunk
    return bytes(data)


async def read_answer(read: Callable[[int], Awaitable[bytes]], status: int) -> bytes:
    """A body that is no object. That of a failure is cut short, since its status says enough."""
    data = await read_at_most(read, MAX_ANSWER_BYTES + 1)
    if len(data) > MAX_ANSWER_BYTES and status < 300:
        raise Unreachable(f"its answer is longer than {MAX_ANSWER_BYTES >> 20} MiB")
    return data
