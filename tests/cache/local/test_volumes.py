"""The store on a pod's volumes, which belong to root and which other users may write to."""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from identity import IdentityWarning, signing
from identity.cache import get_or_build
from identity.cache.local import store
from identity.errors import InputError

USER, OTHER, GROUP = 10001, 10002, 20001


@pytest.fixture
def node(monkeypatch):
    """A folder of root's that other users can enter, as they cannot enter pytest's."""
    if os.geteuid():
        pytest.skip("only root can act as other users")
    get_or_build({}, lambda: b"")  # Another user may be unable to import what this needs.
    monkeypatch.setattr(store, "_stores", {})
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        os.chmod(path, 0o755)
        yield Path(path)


@contextlib.contextmanager
def acting_as(uid, groups=(GROUP,)):
    before = os.getgroups(), os.getegid()
    os.setgroups(groups), os.setegid(uid), os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0), os.setegid(before[1]), os.setgroups(before[0])


def volume(path, mode, group=GROUP):
    path.mkdir()
    os.chown(path, 0, group)
    path.chmod(mode)
    return path


def remount(path):
    """What the kubelet does to a persistent volume for a pod's fsGroup."""
    for each in (path, *path.rglob("*")):
        os.chown(each, -1, GROUP)
        each.chmod(each.stat().st_mode | (0o2770 if each.is_dir() else 0o660))


def obtain(data=b"ours", *, uid=USER, afresh=True):
    if afresh:
        store._stores.clear()
    with acting_as(uid):
        store.current().memory.forget()
        artifact = get_or_build({"kernel": 1}, lambda: data)
    return artifact.origin, artifact.data


@pytest.mark.parametrize("mode", [0o2777, 0o777, 0o1777, 0o2775, 0o2770], ids=oct)
@pytest.mark.parametrize("below", ["", "a/store"])
def test_a_volume_holds_a_private_store(node, monkeypatch, mode, below):
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(volume(node / "cache", mode) / below))
    assert [obtain(), obtain()] == [("compiled", b"ours"), ("disk", b"ours")]
    folder = Path(store.current().directory.path)
    assert folder == node / "cache" / (below or f"identity-{USER}")
    assert (folder.stat().st_mode & 0o777, folder.stat().st_uid) == (0o700, USER)
    assert stat.S_IMODE((node / "cache").stat().st_mode) == mode


def test_each_user_of_a_volume_has_a_store(node, monkeypatch):
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(volume(node / "cache", 0o2777)))
    for origin in "compiled", "disk":
        for uid in 0, USER, OTHER:
            assert obtain(b"%d" % uid, uid=uid) == (origin, b"%d" % uid)


@pytest.mark.parametrize("mode", [0o700, 0o777, 0o2770], ids=oct)
def test_a_store_that_another_user_put_in_its_place_is_never_served(node, monkeypatch, mode):
    cache = volume(node / "cache", 0o2777)
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(cache / "theirs"))
    obtain(b"theirs", uid=OTHER)
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(cache / "store"))
    obtain()
    with acting_as(OTHER):
        (cache / "store").rename(cache / "moved")
        (cache / "theirs").rename(cache / "store")
        (cache / "store").chmod(mode)
    assert obtain(afresh=False) == ("disk", b"ours")
    with pytest.warns(IdentityWarning, match="another user|Permission denied"):
        assert obtain() == ("compiled", b"ours")


@pytest.mark.parametrize(("mode", "below"), [(0o2777, ""), (0o2777, "inner"), (0o2770, "")])
def test_another_users_link_is_not_followed_to_a_folder_of_ours(node, monkeypatch, mode, below):
    cache = volume(node / "cache", mode)
    with acting_as(USER):
        (cache / "downloads").mkdir(0o700)
    with acting_as(OTHER):
        (cache / "store").symlink_to("downloads")
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(cache / "store" / below))
    with pytest.warns(IdentityWarning, match="store is a link that another user made"):
        obtain()
    assert not os.listdir(cache / "downloads")


@pytest.mark.parametrize("below", ["", "store"])
def test_what_a_remount_opened_to_the_group_is_dropped(node, monkeypatch, below):
    cache = volume(node / "cache", 0o2775)
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(cache / "theirs"))
    obtain(b"theirs", uid=OTHER)
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(cache / below))
    obtain()
    folder = Path(store.current().directory.path)
    remount(cache)
    with acting_as(OTHER):
        (theirs,) = (cache / "theirs").glob("*.artifact")
        shutil.copyfile(theirs, folder / theirs.name)  # The file stays the user's own.
    with pytest.warns(IdentityWarning, match="dropped; in a pod, set fsGroupChangePolicy"):
        assert obtain() == ("compiled", b"ours")
    assert obtain() == ("disk", b"ours")
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_a_groups_own_folder_is_not_closed_to_it(store_dir):
    store_dir.mkdir()
    store_dir.chmod(0o2770)
    (store_dir / "notes.txt").touch()
    assert "chmod 700" in store.current().problem
    assert stat.S_IMODE(store_dir.stat().st_mode) == 0o2770


def test_a_secret_is_read_by_its_group_or_the_error_says_how(node):
    signing.generate(node / "data")
    (key := node / "ci.key").symlink_to("data")
    expected = signing.private_key(key).public_key()
    os.chown(key, 0, GROUP)
    for mode in 0o440, 0o644:
        key.chmod(mode)
        with acting_as(USER):
            assert signing.private_key(key).public_key() == expected
    key.chmod(0o400)
    with acting_as(USER), pytest.raises(InputError, match=r"mode 400, uid 0 .* set fsGroup"):
        signing.private_key(key)
