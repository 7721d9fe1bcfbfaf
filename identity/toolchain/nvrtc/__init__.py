"""NVRTC: CUDA C++ to cubin, PTX or LTO-IR, inside this process."""

import codecs
import contextlib
import os
import re
from functools import cached_property
from operator import call

from identity import libraries, settings
from identity.artifacts import Kind
from identity.errors import CompileError, InputError, ToolchainError
from identity.files import FileHashes
from identity.findings import Finding
from identity.headers.manifest import Reader, Unreadable, read_file
from identity.toolchain import discovery
from identity.toolchain.job import Analysis, Compiler, Job, Output
from identity.toolchain.nvrtc.library import Library

_OVERRIDE = "IDENTITY_NVRTC"
# These variables are not documented, but each changes the machine code. NVRTC may read them once,
# or at every compile.
_VARIABLES = ("NV_NVVM_VERSION", "FINALIZER_USE_LEGACY_ELF_BUILDER")
_OLDEST = (12, 9)  # This is the first release with --frandom-seed and --no-cache.
_TRACES_HEADERS = (13, 0)
_BUILT_IN_HEADER = "__nv_nvrtc_builtin_header.h"

_READERS = tuple(map(settings.native, _VARIABLES))


def _variables() -> list[str | None]:
    return [os.fsdecode(value) if (value := read()) else None for read in _READERS]


_at_first = _variables()
_opened: dict[tuple[object, ...], "Nvrtc"] = {}


def open_toolchain(hashes: FileHashes) -> "Nvrtc":
    choice = (*map(settings.text, (_OVERRIDE, *discovery.VARIABLES)), *map(call, _READERS))
    if choice not in _opened:
        files = [f"{lib}/libnvrtc.so.{n}" for lib in ("lib", "lib64") for n in range(19, 10, -1)]
        package = "the cu13 or cu12 extra of kernel-identity"
        found = discovery.find("libnvrtc", _OVERRIDE, files, _on_system, package)
        _opened[choice] = Nvrtc(found, hashes)
    return _opened[choice]


def _on_system() -> discovery.Found | None:
    from cuda import pathfinder

    try:
        loaded = pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError:
        return None
    return discovery.Found(loaded.abs_path, loaded.found_via)


class Nvrtc:
    kinds = (Kind.CUBIN, Kind.PTX, Kind.LTOIR)

    def __init__(self, found: discovery.Found, hashes: FileHashes) -> None:
        self.library = Library(found.path)
        if self.library.release < _OLDEST:
            raise ToolchainError(
                "{} (from {}) is NVRTC {}.{}, but {}.{} or later is needed; set {} to one".format(
                    *found, *self.library.release, *_OLDEST, _OVERRIDE
                )
            )
        version = _version(found.path, self.library.release)
        parts = tuple(
            libraries.Binary(
                name,
                libraries.content_of(file, hashes) if file else None,
                version,
                file and file.path,
            )
            for name, file in self.library.files().items()
        )
        environment = {
            name: value for name, value in zip(_VARIABLES, _variables(), strict=True) if value
        }
        self.compiler = Compiler("nvrtc", parts, environment, version, found.reason)
        self._architectures = self.library.architectures()

    @cached_property
    def include_dirs(self) -> tuple[str, ...]:
        return discovery.toolkit_headers(self.library.path, self.library.release)

    def architectures(self) -> tuple[int, ...]:
        return self._architectures

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        # The import is here, so that a hit does not pay for it.
        from identity.toolchain.nvrtc import analysis

        if list(map(self.compiler.environment.get, _VARIABLES)) != _at_first:
            message = f"{' or '.join(_VARIABLES)} changed after NVRTC was loaded"
            finding = Finding("unknown-compiler", message, remedy="Restart the process.")
            return Analysis((finding,), uses_paths=False)
        return analysis.analyse(self.library, job, reader, len(self.include_dirs))

    def compile(self, job: Job) -> Output:
        traced = self.library.release >= _TRACES_HEADERS and "time-trace" not in str(job.options)
        try:
            return self._compile(job, traced)
        except CompileError as error:
            # NVRTC fails on its own trace if a path in it has a control character.
            if traced and "/trace.json" in error.log:
                return self._compile(job, traced=False)
            raise

    def _compile(self, job: Job, traced: bool) -> Output:
        import tempfile

        from identity.toolchain.nvrtc import analysis

        analysis.prepare(self.library, job)
        # NVRTC looks for "quoted" headers in the folder of the program's name.
        name = os.path.join(job.roots[0], job.name)
        options = _options(job)
        with (
            tempfile.TemporaryDirectory(prefix="identity-") as scratch,
            self.library.program(job.source, name, job.headers) as program,
        ):
            if traced:
                options.append(f"--fdevice-time-trace={scratch}/trace")
            if not program.compile(options, job.names):
                log = program.log()
                raise CompileError(f"{name} does not compile for {job.arch}{_hint(log)}:", log)
            data = program.get(job.kind.upper())
            if not data:
                raise InputError(f"with the options {' '.join(job.options)} there is no {job.kind}")
            return Output(
                data=data.removesuffix(b"\0") if job.kind is Kind.PTX else data,
                log=program.log(),
                symbols={expression: program.symbol(expression) for expression in job.names},
                read=_headers_read(f"{scratch}/trace.json", job) if traced else None,
            )


def _hint(log: str) -> str:
    """NVRTC calls a byte-order mark an unrecognized token, and prints nothing to see."""
    for path in re.findall(r"^(.*)\(1\): error.*unrecognized token", log, re.MULTILINE):
        with contextlib.suppress(Unreadable):
            if (seen := read_file(path)) and seen.data.startswith(codecs.BOM_UTF8):
                return f", as {path} starts with a byte-order mark; save it without one"
    return ""


def _options(job: Job) -> list[str]:
    options = [f"--gpu-architecture={job.arch}", "--no-cache", *job.options]
    options += [f"--include-path={root}" for root in job.roots[1:]]
    if not any("frandom-seed" in option for option in job.options):
        options.append(f"--frandom-seed={job.seed}")
    if job.kind is Kind.LTOIR and not {"-dlto", "--dlink-time-opt"} & {*job.options}:
        options.append("-dlto")
    return options


def _headers_read(trace: str, job: Job) -> frozenset[str] | None:
    import json

    try:
        with open(trace, errors="surrogateescape") as file:
            events = json.load(file, strict=False)["traceEvents"]
    except (OSError, ValueError):
        # If /tmp is full, we lose the compiler's list of headers, but not the compile.
        return None
    read = (e["args"]["detail"] for e in events if e.get("name") == "Processing Header File")
    # NVRTC writes U+FFFD for a byte outside UTF-8, so such a path cannot be checked.
    legible = (path for path in read if "\ufffd" not in path)
    return frozenset(legible) - job.headers.keys() - {_BUILT_IN_HEADER}


def _version(path: str, release: tuple[int, int]) -> str:
    """With the patch number, which NVRTC does not report, where a file or wheel name has it."""
    real = os.path.realpath(path)
    site = real.rpartition("/nvidia/")[0]
    wheels = discovery.listed(site, "nvidia_cuda_nvrtc") if site else []
    short = "{}.{}".format(*release)
    match = re.search(re.escape(short) + r"\.\d+", " ".join([os.path.basename(real), *wheels]))
    return match[0] if match else short
