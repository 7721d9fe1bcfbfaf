"""What every kind of storage does. `.ci/with-s3 make test` adds a real S3 server."""

import contextlib
import os

import pytest

from identity.cache.shared.transport import Transport, Unreachable
from tests.cache.fleet import Fleet
from tests.cache.shared.buckets import Bucket, soon, use_gcs


@pytest.fixture(params=["folder", "s3", "gs"])
def remote(request, workdir, monkeypatch):
    if request.param == "folder":
        yield Transport(str(workdir / "shared"))
    elif request.param == "s3":
        if not (port := os.environ.get("TEST_S3_PORT")):
            pytest.skip("needs the S3 server of .ci/with-s3")
        import s3fs

        Fleet(workdir, monkeypatch).use_s3(port)
        with contextlib.suppress(OSError):  # another test made it
            s3fs.S3FileSystem(skip_instance_cache=True).mkdir("kernels")
        yield Transport(os.environ["IDENTITY_REMOTE"])
    else:
        pytest.importorskip("gcsfs")
        with Bucket().serving() as bucket:
            use_gcs(monkeypatch, bucket.port)
            yield Transport("gs://kernels/with a space/")


def test_what_is_put_is_listed_read_and_removed(remote):
    assert remote.list("v1/a", soon(), may_be_new=True) == []
    objects = {"v1/a/x": b"12345", "v1/a/below/y": b"", "v1/ab/z": b"1", "probe": b"22"}
    for name, data in objects.items():
        remote.put(name, data, soon())

    assert [found[:2] for found in remote.list("v1/a", soon(), may_be_new=False)] == [("x", 5)]
    assert remote.list("v1/none", soon(), may_be_new=False) == []
    listed, more = remote.list_all("v1", 3, soon())
    sizes = {name: len(data) for name, data in objects.items() if name != "probe"}
    assert ({found.name: found.size for found in listed}, more) == (sizes, False)
    listed, more = remote.list_all("v1", 2, soon())
    assert (len(listed), more) == (2, True)

    assert {name: remote.get(name, 99, soon()) for name in objects} == objects
    assert remote.get("v1/a/x", 3, soon()) == b"123"
    remote.remove("probe", soon())
    remote.remove("probe", soon())
    assert remote.get("probe", 5, soon()) is None


def test_a_folder_is_listed_newest_first_without_the_file_systems_own(workdir):
    remote = Transport(str(workdir / "shared"))
    with pytest.raises(Unreachable, match="No such file"):
        remote.list_all("v1", 5, soon())
    for name, when in {"a": 2, "b": 3, "c": 1, "lost+found/d": 4, ".zfs/e": 5}.items():
        remote.put(f"v1/{name}", b"1", soon())
        os.utime(workdir / "shared/v1" / name, (when, when))
    listed = remote.list_all("v1", 5, soon())
    assert listed.objects == [("v1/b", 1, 3), ("v1/a", 1, 2), ("v1/c", 1, 1)]
