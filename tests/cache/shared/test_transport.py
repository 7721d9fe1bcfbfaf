"""What every kind of storage does, on a folder and on a real S3 server."""

import time

import pytest

from identity.cache.shared.transport import Transport, Unreachable


def soon():
    return time.monotonic() + 60


def test_all_below_the_root_is_listed_up_to_a_limit_and_can_be_removed(workdir):
    remote = Transport(str(workdir / "shared"))
    with pytest.raises(Unreachable, match="No such file"):
        remote.list_all(5, soon())
    for name in ("v1/a/x", "v1/b/y", "probe"):
        remote.put(name, name.encode(), soon())
    objects, more = remote.list_all(3, soon())
    assert ({o[:2] for o in objects}, more) == ({("v1/a/x", 6), ("v1/b/y", 6), ("probe", 5)}, False)
    objects, more = remote.list_all(2, soon())
    assert (len(objects), more) == (2, True)
    remote.remove("probe", soon())
    remote.remove("probe", soon())
    assert remote.get("probe", 5, soon()) is None
