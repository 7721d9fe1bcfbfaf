"""Google Cloud Storage, through its JSON API, with the credentials and the settings of gcsfs.

gcsfs's file systems cannot be bounded. The default one first asks for the bucket's layout by gRPC,
which it retries for 60 seconds. The plain one fixes its six attempts when it is imported, reads
each answer whole, and follows pages without end. On a Google VM, making either one asks the
metadata address, for telemetry.
"""

import io
import json
from datetime import datetime
from typing import Any
from urllib.parse import quote

import aiohttp
import fsspec
from gcsfs import core
from gcsfs.credentials import GoogleCredentials

from identity import settings
from identity.cache.shared.transport.bucket import PAGE_OBJECTS, Page, read_answer, read_at_most
from identity.cache.shared.transport.faults import StatusError
from identity.cache.shared.transport.storage import Object


class GCS:
    def __init__(self, bucket: str) -> None:
        # With no token named, gcsfs would go on to ask the metadata address for one.
        has_file = settings.text("GOOGLE_APPLICATION_CREDENTIALS")
        self._given = {
            "token": "google_default" if has_file else "anon",
            "project": core.DEFAULT_PROJECT,
            "access": "full_control",
            **fsspec.config.apply_config(core.GCSFileSystem, {}),
        }
        self._endpoint = (self._given.get("endpoint_url") or core._location()).rstrip("/")
        self._objects = f"storage/v1/b/{bucket}/o"
        self._credentials: Any = None
        self._authorization: dict[str, str] = {}

    def prepare(self) -> None:
        given, authorization = self._given, dict[str, str]()
        if self._credentials is None:
            self._credentials = GoogleCredentials(given["project"], given["access"], given["token"])
        self._credentials.apply(authorization)
        self._authorization = authorization

    async def page(self, prefix: str, token: str | None) -> Page:
        query = {
            "prefix": prefix,
            "maxResults": str(PAGE_OBJECTS),
            "fields": "nextPageToken,items(name,size,updated)",
            **({"pageToken": token} if token else {}),
        }
        page = json.loads(await self._call("GET", self._objects, query))
        objects = [
            Object(o["name"], int(o["size"]), datetime.fromisoformat(o["updated"]).timestamp())
            for o in page.get("items") or ()
        ]
        token = page.get("nextPageToken")
        return Page(objects, bool(token), token)

    async def get(self, name: str, most: int) -> bytes:
        return await self._call("GET", f"download/{self._path(name)}", {"alt": "media"}, most=most)

    async def put(self, name: str, data: bytes) -> None:
        query = {"uploadType": "media", "name": name}
        await self._call("POST", f"upload/{self._objects}", query, data=data)

    async def remove(self, name: str) -> None:
        await self._call("DELETE", self._path(name), {})

    def _path(self, name: str) -> str:
        return f"{self._objects}/{quote(name, safe='')}"

    async def _call(
        self, method: str, path: str, query: dict[str, str], data: bytes = b"", most: int = 0
    ) -> bytes:
        """With `most`, the answer is the start of an object."""
        if payer := self._given.get("requester_pays"):
            query["userProject"] = payer if isinstance(payer, str) else self._credentials.project
        headers = {**self._authorization, "Accept-Encoding": "identity"}
        if most:
            headers["Range"] = f"bytes=0-{most - 1}"
        options = {
            **self._given.get("session_kwargs", {}),
            "auto_decompress": False,
            "timeout": aiohttp.ClientTimeout(),  # The deadline is the only limit.
        }
        # A session for each request leaves nothing to close at an exit, or to share with a fork.
        async with aiohttp.ClientSession(**options) as session:
            session._retry_connection = False  # aiohttp repeats a request whose connection breaks.
            async with session.request(
                method,
                f"{self._endpoint}/{path}",
                params=query,
                headers=headers,
                data=io.BytesIO(data) if data else None,
                allow_redirects=False,
            ) as response:
                if response.status >= 300:
                    raise StatusError(response.status)
                if most:
                    return await read_at_most(response.content.read, most)
                return await read_answer(response.content.read, response.status)
