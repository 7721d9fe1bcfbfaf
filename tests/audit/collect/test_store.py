"""A store that cannot take another entry."""

import errno
import os
import resource

import pytest

from identity.audit.checks import general
from identity.audit.collect.store import health
from identity.cache.local import entries
from identity.cache.local import store as stores
from identity.cache.local.locks import LOCK_FILE
from identity.records import replace
from tests.audit.support import recorded


def found():
    report = replace(recorded("machine"), store=health(stores.current()))
    assert set(os.listdir(report.store.path)) <= {LOCK_FILE}
    assert not stores.current().counts
    return "".join(map(str, general.check(report)))


def test_a_sound_store_has_no_finding():
    assert found() == ""


def test_a_limit_on_file_sizes_is_named(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # The limit would cut such files short.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        said = found()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "ulimit -f allows 1024 bytes) [store-unwritable]" in said


@pytest.mark.parametrize(("call", "number"), [("fsync", errno.EDQUOT), ("rename", errno.EPERM)])
def test_a_fault_in_a_late_step_of_a_put_is_found(monkeypatch, call, number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, call, fail)
    assert os.strerror(number) in found()


def test_a_cap_that_no_entry_fits_under_is_named(monkeypatch):
    monkeypatch.setenv("IDENTITY_CACHE_SIZE", "100")
    assert "IDENTITY_CACHE_SIZE is 100 bytes" in found()


def test_a_lock_that_cannot_be_had_is_named(store_dir):
    store_dir.mkdir(mode=0o700)
    (store_dir / LOCK_FILE).mkdir()
    assert f"{LOCK_FILE}: Is a directory" in found()


def test_what_a_killed_trial_would_leave_is_temporary_and_so_is_swept(monkeypatch):
    rename, seen = os.rename, []

    def look(*names, **folders):
        seen.append([file.temporary for file in entries.files(stores.current().directory)])
        rename(*names, **folders)

    monkeypatch.setattr(os, "rename", look)
    assert found() == ""
    assert seen[:2] == [[True], [True, True]]
