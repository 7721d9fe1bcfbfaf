"""The store as a place on disk: who may touch it, and what happens when it is hurt."""

import os
import pwd
import shutil
import stat
import subprocess
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from identity import CacheMissError, IdentityWarning
from identity.cache import envelope, get_or_build
from identity.cache.local import store
from identity.cli import main
from identity.errors import InputError
from identity.libraries import Binary
from tests.support import build, finish, forget, start, value


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_store_is_private_whatever_the_umask(tmp_path, monkeypatch):
    store_dir = tmp_path / ".cache/identity"
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(store_dir))
    before = os.umask(0)
    try:
        build()
    finally:
        os.umask(before)
    assert mode(store_dir) == 0o700
    assert {mode(path) for path in store_dir.iterdir()} == {0o600}
    assert finish(start("print(build().origin)")) == "disk"


def replace_with(make):
    def hurt(entry, other):
        shutil.copy(entry, entry.parent.parent / "copy")
        entry.unlink()
        make(entry, entry.parent.parent / "copy")

    return hurt


@pytest.mark.parametrize(
    "hurt",
    [
        lambda entry, other: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry, other: entry.write_bytes(entry.read_bytes() + b"\0"),
        lambda entry, other: entry.write_bytes(entry.read_bytes().replace(b".entry", b".Entry")),
        lambda entry, other: entry.write_bytes(other.read_bytes()),
        lambda entry, other: entry.chmod(0o666),
        lambda entry, other: os.truncate(entry, 1 << 40),
        lambda entry, other: os.link(entry, entry.parent.parent / "twin"),
        replace_with(lambda entry, copy: entry.symlink_to(copy)),
        replace_with(lambda entry, copy: os.mkfifo(entry, 0o600)),
    ],
    ids=["cut", "padded", "flipped", "swapped", "mode", "huge", "link", "symlink", "fifo"],
)
def test_a_hurt_entry_is_a_miss_and_is_replaced(store_dir, hurt):
    entry, other = (store_dir / f"{build(f'#define V {n}').key}.artifact" for n in (1, 2))
    hurt(entry, other)
    for origin in ("compiled", "disk"):
        forget()
        artifact = build("#define V 1")
        assert (artifact.origin, value(artifact)) == (origin, 1)


@pytest.mark.parametrize("entry_type", ["index", "witness", "tally"])
def test_hurt_bookkeeping_never_gives_the_wrong_kernel(store_dir, entry_type):
    build("#define V 1"), build("#define V 2")
    files = sorted(store_dir.glob(f"*.{entry_type}"))
    contents = [path.read_bytes() for path in files]
    for path, data in zip(files, [*contents[1:], b"junk"], strict=True):
        path.write_bytes(data)
    forget()
    assert [value(build(f"#define V {n}")) for n in (1, 2)] == [1, 2]


def open_to_all(path):
    path.mkdir()
    path.chmod(0o777)


def readable_and_used(path):
    path.mkdir(mode=0o755)
    (path / "notes.txt").touch()


def someone_elses(path):
    if os.geteuid():
        pytest.skip("only root can give a folder away")
    path.mkdir(mode=0o700)
    os.chown(path, 12345, -1)


@pytest.mark.parametrize(
    ("prepare", "remedy"),
    [
        (open_to_all, "chmod 700"),
        (readable_and_used, "chmod 700"),
        (someone_elses, "another user"),
        (lambda path: path.touch(), "set IDENTITY_CACHE_DIR"),
    ],
)
def test_a_refused_store_warns_once_and_the_compile_succeeds(store_dir, prepare, remedy):
    prepare(store_dir)
    with pytest.warns(IdentityWarning, match=remedy) as caught:
        assert [value(build(f"#define V {n}")) for n in (1, 2)] == [1, 2]
    assert len(caught) == 1
    assert not list(store_dir.parent.rglob("*.artifact"))


@pytest.mark.parametrize("parent_mode", [0o1777, 0o2777, 0o777, 0o2775, 0o2770], ids=oct)
def test_ordinary_places_work_even_through_a_symlinked_home(tmp_path, monkeypatch, parent_mode):
    (tmp_path / "real").mkdir()
    (tmp_path / "real").chmod(parent_mode)
    (tmp_path / "home").symlink_to("real")
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(tmp_path / "home/.cache/identity"))
    assert (tmp_path / f"real/.cache/identity/{build().key}.artifact").exists()


def test_the_default_is_under_the_xdg_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("IDENTITY_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (tmp_path / f"identity/{build().key}.artifact").exists()


@pytest.fixture
def homeless(workdir, monkeypatch):
    """A user with no HOME and no passwd entry, as in a container that runs under any uid."""
    for name in ("IDENTITY_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(store, "_stores", {})


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"HOME": ""},
        {"HOME": "home"},
        {"XDG_CACHE_HOME": "cache"},
        {"IDENTITY_CACHE_DIR": "~/x"},
        {"IDENTITY_CACHE_DIR": "~no-such-user/x", "HOME": "/"},
    ],
    ids=str,
)
def test_with_no_home_it_warns_once_and_caches_in_memory(homeless, monkeypatch, variables):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with pytest.warns(IdentityWarning, match="no home folder; set IDENTITY_CACHE_DIR") as caught:
        built = [build(f"#define V {n}") for n in (1, 2, 1)]
    assert [(value(a), a.origin) for a in built] == [
        (1, "compiled"),
        (2, "compiled"),
        (1, "memory"),
    ]
    assert (len(caught), os.listdir()) == (1, [])


def test_with_no_home_what_needs_the_store_says_so(homeless, monkeypatch):
    remedy = "no home folder; set IDENTITY_CACHE_DIR"
    for command in (["cache", "stats"], ["audit"]):
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code
        assert remedy in " ".join(result.output.split())
    monkeypatch.setenv("IDENTITY_FAIL_ON_MISS", "1")
    with pytest.raises(CacheMissError, match=remedy):
        build()
    assert not os.listdir()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "passwd/.cache/identity"),
        ({"HOME": ""}, "passwd/.cache/identity"),
        ({"HOME": "home"}, "passwd/.cache/identity"),
        ({"HOME": "{}/home", "XDG_CACHE_HOME": "cache"}, "home/.cache/identity"),
        ({"HOME": "{}/home", "IDENTITY_CACHE_DIR": "~//x"}, "home/x"),
        ({"HOME": "{}/home", "IDENTITY_CACHE_DIR": "~ada/x"}, "passwd/x"),
        ({"IDENTITY_CACHE_DIR": "./~x"}, "~x"),
    ],
    ids=str,
)
def test_the_store_goes_to_the_first_usable_home(
    homeless, workdir, monkeypatch, variables, expected
):
    entry = SimpleNamespace(pw_dir=f"{workdir}/passwd")
    monkeypatch.setattr(pwd, "getpwuid", {os.getuid(): entry}.__getitem__)
    monkeypatch.setattr(pwd, "getpwnam", {"ada": entry}.__getitem__)
    for name, text in variables.items():
        monkeypatch.setenv(name, text.format(workdir))
    assert store.current().require().path == str(workdir / expected)


def test_a_folder_fresh_from_mkdir_is_taken_over(store_dir):
    store_dir.mkdir(mode=0o755)
    build()
    assert mode(store_dir) == 0o700


def test_a_folder_swapped_in_later_is_not_used(store_dir):
    build()
    store_dir.rename(store_dir.with_name("moved"))
    open_to_all(store_dir)
    assert store_dir.with_name("moved").joinpath(f"{build('#define V 2').key}.artifact").exists()
    assert not list(store_dir.iterdir())


def test_a_removed_store_is_made_again(store_dir):
    build()
    shutil.rmtree(store_dir)
    assert (store_dir / f"{build('#define V 2').key}.artifact").exists()


@pytest.fixture
def small_disk(store_dir):
    def mount(*arguments):
        return subprocess.run(["mount", *arguments, store_dir], capture_output=True).returncode

    store_dir.mkdir()
    if mount("-t", "tmpfs", "-o", "size=256k,mode=700", "tmpfs"):
        pytest.skip("cannot mount a file system")
    yield mount
    subprocess.run(["umount", "--lazy", store_dir], check=True)


def test_a_full_disk_warns_once_leaves_no_litter_and_recovers(store_dir, small_disk):
    with pytest.warns(IdentityWarning, match="No space left.*free some space") as caught:
        for number in (1, 2):
            assert len(get_or_build({"n": number}, lambda: bytes(1 << 20)).data) == 1 << 20
    assert len(caught) == 1
    assert not list(store_dir.glob("*.tmp"))
    build()
    forget()
    assert build().origin == "disk"


def test_a_read_only_store_serves_quietly_and_warns_on_a_miss(small_disk):
    build()
    assert small_disk("-o", "remount,ro") == 0
    forget()
    assert build().origin == "disk"
    with pytest.warns(IdentityWarning, match="Read-only file system"):
        assert value(build("#define V 2")) == 2


def test_an_oversized_artifact_is_returned_but_not_stored(monkeypatch):
    monkeypatch.setattr(envelope, "MAX_BYTES", 1 << 20)
    with pytest.warns(IdentityWarning, match="limit of 1 MiB"):
        assert len(get_or_build({}, lambda: bytes(2 << 20)).data) == 2 << 20


def test_a_framework_builds_once_for_each_record():
    def get(tile, data):
        artifact = get_or_build({"tile": tile}, lambda: data)
        return artifact.origin, artifact.data

    assert [get(1, b"a"), get(1, b"x"), get(2, b"b")] == [
        ("compiled", b"a"),
        ("memory", b"a"),
        ("compiled", b"b"),
    ]
    forget()
    assert get(1, b"x") == ("disk", b"a")
    with pytest.raises(InputError, match="must return bytes"):
        get(3, "text")


def test_a_record_with_an_unknown_field_is_not_cached():
    with pytest.warns(IdentityWarning, match="sha256 is unknown"):
        built = [get_or_build(Binary("tool", None), lambda: b"a") for _ in range(2)]
    assert {(artifact.key, artifact.origin) for artifact in built} == {(None, "compiled")}
