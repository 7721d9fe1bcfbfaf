"""A bucket on loopback that speaks the part of S3 and of GCS that we use, and can misbehave."""

import contextlib
import json
import os
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.cache.fleet import server


def soon(seconds=60):
    return time.monotonic() + seconds


def use_gcs(patch, port):
    """No credentials and an endpoint on loopback, whatever this machine has set."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GCE_", "FSSPEC_"))]:
        patch.delenv(name)
    patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    patch.setenv("NO_GCE_CHECK", "true")
    patch.setenv("no_proxy", "*")


class Bucket:
    """`answers` has a function for each of the next requests; then `answer` takes them all."""

    def __init__(self):
        self.clear()

    def clear(self):
        self.objects, self.requests, self.answers = {}, [], []
        self.answer, self.page_sizes = Request.honestly, []

    @property
    def asked(self):
        return [request.verb for request in self.requests]

    @contextlib.contextmanager
    def serving(self):
        with server(lambda connection: Request(connection, ("127.0.0.1", 0), self)) as self.port:
            yield self


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        """A connection takes one request, so that each has a handler of its own."""
        self.ended, self.sent = threading.Event(), 0
        try:
            self.handle_one_request()
        finally:
            self.connection.close()
            self.ended.set()

    def do_GET(self):
        bucket, url = self.server, urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_gcs = "/storage/v1/" in url.path
        key = url.path.partition("/o/" if self.is_gcs else "/kernels/")[2]
        self.key = self.query.get("name") or unquote(key)
        is_list = self.command == "GET" and not self.key
        self.verb = "LIST" if is_list else self.command.replace("POST", "PUT")
        bucket.requests.append(self)
        (bucket.answers.pop(0) if bucket.answers else bucket.answer)(self)

    do_PUT = do_POST = do_DELETE = do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in {"Connection": "close", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status, body=b"", headers=None):
        self.begin(status, {"Content-Length": len(body), **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(body)

    def fail(self, status, code):
        if self.is_gcs:
            body = json.dumps({"error": {"code": status, "message": "hunter2"}})
        else:
            body = f"<Error><Code>{code}</Code><Message>hunter2</Message></Error>"
        self.reply(status, body.encode())

    def page(self, keys, token):
        """`keys` have their data and their times in the bucket."""
        rows = [
            (key, len(data), datetime.fromtimestamp(when, UTC).strftime("%FT%T.000Z"))
            for key in keys
            for data, when in [self.server.objects[key]]
        ]
        if self.is_gcs:
            items = [{"name": key, "size": str(size), "updated": when} for key, size, when in rows]
            fields = {"items": items, "nextPageToken": token}
            body = json.dumps({name: value for name, value in fields.items() if value})
        else:
            row = (
                "<Contents><Key>{}</Key><Size>{}</Size><LastModified>{}</LastModified></Contents>"
            ).format
            after = f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
            body = (
                f"<ListBucketResult><IsTruncated>{json.dumps(bool(token))}</IsTruncated>{after}"
                f"{''.join(row(*each) for each in rows)}</ListBucketResult>"
            )
        self.reply(200, body.encode())

    def honestly(self):
        objects, sizes = self.server.objects, self.server.page_sizes
        if self.verb == "LIST":
            keys = sorted(key for key in objects if key.startswith(self.query.get("prefix", "")))
            token = self.query.get("pageToken") or self.query.get("continuation-token") or "0.0"
            start, number = map(int, token.split("."))
            end = start + (sizes[number] if number < len(sizes) else 1000)
            self.page(keys[start:end], f"{end}.{number + 1}" if end < len(keys) else None)
        elif self.verb == "PUT":
            objects[self.key] = (self.body, time.time())
            self.reply(200)
        elif self.key not in objects:
            self.fail(404, "NoSuchKey")
        elif self.verb == "DELETE":
            del objects[self.key]
            self.reply(204)
        elif data := objects[self.key][0]:
            self.reply(206, data[: int(self.headers["Range"].partition("-")[2]) + 1])
        else:
            self.fail(416, "InvalidRange")
