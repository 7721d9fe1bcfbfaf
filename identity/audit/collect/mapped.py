"""The mapped libraries that can change results, and what is wrong with them.

They are those with device code, and those of CUDA that have none, such as its compilers.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from identity.audit.collect.packages import Owner, Packages
from identity.audit.collect.process import Process, path_of_mapping
from identity.audit.model import Library
from identity.cuda import device_code
from identity.files import FileHashes
from identity.findings import Finding, Severity
from identity.libraries import Mapped, content_of

# A wheel that bundles a library puts a hash into its name: libcudart-d0da41ae.so.12.
_FILE = re.compile(r"(?P<name>lib.+?)(?:-[0-9a-f]{8})?\.so(?:\.(?P<version>\d[\d.]*))?")
_CUDA = re.compile(
    r"lib(cuda(rt)?$|cu(blas|dnn|dss|fft|file|pti|rand|solver|sparse|tensor)|nccl|npp|nvidia-|"
    r"nv(rtc|JitLink|fatbin|vm|shmem|jpeg|infer|comp|ToolsExt)|torch_c(pu|uda)|c10_cuda|triton$|"
    r"transformer_engine)"
)
_HELPER = re.compile(r"lib(nvidia-|cupti|nvToolsExt)")
_RESTART = "Restart the process."


class _Found(NamedTuple):
    file: Mapped
    name: str
    version: str | None  # that in the file's name


class Content(NamedTuple):
    sha256: str | None
    code: str | None = None


# The content of files by path and inode. It outlasts their deletion, for one who watches a job.
Contents = dict[tuple[str, int], Content]


def libraries(
    process: Process, packages: Packages, hashes: FileHashes, seen: Contents
) -> tuple[tuple[Library, ...], list[Finding]]:
    files = list(filter(None, (_recognise(process, file) for file in process.mapped)))
    contents = _side_by_side(lambda found: _content(process, found, hashes, seen), files)

    found, findings = [], list[Finding]()
    for (file, name, in_name), (sha256, code) in zip(files, contents, strict=True):
        # If the file was replaced, the package that owns its path now says nothing about it.
        owner = None if file.deleted else packages.owner(file.path, sha256)
        package = owner.package if owner else None
        library = Library(name, sha256, _version(in_name, owner), package, file.path, code)
        found.append(library)
        findings += _changed(process, file, library)
        findings += _not_as_installed(library, owner)
        if in_name and not (owner and owner.sha256):
            soname = f"{name}.so.{in_name.partition('.')[0]}"
            findings += _shadowing(library, list(packages.installed(soname)), packages)
    found.sort(
        key=lambda library: (library.name, library.code or library.sha256 or "", library.path)
    )
    return tuple(found), [*findings, *_duplicates([f for f in found if is_reported(f.name)])]


def _recognise(process: Process, file: Mapped) -> _Found | None:
    file_name, has_device_code = _file_name(process, file), file.path in process.with_device_code
    if parts := _FILE.fullmatch(file_name):
        wanted = has_device_code or is_reported(parts["name"])
        return _Found(file, parts["name"], parts["version"]) if wanted else None
    if not has_device_code:
        return None
    # Many packages call their extension _C, so it is named as Python would import it.
    names = [file_name.partition(".")[0]]
    for folder in Path(file.path).parents:
        if not os.path.exists(f"{process.root}{folder}/__init__.py"):
            break
        names.insert(0, folder.name)
    return _Found(file, ".".join(names), None)


def _side_by_side(work: Callable[[_Found], Content], files: Sequence[_Found]) -> list[Content]:
    """A PyTorch job maps gigabytes."""
    try:
        with futures.ThreadPoolExecutor() as pool:
            return list(pool.map(work, files))
    except RuntimeError:  # Python is shutting down, and neither imports the pool nor runs it.
        return list(map(work, files))


def is_reported(name: str) -> bool:
    """Whether a library of that name, such as "libnccl", is in a report whatever it holds."""
    return bool(_CUDA.match(name))


def is_helper(library: Library) -> bool:
    """Helpers cannot change results. A rank that compiled or logged loads more of them."""
    return bool(_HELPER.match(library.name))


def _was_kept_by_nfs(file: Mapped) -> bool:
    """NFS cannot delete a file that is in use, and gives it a name such as .nfs0000001a instead."""
    return os.path.basename(file.path).startswith(".nfs")


def _file_name(process: Process, file: Mapped) -> str:
    if _was_kept_by_nfs(file):
        from elftools.common.exceptions import ELFError
        from elftools.elf.elffile import ELFFile

        with contextlib.suppress(OSError, ELFError), open(process.root + file.path, "rb") as stream:
            elf: Any = ELFFile(stream)
            for section in elf.iter_sections("SHT_DYNAMIC"):
                for tag in section.iter_tags("DT_SONAME"):
                    return str(tag.soname)
    return os.path.basename(file.path)


def _content(process: Process, found: _Found, hashes: FileHashes, seen: Contents) -> Content:
    file = found.file
    # The process has pages of both the old and the new content, so neither hash is right.
    if _was_overwritten(process, file):
        return Content(None)
    known = seen.get((file.path, file.inode), Content(None))
    with contextlib.suppress(OSError):
        path, sha256 = _read(process, file, hashes)
        if sha256 != known.sha256:
            code = None if is_reported(found.name) else device_code.loaded_digest(path)
            known = seen[file.path, file.inode] = Content(sha256, code)
    return known


def _read(process: Process, file: Mapped, hashes: FileHashes) -> tuple[str, str]:
    """A path that leads to the file, and its hash. Raises OSError."""
    for root in () if file.deleted else dict.fromkeys((process.root, "")):
        if sha256 := content_of(file._replace(path=root + file.path), hashes):
            return root + file.path, sha256
    path = path_of_mapping(process.proc, file)
    return path, hashes.sha256(path)


def _version(in_name: str | None, owner: Owner | None) -> str | None:
    """The version in the name if that is complete (libcuda.so.580.65.06), else the package's."""
    if in_name and in_name.count(".") >= 2:
        return in_name
    return (owner and owner.version) or in_name


def _changed(process: Process, file: Mapped, library: Library) -> Iterator[Finding]:
    if file.deleted and os.path.exists(process.root + file.path):
        message = f"{library.name} was replaced after the process loaded it"
        yield Finding("library-replaced", message, file.path, None, Severity.ERROR, _RESTART)
    elif file.deleted or _was_kept_by_nfs(file):
        message = f"{library.name} was deleted after the process loaded it"
        yield Finding("library-deleted", message, file.path, None, Severity.ERROR, _RESTART)
    elif _was_overwritten(process, file):
        message = f"{library.name} was overwritten in place while the process ran"
        yield Finding("library-replaced", message, file.path, None, Severity.ERROR, _RESTART)
    elif library.sha256 is None:
        message = f"{library.name} cannot be read, so its identity is unknown"
        remedy = "Make it readable, or audit as root."
        yield Finding("library-unreadable", message, file.path, remedy=remedy)


def _was_overwritten(process: Process, file: Mapped) -> bool:
    """Whether it was written in place since the process began. A new file would mark its folder."""
    path = process.root + file.path
    try:
        now, folder = os.stat(path), os.stat(os.path.dirname(path))
    except OSError:
        return False
    # The start time is known only to a clock tick, hence the 20 ms.
    return folder.st_ctime < process.started < min(now.st_mtime, now.st_ctime) - 0.02


def _not_as_installed(library: Library, owner: Owner | None) -> Iterator[Finding]:
    if owner and owner.sha256 and library.sha256 not in (None, owner.sha256):
        message = f"{library.name} is not the file that {owner.package} {owner.version} installed"
        remedy = f"Reinstall {owner.package}."
        yield Finding("library-modified", message, library.path, remedy=remedy)


def _shadowing(library: Library, installed: list[str], packages: Packages) -> Iterator[Finding]:
    owners = [owner for path in installed if (owner := packages.owner(path))]
    if (
        owners
        and library.path not in installed
        and library.sha256 not in {o.sha256 for o in owners}
    ):
        yield Finding(
            "library-shadowed",
            f"{library.name} {library.version} is loaded, not the one that is installed with "
            f"{owners[0].package} {owners[0].version}",
            library.path,
            remedy="Take its folder out of LD_LIBRARY_PATH, LD_PRELOAD or CUDA_HOME.",
        )


def _duplicates(found: Sequence[Library]) -> Iterator[Finding]:
    for name in dict.fromkeys(library.name for library in found):
        copies = {library.path: library for library in found if library.name == name}
        if len(copies) > 1:
            places = " and ".join(f"{c.path} ({c.version or '?'})" for c in copies.values())
            contents = {copy.sha256 for copy in copies.values()}
            equal = len(contents) == 1 and None not in contents
            installs = "equal installs" if equal else "installs"
            yield Finding(
                "library-duplicated",
                f"{name} is loaded from {len(copies)} {installs}: {places}",
                severity=Severity.INFO if equal else Severity.WARNING,
                remedy="Keep one install; which copy a call reaches depends on the load order.",
            )
