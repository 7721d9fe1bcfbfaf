import logging
import os
import time

import pytest

from identity import IdentityWarning
from identity.cache import get_or_build
from identity.cache.local import maintenance, store
from identity.cache.local.directory import PrivateDirectory
from tests.support import build, finish, forget, start, write


def blob(number):
    time.sleep(0.012)  # a tick of the file system's clock, so that the order of use is plain
    return get_or_build({"n": number}, lambda: bytes(10_000), name=str(number))


def names():
    return [entry.name for entry in maintenance.listing(store.current())]


def test_counters_add_up_across_processes():
    build()
    finish(start("build(), build(), build()"))
    with pytest.warns(IdentityWarning):
        (finding,) = build("#define V __TIME__[7]").findings
    stats = maintenance.stats(store.current())
    assert (stats.entries, stats.misses) == (1, 2)
    assert stats.hits == {"memory": 2, "disk": 1, "remote": 0}
    assert stats.uncached == {finding.code: 1}


@pytest.mark.parametrize("between", [forget, lambda: None], ids=["disk hit", "memory hit"])
def test_the_cap_evicts_the_least_recently_used(monkeypatch, between):
    monkeypatch.setenv("IDENTITY_CACHE_SIZE", "35K")
    blob(1), blob(2), blob(3)
    between()
    blob(1), blob(4)
    assert sorted(names()) == ["1", "3", "4"]
    assert maintenance.stats(store.current()).evictions == 1


def test_the_first_miss_of_a_day_clears_abandoned_files(store_dir):
    store_dir.mkdir(mode=0o700)
    old, live = (store_dir / f"{'a' * 64}.artifact.{digit * 16}.tmp" for digit in "01")
    old.touch(), live.touch()
    os.utime(old, (0, 0))
    blob(1)
    assert list(store_dir.glob("*.tmp")) == [live]


@pytest.mark.parametrize("empty", [maintenance.clear, lambda s: maintenance.prune(s, 0)])
def test_nothing_removes_a_file_that_the_store_did_not_write(store_dir, empty):
    build()
    theirs = [store_dir / name for name in ("notes.tmp", "a" * 64, "my.artifact", "sub/x.index")]
    write(dict.fromkeys(theirs, "mine"))
    for path in theirs:
        os.utime(path, (0, 0))
    assert not maintenance.check(store.current(), repair=True).damaged
    assert empty(store.current()).entries == 1
    assert names() == []
    assert all(path.exists() for path in theirs)


def test_neither_a_hit_nor_a_miss_lists_the_folder(monkeypatch):
    build()
    forget()
    monkeypatch.delattr(PrivateDirectory, "scan")
    assert [build().origin, build("#define V 2").origin] == ["disk", "compiled"]


@pytest.mark.parametrize(
    ("files", "keywords", "reason"),
    [
        ({"inc/tile.h": "#define V 2"}, {}, "inc/tile.h changed"),
        ({"tile.h": "#define V 2"}, {}, "tile.h appeared"),
        ({}, {"options": ["-DBK=64", "-DA"]}, "option -DBK 32 -> 64"),
        ({}, {"options": ["-DBK=32"]}, "option -DA removed"),
        ({}, {"options": ["-DBK=32", "-DA", "-DB"]}, "option -DB added"),
        ({}, {"options": ["-DA", "-DBK=32"]}, "the order or spelling of the options changed"),
        ({}, {"options": ["-D", "BK=64", "-DA"]}, "option -DBK 32 -> 64"),
        ({}, {"options": ["-DBK=32", "-DA", "-Xptxas", "-O2"]}, "option -Xptxas=-O2 added"),
        ({}, {"arch": "sm_80"}, "arch sm_90 -> sm_80"),
        ({}, {"revisions": {"schema": 2}}, "revisions schema unset -> 2"),
        ({}, {"prelude": "#define V 3"}, "kernel.cu changed"),
        ({}, {"name": "new.cu"}, "no earlier build of new.cu is in the cache"),
    ],
)
def test_a_miss_logs_how_it_differs_from_the_nearest_build(
    workdir, caplog, files, keywords, reason
):
    write({"inc/tile.h": "#define V 1"})
    usual = {"prelude": '#include "tile.h"', "include_dirs": ["inc"], "options": ["-DBK=32", "-DA"]}
    build(**usual)
    build("#define V 9", arch="sm_86", options=["-DFAR"])
    write(files)
    with caplog.at_level(logging.INFO, "identity.cache"):
        build(**usual | keywords)
    assert [message.partition(": ")[2] for message in caplog.messages] == [reason]


def test_the_nearest_build_is_of_the_same_text_however_many_headers_changed(workdir, caplog):
    names = [f"{letter}.h" for letter in "abcdefghijklm"]
    prelude = "".join(f'#include "{name}"\n' for name in names)
    write(dict.fromkeys(names, "#define V 1"))
    build(prelude), build("#define V 9")
    write(dict.fromkeys(names, "#define V 2"))
    with caplog.at_level(logging.INFO, "identity.cache"):
        build(prelude)
    reasons = [*(f"{name} changed" for name in names[:10]), "and 3 more"]
    assert caplog.messages == [f"compiling kernel.cu: {'; '.join(reasons)}"]
