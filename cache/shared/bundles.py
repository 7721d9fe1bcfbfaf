"""Bundles: entries of the store as one signed file."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from identity.cache.artifact import Artifact
from identity.cache.envelope import Damaged
from identity.cache.local import counters, entries, lookup
from identity.cache.local.store import Store
from identity.cache.shared import container, imported, trust
from identity.cache.shared.container import Purpose, Table
from identity.errors import InputError, StoreError, warn
from identity.records import record


@record("identity.bundle-summary")
class Summary:
    entries: int
    bytes: int
    signer: str


def export(
    store: Store,
    path: Path,
    key_path: str | None = None,
    names: Sequence[str] = (),
    architectures: Sequence[str] = (),
) -> Summary:
    """Sign the entries that have one of `names`, with wildcards, and one of `architectures`."""
    if not (key := trust.signing_key(key_path)):
        raise InputError(f"a bundle is signed; pass --key or set {trust.SIGNING_KEY} (see keygen)")
    _refuse_to_replace_other_files(path)
    asked = [*(f"--name {name}" for name in names), *(f"--arch {arch}" for arch in architectures)]
    matched: set[str] = set()

    def chosen() -> Iterator[Artifact]:
        # The oldest comes first, so that the newest is also imported last.
        for file in entries.files(store.require()):
            if not (artifact := file.is_artifact and lookup.stored(store, file.key)):
                continue
            by_name = [f"--name {name}" for name in names if fnmatchcase(artifact.name, name)]
            targets = (artifact.arch or "").split(",")  # A fatbin or an object may have several.
            by_arch = [f"--arch {arch}" for arch in architectures if arch in targets]
            is_host_code = artifact.described is not None and artifact.arch is None
            if (by_name or not names) and (by_arch or is_host_code or not architectures):
                matched.update(by_name, by_arch)
                yield artifact

    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            table = container.write(file, Purpose.BUNDLE, chosen(), key)
        if not table.rows:
            what = "has no such entry" if names or architectures else "is empty"
            raise InputError(f"there is nothing to export: the cache at {store.path} {what}")
        temporary.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    if unmatched := ", ".join(option for option in asked if option not in matched):
        hint = "`identity cache list` shows what the cache holds"
        warn(f"the bundle has no entry for {unmatched}; {hint}")
    return _summary(table)


def import_(store: Store, path: Path, key_paths: Sequence[str] = ()) -> Summary:
    """Store a bundle's entries, once all of it is checked. Raises InputError or StoreError."""
    trusted = trust.trusted_keys(key_paths)
    store.require()
    try:
        if path.exists() and not path.is_file():
            raise Damaged("it is read twice, so it must be a regular file")
        with open(path, "rb") as file:
            table = container.read_table(file, Purpose.BUNDLE, trusted)
            start = file.tell()
            for _ in container.read_artifacts(file, table):
                pass
            _require_room(store, _summary(table).bytes)
            # A bundle need not fit in memory. The second reading checks each entry again.
            file.seek(start)
            for artifact in container.read_artifacts(file, table):
                if not imported.save(store, artifact):
                    raise StoreError(f"{artifact.name} cannot be stored in {store.path}")
    except Damaged as error:
        raise InputError(f"{path} is refused: {error}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    finally:
        counters.flush(store)
    return _summary(table)


def _require_room(store: Store, size: int) -> None:
    """Refuse what would be evicted as soon as it was stored."""
    cap = counters.size_cap()
    if cap and size > cap * counters.LOW_WATER:
        raise StoreError(f"the bundle's {size} bytes do not fit; raise IDENTITY_CACHE_SIZE")
    if size > store.require().free_bytes():
        raise StoreError(f"the bundle's {size} bytes do not fit in the free space at {store.path}")


def _refuse_to_replace_other_files(path: Path) -> None:
    """A slip such as `cache export release.key` must not overwrite the key."""
    if not path.exists():
        return
    if path.is_file():
        with open(path, "rb") as file:
            if file.read(len(Purpose.BUNDLE.value)) in (b"", Purpose.BUNDLE.value):
                return
    raise InputError(f"{path} exists and is not a bundle; choose another name")


def _summary(table: Table) -> Summary:
    return Summary(len(table.rows), sum(row.size for row in table.rows), table.signer)
