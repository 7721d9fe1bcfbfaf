"""The remote tier against a real S3 server. `.ci/with-s3 make test` starts one."""

import contextlib
import json
import os
import re
import shutil
import socket
import threading

import pytest

from identity import IdentityWarning, toolchain
from identity.files import FileHashes
from tests.cache.fleet import Fleet, server
from tests.support import REPO, build, finish, start, write

PORT = os.environ.get("TEST_S3_PORT")
pytestmark = pytest.mark.skipif(not PORT, reason="needs the S3 server of .ci/with-s3")


@pytest.fixture
def fleet(workdir, monkeypatch):
    import s3fs

    fleet = Fleet(workdir, monkeypatch)
    fleet.use_s3(PORT)
    fleet.s3 = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    with contextlib.suppress(OSError):  # another test made it
        fleet.s3.mkdir("kernels")
    fleet.s3.pipe_file("kernels/ready", b"1")  # a new server takes seconds over its first object
    fleet.new_machine(signs="ci")
    return fleet


@pytest.fixture
def requests(fleet):
    """What reaches the server, as seen by a relay in front of it."""
    seen = []

    def relay(client):
        def answer():
            with contextlib.suppress(OSError):
                while data := upstream.recv(1 << 16):
                    client.sendall(data)

        with socket.create_connection(("127.0.0.1", PORT)) as upstream:
            threading.Thread(target=answer, daemon=True).start()
            while data := client.recv(1 << 16):
                if line := re.match(rb"([A-Z]+) (/\S*) HTTP/", data):
                    seen.append("LIST" if b"list-type" in line[2] else line[1].decode())
                upstream.sendall(data)

    with server(relay) as port:
        fleet.use_s3(port)
        yield seen


def copy_of_the_toolkit(prefix):
    """NVRTC and its headers as another environment would hold them."""
    tools = toolchain.select("nvrtc", FileHashes())
    (prefix / "lib").mkdir(parents=True)
    for part in tools.compiler.parts:
        shutil.copy(part.path, prefix / "lib")
    (library,) = prefix.glob("lib/libnvrtc.so*")
    for folder in tools.include_dirs:
        place = "include/cccl" if folder.endswith("cccl") else "include"
        shutil.copytree(folder, prefix / place, dirs_exist_ok=True)
    return library


def test_two_environments_share_a_cub_kernel_with_one_compile(fleet, workdir, monkeypatch):
    code = """
        import json
        at = Path(sys.argv[1])
        a = identity.compile(at / "block_sum.cu", arch="sm_90", include_dirs=[at / "include"])
        print(json.dumps([a.origin, a.digest, len(a.inputs.manifest.files), a.roots]))"""
    answers = []
    for user in ("writer", "reader"):
        shutil.copytree(REPO / "examples", checkout := workdir / f"checkout-of-{user}")
        answers.append(json.loads(finish(start(code, checkout))))
        if user == "writer":
            fleet.new_machine()
            fleet.use_s3(PORT, user="reader")
            monkeypatch.setenv("IDENTITY_NVRTC", str(copy_of_the_toolkit(workdir / "env")))
    (origin, digest, headers, roots), (their_origin, their_digest, _, their_roots) = answers
    assert (origin, their_origin, digest) == ("compiled", "remote", their_digest)
    assert headers > 100
    assert all(root.startswith(str(workdir)) and root not in roots for root in their_roots)


def test_a_tampered_object_is_refused(fleet):
    honest = build()
    (name,) = fleet.s3.find(os.environ["IDENTITY_REMOTE"])
    fleet.s3.pipe_file(name, fleet.s3.cat_file(name).replace(b".entry k", b".entry j"))
    fleet.new_machine()
    with pytest.warns(IdentityWarning, match="not the one that was signed"):
        artifact = build()
    assert (artifact.origin, artifact.data) == ("compiled", honest.data)


def test_the_requests_are_those_that_the_manual_counts(fleet, requests):
    def counted(origin):
        requests.clear()
        assert build('#include "v.h"').origin == origin
        return requests

    write({"v.h": "#define V 1"})
    assert counted("compiled") == ["LIST", "PUT"]
    fleet.new_machine()
    requests.clear()
    list(map(finish, [start("""build('#include "v.h"')""") for _ in range(4)]))
    assert requests == ["LIST", "GET"]
    assert counted("disk") == []
    write({"v.h": "#define V 2"})
    assert counted("compiled") == ["LIST", "GET"]


def test_one_who_may_not_write_still_reads(fleet):
    build("#define V 3")
    fleet.use_s3(PORT, user="reader")
    fleet.new_machine(signs="other")
    with pytest.warns(IdentityWarning, match=r"cannot be written \(access denied") as caught:
        origins = [build(f"#define V {n}").origin for n in (1, 2, 3)]
    assert (origins, len(caught)) == (["compiled", "compiled", "remote"], 1)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("IDENTITY_REMOTE", "s3://kernles/x", "no such bucket: NoSuchBucket"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "wrong secret key: SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "hunter2", "the access key id is unknown: InvalidAccessKeyId"),
    ],
)
def test_a_wrong_setting_is_reported_by_its_cause(fleet, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    with pytest.warns(IdentityWarning, match=rf"cannot be read \({cause}\)"):
        assert build().origin == "compiled"


def test_a_forked_child_and_its_parent_both_go_on_fetching(fleet):
    for n in (1, 2, 3):
        build(f"#define V {n}")
    fleet.new_machine()
    code = """
        import os
        print(build("#define V 1").origin, flush=True)
        if os.fork():
            assert os.wait()[1] == 0
            print(build("#define V 3").origin)
        else:
            print(build("#define V 2").origin)"""
    assert finish(start(code)).split() == ["remote"] * 3
