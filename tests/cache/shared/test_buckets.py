"""The real S3 and GCS clients against a server that misbehaves. It counts the requests."""

import itertools
import json
import random
import socket
import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from identity.cache.shared import transport
from identity.cache.shared.transport import Transport, Unreachable
from tests.cache.fleet import Fleet
from tests.cache.shared.buckets import Bucket, Request, soon, use_gcs

fsspec = pytest.importorskip("fsspec")

CALLS = {
    "LIST": lambda remote, deadline: remote.list("f", deadline, may_be_new=True),
    "GET": lambda remote, deadline: remote.get("f/x", 1000, deadline),
    "PUT": lambda remote, deadline: remote.put("f/x", b"data", deadline),
    "DELETE": lambda remote, deadline: remote.remove("f/x", deadline),
}
only_s3 = pytest.mark.parametrize("served", ["s3"], indirect=True)
only_gcs = pytest.mark.parametrize("served", ["gs"], indirect=True)


@pytest.fixture(scope="module", params=["s3", "gs"])
def served(request, tmp_path_factory):
    """Making a client is slow, so the tests share one."""
    pytest.importorskip({"s3": "s3fs", "gs": "gcsfs"}[request.param])
    with Bucket().serving() as bucket, pytest.MonkeyPatch.context() as patch:
        Fleet(tmp_path_factory.getbasetemp(), patch).use_s3(bucket.port)
        use_gcs(patch, bucket.port)
        patch.setattr("identity.cache.shared.transport.bucket._LONGEST_PAUSE", 0)
        bucket.url = f"{request.param}://kernels/root"
        bucket.remote = Transport(bucket.url)
        CALLS["LIST"](bucket.remote, soon())
        yield bucket


@pytest.fixture
def bucket(served):
    served.clear()
    served.objects["root/f/x"] = (b"data", 1)
    return served


def cause(remote, verb="LIST", seconds=60):
    with pytest.raises(Unreachable) as caught:
        CALLS[verb](remote, soon(seconds))
    assert "hunter2" not in str(caught.value)
    return str(caught.value)


def failing(status, code=""):
    return lambda request: request.fail(status, code)


def hang_up(request):
    request.connection.shutdown(socket.SHUT_RDWR)


def cut_short(request):
    request.begin(200, {"Content-Length": 100})
    request.wfile.write(b"<")
    hang_up(request)


def flood(status, framing):
    size, block = 600 << 20, bytes(1 << 16)
    headers = {"length": {"Content-Length": size}, "chunks": {"Transfer-Encoding": "chunked"}}
    piece = b"%x\r\n%s\r\n" % (len(block), block) if framing == "chunks" else block

    def answer(request):
        request.begin(status, headers.get(framing, {}))
        while request.sent < size:
            request.wfile.write(piece)
            request.sent += len(block)

    return answer


def was_hung_up_on(request):
    """The kernel's buffers take some megabytes that the client never reads."""
    return request.ended.wait(60) and request.sent < 64 << 20


@pytest.mark.parametrize("verb", CALLS)
@pytest.mark.parametrize(
    ("answer", "expected", "requests"),
    [
        (failing(503, "SlowDown"), "throttled", 2),
        (failing(429, "hunter2"), "throttled: HTTP 429", 2),
        (lambda request: request.reply(429, b"<p>hunter2"), "throttled: HTTP 429", 2),
        (failing(500, "InternalError"), "the server failed: HTTP 500", 2),
        (hang_up, "the connection broke", 2),
        (cut_short, "the connection broke", 2),
        (failing(403, "AccessDenied"), "access denied", 1),
        (failing(418, "hunter2"), "rejected: HTTP 418", 1),
    ],
)
def test_a_fault_is_named_and_retried_once_at_most(bucket, verb, answer, expected, requests):
    bucket.answer = answer
    assert expected in cause(bucket.remote, verb)
    assert bucket.asked == [verb] * requests


def test_the_retry_sends_it_all_again_and_draws_none_of_the_programs_random_numbers(bucket):
    state = random.getstate()
    bucket.answers = [failing(503, "SlowDown"), Request.honestly, cut_short]
    bucket.remote.put("f/y", b"again", soon())
    assert bucket.remote.get("f/y", 9, soon()) == b"again"
    assert (bucket.asked, random.getstate()) == (["PUT", "PUT", "GET", "GET"], state)


def test_a_retry_that_would_begin_too_late_does_not_hide_the_cause(bucket, monkeypatch):
    monkeypatch.setattr(random.SystemRandom, "uniform", lambda *_: 61)
    bucket.answer = failing(503, "SlowDown")
    assert ("throttled" in cause(bucket.remote), bucket.asked) == (True, ["LIST"])


def test_a_missing_bucket_a_web_page_and_a_closed_port_are_named(bucket, monkeypatch, workdir):
    bucket.answer = failing(404, "NoSuchBucket")
    assert all("no such bucket" in cause(bucket.remote, verb) for verb in ("LIST", "PUT"))
    bucket.answer = lambda request: request.reply(200, b"<!doctype html><p>hunter2")
    assert "not that of a storage server" in cause(bucket.remote)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        Fleet(workdir, monkeypatch).use_s3(closed.getsockname()[1])
        use_gcs(monkeypatch, closed.getsockname()[1])
        assert cause(Transport(bucket.url)) == "Connection refused"


def test_a_server_that_redirects_everything_is_not_followed_for_ever(bucket):
    bucket.answer = lambda request: request.reply(301)
    assert "redirected" in cause(bucket.remote)
    assert bucket.asked in (["LIST"], ["LIST", "HEAD"])


@pytest.mark.parametrize("sizes", [[], [2, 0, 0, 1, 0, 500]])
def test_the_newest_is_found_on_the_last_page(bucket, sizes):
    bucket.objects = {f"root/f/{n:04}": (b"1", n) for n in range(1002)}
    bucket.page_sizes = sizes
    listed = CALLS["LIST"](bucket.remote, soon())
    assert [found.name for found in listed] == [f"{n:04}" for n in reversed(range(1002))]
    assert len(bucket.requests) == (len(sizes) or 1) + 1


def test_a_listing_ends_at_its_limit_of_objects(bucket, monkeypatch):
    monkeypatch.setattr(transport, "MAX_OBJECTS_OF_FOLDER", 3)
    bucket.objects = {f"root/f/{n}": (b"1", n) for n in range(9)}
    bucket.page_sizes = [2] * 5
    assert len(CALLS["LIST"](bucket.remote, soon())) == 3
    assert bucket.remote.list_all("f", 2, soon()) == ([("f/1", 1, 1), ("f/0", 1, 0)], True)
    assert len(bucket.requests) == 2 + 1


def test_a_listing_without_an_end_is_given_up(bucket):
    tokens = map(str, itertools.count(1))
    bucket.answer = lambda request: request.page([], next(tokens))
    assert "does not end" in cause(bucket.remote)
    assert len(bucket.requests) == 60

    bucket.requests.clear()
    bucket.answer = lambda request: request.page(["root/f/x"], "the-same")
    assert bucket.remote.list_all("f", 9, soon()) == ([("f/x", 4, 1)], True)
    assert len(bucket.requests) == 2


@pytest.mark.parametrize("framing", ["length", "chunks", "neither"])
def test_what_is_read_is_bounded_whatever_the_server_sends(bucket, framing):
    bucket.answers = [flood(200, framing), flood(200, framing), flood(403, framing)]
    assert CALLS["GET"](bucket.remote, soon()) == bytes(1000)
    assert "longer than 8 MiB" in cause(bucket.remote)
    assert "access denied" in cause(bucket.remote, "GET")
    assert [was_hung_up_on(request) for request in bucket.requests] == [True] * 3


@pytest.mark.parametrize("verb", ["LIST", "GET"])
def test_the_deadline_hangs_up_on_a_server_that_drips(bucket, verb):
    def drip(request):
        request.begin(200, {})
        while True:
            request.wfile.write(b" ")
            time.sleep(0.1)

    bucket.answer, seconds = drip, 0.05
    while not bucket.requests:  # On a busy machine, the time can pass before anything is sent.
        assert "timed out" in cause(bucket.remote, verb, seconds := 2 * seconds)
    assert all(map(was_hung_up_on, bucket.requests))


@only_s3
def test_the_users_s3_settings_hold_but_for_retries_and_their_objects_are_unchanged(
    bucket, monkeypatch
):
    import s3fs

    config = {"retries": {"total_max_attempts": 9}, "user_agent_extra": "theirs"}
    given = {"key": "from-fsspec", "secret": "x", "requester_pays": True, "config_kwargs": config}
    monkeypatch.setitem(fsspec.config.conf, "s3", given)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "7")
    bucket.answer = failing(503, "SlowDown")
    assert cause(Transport(bucket.url)) == "throttled: SlowDown"
    headers = bucket.requests[0].headers
    assert len(bucket.requests) == 2
    assert "from-fsspec" in headers["Authorization"]
    assert "theirs" in headers["User-Agent"]
    assert headers["x-amz-request-payer"] == "requester"

    theirs = s3fs.S3FileSystem(skip_instance_cache=True)
    assert (theirs.retries, theirs.session) == (5, None)
    assert theirs.config_kwargs == {
        "retries": {"total_max_attempts": 9},
        "user_agent_extra": "theirs",
    }


@only_s3
def test_a_bucket_in_another_region_costs_one_request_more_once(bucket):
    remote = Transport(bucket.url)
    bucket.answers = [lambda request: request.reply(301, b"", {"x-amz-bucket-region": "eu-west-1"})]
    CALLS["LIST"](remote, soon()), CALLS["GET"](remote, soon())
    moved = ["eu-west-1" in request.headers["Authorization"] for request in bucket.requests]
    assert moved == [False, True, True]


@only_s3
def test_the_s3_client_has_no_way_to_ask_the_metadata_address(bucket):
    chain = bucket.remote._storage._client._session.get_component("credential_provider")
    methods = [provider.METHOD for provider in chain.providers]
    assert ("env" in methods, "iam-role" in methods) == (True, False)


@only_gcs
def test_no_gcsfs_file_system_is_made_so_nothing_asks_by_grpc(bucket, monkeypatch):
    import gcsfs

    made = []
    monkeypatch.setattr(gcsfs.core.GCSFileSystem, "__init__", lambda *_, **__: made.append(1))
    remote = Transport(bucket.url)
    for call in CALLS.values():
        call(remote, soon())
    assert (made, bucket.asked) == ([], list(CALLS))


@only_gcs
def test_a_service_accounts_token_is_fetched_once_and_sent(bucket, monkeypatch, workdir):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "ours",
        "client_email": "ci@example.invalid",
        "private_key": key.decode(),
        "token_uri": f"http://127.0.0.1:{bucket.port}/token",
    }
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(workdir / "account.json"))
    monkeypatch.setitem(fsspec.config.conf, "gs", {"requester_pays": True})
    remote = Transport(bucket.url)
    assert "file of credentials is missing" in cause(remote)

    (workdir / "account.json").write_text(json.dumps(account))
    bucket.answers = [
        lambda request: request.reply(400, b'{"error": "invalid_grant hunter2"}'),
        lambda request: request.reply(200, b'{"access_token": "granted", "expires_in": 3600}'),
    ]
    assert "no access token was granted" in cause(remote)
    CALLS["LIST"](remote, soon()), CALLS["GET"](remote, soon())
    sent = [
        (each.headers["Authorization"], each.query["userProject"]) for each in bucket.requests[2:]
    ]
    assert sent == [("Bearer granted", "ours")] * 2
