"""S3, through an s3fs object of our own, so that the user's settings for s3fs hold."""

from typing import Any

import fsspec
from aiobotocore.config import AioConfig
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from botocore.exceptions import ClientError
from s3fs import S3FileSystem

from identity import settings
from identity.cache.shared.transport.bucket import Page, read_answer, read_at_most
from identity.cache.shared.transport.faults import NOT_STORAGE, StatusError
from identity.cache.shared.transport.storage import Object, Unreachable


class S3:
    def __init__(self, bucket: str) -> None:
        if not hasattr(AioConfig(), "http_session_cls"):
            raise ImportError("aiobotocore is older than the s3 extra allows")
        given = fsspec.config.apply_config(S3FileSystem, {})
        self._session = AioSession(profile=given.get("profile"))
        if (settings.text("AWS_EC2_METADATA_DISABLED") or "").lower() != "false":
            # This provider asks the cloud's metadata address.
            self._session.get_component("credential_provider").remove("iam-role")
        config = {
            **given.get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1, "mode": "standard"},
            "http_session_cls": _BoundedSession,
        }
        self._bucket = bucket
        self._system = S3FileSystem(
            session=self._session,
            config_kwargs=config,
            cache_regions=False,  # It costs a request, and botocore remembers a region anyway.
            asynchronous=False,
            skip_instance_cache=True,
        )
        self._system.retries = 1  # s3fs counts attempts, and makes five around botocore's.

    def prepare(self) -> None:
        """aiobotocore gets its credentials without blocking."""

    async def page(self, prefix: str, token: str | None) -> Page:
        after = {"ContinuationToken": token} if token else {}
        page = await self._call("list_objects_v2", Prefix=prefix, **after)
        objects = [
            Object(listed["Key"], listed["Size"], listed["LastModified"].timestamp())
            for listed in page.get("Contents", ())
        ]
        token = page.get("NextContinuationToken")
        return Page(objects, page.get("IsTruncated", bool(token)), token)

    async def get(self, name: str, most: int) -> bytes:
        body = (await self._call("get_object", Key=name, Range=f"bytes=0-{most - 1}"))["Body"]
        try:
            return await read_at_most(body.read, most)
        finally:
            body.close()

    async def put(self, name: str, data: bytes) -> None:
        await self._call("put_object", Key=name, Body=data)

    async def remove(self, name: str) -> None:
        await self._call("delete_object", Key=name)

    async def _call(self, method: str, **arguments: Any) -> Any:
        system = self._system
        try:
            return await system._call_s3(method, Bucket=self._bucket, **system.req_kw, **arguments)
        except Exception as error:
            # s3fs turns the server's answer into a built-in error, often a bare OSError.
            if not isinstance(answer := error.__cause__, ClientError):
                raise
            status = answer.response["ResponseMetadata"]["HTTPStatusCode"]
            raise StatusError(status, answer.response["Error"].get("Code", "")) from None


class _BoundedSession(AIOHTTPSession):  # type: ignore[misc]
    """aiobotocore's own session reads a listing or an error to its end, however long it is."""

    async def send(self, request: Any) -> Any:
        is_object, request.stream_output = request.stream_output, True
        response = await super().send(request)
        status = response.status_code
        if is_object and status < 300:
            return response
        try:
            response._content = body = await read_answer(response.raw.content.read, status)
        finally:
            response.raw.close()
        # botocore takes a web page for an empty listing, or for a failure with status 500.
        if status < 300 and "list-type=" in request.url and b"ListBucketResult" not in body:
            raise Unreachable(NOT_STORAGE)
        # botocore sends a HEAD to learn where a redirect leads, and another if that is redirected.
        has_region = "x-amz-bucket-region" in response.headers
        if request.method == "HEAD" and status >= 300 and not has_region:
            raise StatusError(status)
        return response

    async def _get_session(self, *arguments: Any, **keywords: Any) -> Any:
        session = await super()._get_session(*arguments, **keywords)
        session._retry_connection = False  # aiohttp repeats a request whose connection breaks.
        return session
