"""The remote tier, on a shared folder and against servers that misbehave."""

import os
import shutil
import time
from pathlib import Path

import pytest

from identity import CacheMissError, IdentityWarning
from identity.cache import get_or_build
from identity.cache.local import maintenance, store
from identity.cache.shared import remote, transport
from tests.cache.fleet import files_in, server
from tests.support import build, finish, forget, start, value, write

pytest.importorskip("s3fs")

HEADED = {"prelude": '#include "v.h"'}


@pytest.fixture
def fleet(fleet, workdir, monkeypatch):
    monkeypatch.setenv("IDENTITY_REMOTE", str(workdir / "shared"))
    return fleet


def warned(match, count=1):
    """Builds `count` kernels, which must all compile, with one warning between them."""
    with pytest.warns(IdentityWarning, match=match) as caught:
        artifacts = [build(f"#define V {n}") for n in range(1, count + 1)]
    assert [(a.origin, value(a)) for a in artifacts] == [("compiled", n + 1) for n in range(count)]
    (warning,) = (str(w.message) for w in caught if w.category is IdentityWarning)
    return warning


def test_a_reader_needs_only_the_public_key_and_asks_once(fleet):
    first = build(names=["k"])
    fleet.new_machine()
    second = build(names=["k"])
    assert (second.origin, second.key, second.data) == ("remote", first.key, first.data)
    assert second.symbols == first.symbols
    shutil.rmtree("shared")
    assert build(names=["k"]).origin == "memory"
    forget()
    assert build(names=["k"]).origin == "disk"
    assert maintenance.stats(store.current()).hits == {"memory": 1, "disk": 1, "remote": 1}


def test_only_signers_push_and_only_what_may_be_cached(fleet):
    Path("shared").mkdir()
    build(cache=False)
    with pytest.warns(IdentityWarning, match="cannot be cached"):
        build("#define V __TIME__[0]")
    fleet.new_machine()
    build()
    assert files_in("shared") == []


def test_an_entry_is_served_only_where_its_manifest_holds(fleet):
    write({"b/v.h": "#define V 1"})
    build(**HEADED, include_dirs=["a", "b"])
    for files, expected in (
        ({"b/v.h": "#define V 2"}, 2),
        ({"b/v.h": "#define V 1", "a/v.h": "#define V 3"}, 3),
    ):
        write(files)
        fleet.new_machine()
        artifact = build(**HEADED, include_dirs=["a", "b"])
        assert (artifact.origin, value(artifact)) == ("compiled", expected)


def test_pushers_of_one_request_with_different_headers_lose_nothing(fleet):
    code = """
        import os; os.environ["IDENTITY_CACHE_DIR"] = f"pusher-{sys.argv[1]}"
        print("ready", flush=True); input()
        build('#include "v.h"', include_dirs=[sys.argv[2]])"""
    write({f"{n}/v.h": f"#define V {n}" for n in (1, 2, 3)})
    pushers = [start(code, place, n) for place, n in enumerate((1, 2, 3, 3))]
    for pusher in pushers:
        pusher.stdout.readline()
    for pusher in pushers:
        print(file=pusher.stdin, flush=True)
    list(map(finish, pushers))
    fleet.new_machine()
    served = [build(**HEADED, include_dirs=[str(n)]) for n in (1, 2, 3)]
    assert [(a.origin, value(a)) for a in served] == [("remote", n) for n in (1, 2, 3)]
    assert len(files_in("shared")) == 3


def test_the_processes_of_a_machine_fetch_once(fleet):
    build()
    fleet.new_machine()
    origins = list(map(finish, [start("print(build().origin)") for _ in range(3)]))
    assert sorted(origins) == ["disk", "disk", "remote"]


def test_a_frameworks_own_builds_are_shared_too(fleet):
    get_or_build({"tile": 64}, lambda: b"code")
    fleet.new_machine()
    artifact = get_or_build({"tile": 64}, pytest.fail)
    assert (artifact.origin, artifact.data) == ("remote", b"code")
    assert get_or_build({"tile": 32}, lambda: b"other").origin == "compiled"


def test_a_remote_hit_is_no_miss(fleet, monkeypatch):
    build()
    fleet.new_machine()
    monkeypatch.setenv("IDENTITY_FAIL_ON_MISS", "1")
    assert build().origin == "remote"
    with pytest.raises(CacheMissError):
        build("#define V 2")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data.replace(b".entry k", b".entry j"), "not the one that was signed"),
        (lambda data: data[:60] + bytes(8) + data[68:], "signature does not match"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "goes on after"),
        (lambda data: b"", "no entry has 0 bytes"),
        (lambda data: b"<html>Sign in</html>", "not a remote entry"),
        (lambda data: data.replace(b"-REMOTE", b"-BUNDLE"), "not a remote entry"),
    ],
)
def test_a_damaged_object_is_refused_and_a_signer_mends_it(fleet, damage, reason):
    build()
    (path,) = files_in("shared")
    path.write_bytes(damage(path.read_bytes()))
    fleet.new_machine(signs="ci")
    warned(reason)
    fleet.new_machine()
    assert build().origin == "remote"


def test_an_object_past_the_limit_is_not_read(fleet):
    build()
    os.truncate(*files_in("shared"), 1 << 40)
    fleet.new_machine()
    warned(f"no entry has {1 << 40} bytes")


def test_a_signed_entry_does_not_answer_another_request(fleet):
    for make in (
        lambda n: build(f"#define V {n}"),
        lambda n: get_or_build({"n": n}, lambda: bytes(n)),
    ):
        shutil.rmtree("shared", ignore_errors=True)
        fleet.new_machine(signs="ci")
        right = make(1)
        (one,) = files_in("shared")
        make(2)
        (other,) = set(files_in("shared")) - {one}
        shutil.copy(other, one)
        shutil.copy(other, one.with_name(other.name))
        fleet.new_machine()
        with pytest.warns(IdentityWarning, match="signed for another key"):
            again = make(1)
        assert (again.origin, again.data) == ("compiled", right.data)


def test_an_untrusted_signer_is_not_believed_and_hides_no_trusted_one(fleet):
    fleet.new_machine(signs="stranger", trusts=())
    build(), build("#define V 2")
    fleet.new_machine(signs="ci")
    warned("not trusted", count=2)
    fleet.new_machine(trusts=("next", "ci"))
    assert build().origin == "remote"


def test_a_trusted_name_does_not_make_a_strangers_signature_good(fleet):
    build()
    (trusted,) = files_in("shared")
    trusted.unlink()
    fleet.new_machine(signs="stranger")
    build()
    files_in("shared")[0].rename(trusted)
    fleet.new_machine()
    warned("not trusted")


def test_a_folder_that_is_not_mounted_is_reported(fleet):
    fleet.new_machine()
    warned("No such file", count=2)


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter2@bucket/x",
        "s3://bucket/x?X-Amz-Signature=hunter2",
        "simplecache::file:///hunter2",
        "/hunter2::memory://x",
        "memory://hunter2",
        "relative/hunter2",
    ],
)
def test_a_url_that_could_lead_elsewhere_is_refused_and_not_repeated(fleet, monkeypatch, url):
    with server(lambda connection: connection.close()) as port:
        fleet.use_s3(port)
        monkeypatch.setenv("IDENTITY_REMOTE", url)
        assert "hunter2" not in warned("IDENTITY_REMOTE should be", count=2)


def test_missing_keys_are_explained_and_a_key_given_as_text_is_not_printed(fleet, monkeypatch):
    fleet.new_machine(trusts=())
    warned("no key is trusted")
    fleet.new_machine()
    secret = Path(fleet.key()).read_text()
    monkeypatch.setenv("IDENTITY_SIGNING_KEY", secret)
    assert secret.split("\n")[1] not in warned("given as text")


def test_a_silent_server_costs_one_wait_and_is_tried_again_later(fleet, monkeypatch):
    asked = []

    def answer_only_the_first(connection):
        asked.append(connection.recv(1 << 16)[:3])
        if len(asked) == 1:
            head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 19\r\n\r\n"
            connection.sendall(head + b"<ListBucketResult/>")

    fleet.new_machine()
    with server(answer_only_the_first) as port:
        fleet.use_s3(port)
        # The first request makes the client, which can take seconds on a busy machine.
        build("#define V 0")
        monkeypatch.setattr(remote.current(), "_timeout", 2)
        warned("no answer within", count=3)
        assert asked == [b"GET"] * 2
        monkeypatch.setattr(remote.current()._reading, "_until", 0)
        build("#define V 4")
        assert asked == [b"GET"] * 3
    assert maintenance.stats(store.current()).remote_errors == 2


def test_a_remote_that_lists_but_does_not_serve_is_left_alone_for_longer_each_time(
    fleet, monkeypatch
):
    def fail(*_):
        raise transport.Unreachable("it is overloaded")

    build("#define V 1"), build("#define V 2")
    fleet.new_machine()
    monkeypatch.setattr(transport.Transport, "get", fail)
    warned("overloaded")
    rest = remote.current()._reading
    first, rest._until = rest._length, 0
    build("#define V 2")
    assert rest._length == 2 * first


def test_a_server_that_drips_does_not_hold_up_the_exit(fleet, monkeypatch):
    def drip(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n")
        while True:
            connection.sendall(b" ")
            time.sleep(0.05)

    monkeypatch.setenv("IDENTITY_REMOTE_TIMEOUT", "1")
    with server(drip) as port:
        fleet.use_s3(port)
        assert finish(start("print(build().origin)")) == "compiled"


def test_a_file_system_that_hangs_does_not_hold_up_the_exit(fleet, monkeypatch):
    monkeypatch.setenv("IDENTITY_REMOTE_TIMEOUT", "0.2")
    code = """
        import os; os.mkfifo("stuck")  # opening it never returns, as on a dead NFS mount
        from identity.cache.shared.transport.folder import Folder
        Folder.list = lambda *_: open("stuck")
        print(build().origin)"""
    assert finish(start(code)) == "compiled"


def test_neither_the_endpoints_password_nor_the_servers_words_are_repeated(fleet):
    def deny(connection):
        connection.recv(1 << 16)
        body = b"<Error><Code>AccessDenied</Code><Message>hunter2</Message></Error>"
        connection.sendall(b"HTTP/1.1 403 No\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    with server(deny) as port:
        fleet.use_s3(port)
        assert "hunter2" not in warned("AccessDenied", count=2)
    fleet.new_machine(signs="other")
    with server(lambda connection: connection.close()) as port:
        fleet.use_s3(port, userinfo="id:hunter2@")
        assert "hunter2" not in warned("cannot be read", count=2)


def test_without_a_remote_none_of_it_is_imported():
    parts = (
        "fsspec",
        "cryptography",
        "identity.cache.shared.remote",
        "identity.cache.compiling.no_compiler",
    )
    code = f"print(build().origin, [name for name in {parts} if name in sys.modules])"
    assert finish(start(code)) == "compiled []"
