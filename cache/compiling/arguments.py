"""From the arguments of `compile` to a checked `Job`."""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache

from identity.artifacts import Kind
from identity.errors import InputError
from identity.toolchain import placement, target
from identity.toolchain.job import Job, Toolchain
from identity.toolchain.options import WHITE_SPACE, take

MAX_SOURCE_BYTES = 64 << 20

PathLike = str | os.PathLike[str]


def make_job(
    toolchain: Toolchain,
    source: str | bytes | os.PathLike[str],
    name: str | None,
    arch: str | None,
    kind: str,
    include_dirs: Iterable[PathLike],
    options: Iterable[str],
    headers: Mapping[str, str] | None,
    names: Iterable[str],
) -> Job:
    """Raises InputError that names the argument at fault."""
    folder, name = _split(_texts(name, "name")[0]) if name else ("", "")
    if not isinstance(source, str | bytes):
        if not isinstance(source, os.PathLike):
            raise InputError(f"the source is a {type(source).__name__}; pass text, bytes or a Path")
        folder, file_name = _split(os.fspath(source))
        name, source = name or file_name, _read(source)
    name = name or "kernel.cu"
    if len(source) > MAX_SOURCE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    if toolchain.name != "tileiras":
        source = _clean(source, name)
    elif isinstance(source, str):
        raise InputError("tileiras compiles Tile IR bytecode; pass bytes or a Path, not text")

    folders, targets, options = _sort_out(_texts(options, "options"))
    if targets and len({*targets, arch} - {None}) > 1:
        raise InputError(f"the options ask for {' and '.join(targets)}; name one target, as arch")
    if kind not in _KINDS:
        raise InputError(f"there is no kind {kind!r}; choose from {', '.join(toolchain.kinds)}")
    arch, kind = target.resolve(toolchain, targets[0] if targets else arch, _KINDS[kind])

    searched = (*_texts(include_dirs, "include_dirs"), *folders)
    if searched:
        searched = _as_read_by(toolchain.name, searched, len(searched) - len(folders))
    job = Job(
        source=source,
        name=name,
        arch=arch,
        kind=kind,
        options=options,
        headers={key: _clean(headers[key], key) for key in _texts(headers, "headers")}
        if headers
        else {},
        names=_texts(names, "names"),
        roots=(folder, *searched, *toolchain.include_dirs),
        has_other_paths=toolchain.has_other_paths,
    )
    return placement.with_relative_options(job) if options else job


_KINDS = {kind.value: kind for kind in Kind}
# These two are remembered, as they would be most of the work of a hit in memory.
_split = lru_cache(maxsize=1024)(os.path.split)


@lru_cache(maxsize=1024)
def _sort_out(options: tuple[str, ...]) -> tuple[list[str], list[str], tuple[str, ...]]:
    """Include folders, targets, and the other options."""
    folders, options = take(options, "-I", "--include-path")
    return folders, *take(options, "-arch", "--gpu-architecture")


def _as_read_by(compiler: str, folders: tuple[str, ...], options_from: int) -> tuple[str, ...]:
    """NVRTC drops white space at the end of a folder. To nvcc, the value of -I is a list."""
    if compiler == "nvrtc":
        return tuple([path.rstrip(WHITE_SPACE) or "." for path in folders])
    listed = (path for value in folders[options_from:] for path in value.split(",") if path)
    return (*(path or "." for path in folders[:options_from]), *listed)


def _read(path: os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            # Asking for the limit outright would allocate it, on every cache hit.
            return file.read(min(os.fstat(file.fileno()).st_size or 1 << 62, MAX_SOURCE_BYTES) + 1)
    except OSError as error:
        raise InputError(f"{os.fspath(path)} cannot be read: {error.strerror}") from error


def _clean(text: str | bytes, name: str) -> bytes:
    """The text without a byte-order mark, which NVRTC rejects, and with LF line ends."""
    if not isinstance(text, str | bytes):
        raise InputError(f"the header {name} is a {type(text).__name__}; pass its text")
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    if b"\0" in data:  # NVRTC would silently stop reading at the NUL.
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise InputError(f"{name}:{line} holds a NUL byte; if it is UTF-16, save it as UTF-8")
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _texts(values: PathLike | Iterable[PathLike], argument: str) -> tuple[str, ...]:
    """A single text is one value, and not a sequence of letters."""
    if not values:
        return ()
    try:
        items = [values] if isinstance(values, str | os.PathLike) else values
        texts = tuple([item if type(item) is str else os.fsdecode(item) for item in items])
    except TypeError as error:
        raise InputError(f"{argument} should be text: {error}") from None
    if "\0" in "".join(texts):
        raise InputError(f"{argument} holds a NUL character")
    return texts
