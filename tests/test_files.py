import hashlib
import os

import pytest

from identity import files, settings
from identity.cache.local.store import Store
from identity.errors import InputError
from tests.support import let_files_settle


def test_a_hash_is_remembered_between_processes_until_the_file_changes(
    tmp_path, store_dir, monkeypatch
):
    path = tmp_path / "library"
    path.write_bytes(b"one")
    let_files_settle()
    assert Store(str(store_dir)).hashes.sha256(path) == hashlib.sha256(b"one").hexdigest()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert Store(str(store_dir)).hashes.sha256(path) == hashlib.sha256(b"one").hexdigest()

    before = path.stat()
    path.write_bytes(b"two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Store(str(store_dir)).hashes.sha256(path) == hashlib.sha256(b"two").hexdigest()


@pytest.mark.parametrize(
    ("ctime", "age", "settled"),
    [
        (5.123456, 0.01, False),
        (5.123456, 0.05, True),
        (5.0, 1.9, False),
        (5.0, 2.1, True),
        (5.123, -9, False),
    ],
)
def test_a_stamp_is_trusted_only_after_its_clock_has_moved_on(ctime, age, settled):
    status = os.stat_result((0,) * 10, {"st_ctime_ns": round(ctime * 1e9)})
    assert files.is_settled(status, round((ctime + age) * 1e9)) == settled


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("12", 12), ("1k", 1024), ("1.5 GiB", 3 << 29), ("2MB", 2 << 20)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert settings.parse_size(text, "size") == size


@pytest.mark.parametrize(
    "read", [settings.flag, lambda n: settings.size(n, 0), lambda n: settings.seconds(n, 0)]
)
def test_a_bad_setting_is_named(monkeypatch, read):
    monkeypatch.setenv("IDENTITY_X", "plenty")
    with pytest.raises(InputError, match="IDENTITY_X is 'plenty'"):
        read("IDENTITY_X")
