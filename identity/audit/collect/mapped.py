"""The CUDA libraries that a process has mapped, and what is wrong with them."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from identity.audit.collect.packages import Owner, Packages
from identity.audit.collect.process import Process
from identity.audit.model import Library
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


def libraries(
    process: Process, packages: Packages, hashes: FileHashes
) -> tuple[tuple[Library, ...], list[Finding]]:
    names = ((file, _FILE.fullmatch(_file_name(process, file))) for file in process.mapped)
    files = [(file, name) for file, name in names if name and is_reported(name["name"])]
    # A PyTorch job maps gigabytes, so they are hashed side by side.
    with ThreadPoolExecutor() as pool:
        contents = list(pool.map(lambda pair: _content(process, pair[0], hashes), files))

    found, findings = [], list[Finding]()
    for (file, name), sha256 in zip(files, contents, strict=True):
        # If the file was replaced, the package that owns its path now says nothing about it.
        owner = None if file.deleted else packages.owner(file.path, sha256)
        version = _version(name["version"], owner)
        library = Library(name["name"], sha256, version, owner and owner.package, file.path)
        found.append(library)
        findings += _changed(process, file, library)
        findings += _not_as_installed(library, owner)
        if name["version"] and not (owner and owner.sha256):
            soname = f"{library.name}.so.{name['version'].partition('.')[0]}"
            findings += _shadowing(library, list(packages.installed(soname)), packages)
    found.sort(key=lambda library: (library.name, library.sha256 or "", library.path))
    return tuple(found), [*findings, *_duplicates(found)]


def is_reported(name: str) -> bool:
    """Whether a library of that name, such as "libnccl", would be in a report."""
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


def _content(process: Process, file: Mapped, hashes: FileHashes) -> str | None:
    # The process has pages of both the old and the new content, so neither hash is right.
    if _was_overwritten(process, file):
        return None
    for root in dict.fromkeys((process.root, "")):
        if not file.deleted and (
            sha256 := content_of(file._replace(path=root + file.path), hashes)
        ):
            return sha256
    span = file.spans[0]
    # This path leads even to a deleted file, but it needs privileges.
    with contextlib.suppress(OSError):
        return hashes.sha256(f"{process.proc}/map_files/{span.start:x}-{span.stop:x}")
    return None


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
