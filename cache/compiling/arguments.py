"""From the arguments of `compile` to a checked `Job`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from identity import forks, settings, toolchain
from identity.artifacts import Kind
from identity.cache.compiling import targets
from identity.cache.compiling.targets import Targets
from identity.errors import InputError
from identity.files import FileHashes
from identity.toolchain import placement
from identity.toolchain.job import Job, Toolchain
from identity.toolchain.options import WHITE_SPACE, take_cached

MAX_SOURCE_BYTES = 64 << 20

PathLike = str | os.PathLike[str]


def choose(
    compiler: str, hashes: FileHashes, arch: Targets, kind: str, options: Iterable[str]
) -> tuple[Toolchain, tuple[str, ...]]:
    """The toolchain for these arguments, and the options with those from nvcc's options files."""
    options = _texts(options, "options") if options else ()
    if compiler == "nvcc":
        with forks.delayed():
            from identity.toolchain import nvcc
        options = nvcc.arguments.without_files(options)
    if settings.flag("IDENTITY_NO_COMPILER"):
        with forks.delayed():
            from identity.cache.compiling.no_compiler import NoCompiler
        return NoCompiler(compiler, *targets.listed(arch)), options
    if compiler == "nvcc":
        return nvcc.open_toolchain(hashes, options, objects=kind == Kind.OBJECT), options
    return toolchain.select(compiler, hashes), options


def make_job(
    tools: Toolchain,
    source: str | bytes | os.PathLike[str],
    name: str | None,
    arch: Targets,
    kind: str,
    include_dirs: Iterable[PathLike],
    options: Iterable[str],
    headers: Mapping[str, str] | None,
    names: Iterable[str],
    *,
    output: str | None = None,
) -> Job:
    """Raises InputError that names the argument at fault.

    `output` is given for nvcc's own command line, where the options alone choose the targets.
    """
    folder, name = _split(_texts(name, "name")[0]) if name else ("", "")
    if not isinstance(source, str | bytes):
        if not isinstance(source, os.PathLike):
            raise InputError(f"the source is a {type(source).__name__}; pass text, bytes or a Path")
        folder, file_name = _split(os.fspath(source))
        name, source = name or file_name, _read(source)
    name = name or "kernel.cu"
    if len(source) > MAX_SOURCE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    if tools.name != "tileiras":
        source = _clean(source, name)
    elif isinstance(source, str):
        raise InputError("tileiras compiles Tile IR bytecode; pass bytes or a Path, not text")

    if kind not in _KINDS:
        raise InputError(f"there is no kind {kind!r}; choose from {', '.join(tools.kinds)}")
    kind, options, threads = _KINDS[kind], _texts(options, "options"), _NO_THREADS
    folders: Sequence[str] = ()
    if options:
        folders, options = take_cached(options, "-I", "--include-path")
    wanted = targets.listed(arch)
    if is_command := output is not None or targets.need_options(wanted, kind, options):
        with forks.delayed():
            from identity.toolchain.nvcc import arguments
        if output is None:
            options = targets.as_options(tools, wanted, kind, options)
        options, threads = arguments.without_threads(options)
        arch = arguments.targets(options)
    else:
        arch, kind, options = targets.one(tools, wanted, kind, options)

    searched = (*_texts(include_dirs, "include_dirs"), *folders)
    if searched:
        searched = _as_read_by(tools.name, searched, len(searched) - len(folders))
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
        roots=(folder, *searched, *tools.include_dirs),
        has_other_paths=tools.has_other_paths,
        is_command=is_command,
        threads=threads,
    )
    if is_command and kind is Kind.OBJECT:
        job = job._replace(place=placement.place_of(job, output or ""))
    return placement.with_relative_options(job) if options else job


_KINDS = {kind.value: kind for kind in Kind}
_NO_THREADS: tuple[str, ...] = ()
# This is remembered, as it would be much of the work of a hit in memory.
_split = lru_cache(maxsize=1024)(os.path.split)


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
