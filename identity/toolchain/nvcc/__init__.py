"""nvcc: CUDA C++ to cubin, PTX or fatbin, by way of the host's preprocessor, cicc and ptxas."""

import os
import re
import shlex
import shutil
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

from identity import forks, settings
from identity.artifacts import Kind
from identity.errors import InputError
from identity.files import FileHashes
from identity.headers.manifest import Reader
from identity.toolchain import confinement, discovery, programs, scratch
from identity.toolchain.job import Analysis, Compiler, Job, Output
from identity.toolchain.nvcc.commands import (
    FLAG_VARIABLES,
    command_line,
    is_in_place,
    plan,
    source_path,
)
from identity.toolchain.nvcc.host import Preprocessor, preprocessor
from identity.toolchain.options import has

_OVERRIDE = "IDENTITY_NVCC"
_WRAPPER = "nvcc's wrapper"
VARIABLES = (
    *FLAG_VARIABLES,
    *("NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH"),
)


_opened: dict[tuple[str | None, ...], "Nvcc"] = {}


def open_toolchain(hashes: FileHashes) -> "Nvcc":
    choice = tuple(map(settings.text, (_OVERRIDE, "PATH", *discovery.VARIABLES, *VARIABLES)))
    if choice not in _opened or not _opened[choice].programs.unchanged():
        _opened[choice] = Nvcc(programs.find("nvcc", _OVERRIDE, "nvidia-cuda-nvcc"), hashes)
    return _opened[choice]


class Nvcc:
    name = "nvcc"
    kinds = (Kind.CUBIN, Kind.PTX, Kind.FATBIN)

    def __init__(self, found: discovery.Found, hashes: FileHashes) -> None:
        self._path = found.path
        keyed = confinement.variables(VARIABLES)
        # nvcc adds to this path, and were it empty, would load libraries from the working folder.
        libraries = settings.text("LD_LIBRARY_PATH") or os.path.dirname(found.path)
        self.environment = {**keyed, "LD_LIBRARY_PATH": libraries}
        # 12.9 is the first release with --frandom-seed.
        version = programs.version_of(found.path, oldest=(12, 9))
        listed = programs.output_of([found.path, "--list-gpu-code"], {})
        self._architectures = tuple(sorted(set(map(int, re.findall(r"sm_(\d+)", listed)))))
        variables, _, preprocessing = plan([found.path, "-cubin", "kernel.cu"], self.environment)
        host = shutil.which(preprocessing[0][0], path=variables.get("PATH")) or preprocessing[0][0]
        # Its folder comes first on the PATH, so the host compiler in the key is the one that runs.
        self.environment["PATH"] = f"{os.path.dirname(host)}:{os.environ.get('PATH', '')}"
        proper, is_indirect = self._ask(host)
        # GCC's driver leaves the work to cc1plus. Other compilers have no such program.
        files = _files(found.path, variables, host)
        files["host preprocessor"] = proper[0] if proper else host
        self._is_wrapped = _WRAPPER in files
        wrappers: dict[str, Callable[[], str]] = {}
        if self._is_wrapped:
            wrappers["nvcc's flags"] = self._steps
        if is_indirect:
            wrappers["host compiler's flags"] = lambda: shlex.join(self._ask(host).command)
        # GCC would name a system header by its real path, and so make links part of the output.
        self._host_flags = ["-Xcompiler=-fno-canonical-system-headers"] if proper else []
        self.has_other_paths = bool(wrappers or keyed.keys() - {"NVCC_CCBIN"} or host[0] != "/")
        self.programs = programs.Programs(files, hashes, wrappers)
        self.compiler = Compiler(self.name, self.programs.parts, keyed, version, found.reason)
        flags = shlex.split(" ".join(variables.get(n, "") for n in ("INCLUDES", "SYSTEM_INCLUDES")))
        self.include_dirs = tuple(flag.removeprefix("-I") for flag in flags if flag != "-isystem")

    def architectures(self) -> tuple[int, ...]:
        return self._architectures

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        # The import is here, so that a hit does not pay for it.
        with forks.delayed():
            from identity.toolchain.nvcc import analysis
        start = self._start(job)
        return analysis.analyse(start, self.environment, job, reader, len(self.include_dirs))

    def compile(self, job: Job) -> Output:
        if job.names:
            raise InputError("name expressions need NVRTC; with nvcc, instantiate in the source")
        with scratch.folder() as folder:
            command = command_line(
                self._start(job), job, len(self.include_dirs), folder, in_place=is_in_place(job)
            )
            # GCC then lists the files that it read, beside its output.
            command.append("-Xcompiler=-MD")
            output = self.programs.compile(job, command, self.environment, folder / "out")
            if job.kind is Kind.FATBIN and os.fsencode(folder) in output.data:
                output = self._repack(job, command, folder / "out", output)
            ptx = output.data if job.kind is Kind.PTX else _intermediate_ptx(folder)
            return output._replace(read=_prerequisites(folder), ptx=ptx)

    def _repack(self, job: Job, command: list[str], out: Path, output: Output) -> Output:
        """A fatbin with debug data names the file that nvcc was given, here a temporary copy.

        No option of nvcc overrides that name, so fatbinary's step is repeated with the source's.
        """
        variables, steps, _ = plan(command, self.environment, job.directory)
        for step in steps:
            if " --ident=" in step:
                # With --threads, a step ends by redirecting its output.
                words = takewhile(lambda word: word != ">", shlex.split(step))
                name = f"--ident={source_path(job)}"
                packing = [name if word.startswith("--ident=") else word for word in words]
                packed = self.programs.compile(job, packing, self.environment | variables, out)
                return packed._replace(log=output.log)
        return output

    def _start(self, job: Job) -> list[str]:
        """nvcc spells its own include folders from the path that it is run by.

        So where the job has those folders as relative paths, nvcc is run by a relative path too.
        """
        home = os.path.dirname(self._path)
        flags = [] if has(job.options, "ccbin", "compiler-bindir") else self._host_flags
        if self._is_wrapped or not self.include_dirs or not self.include_dirs[0].startswith(home):
            return [self._path, *flags]
        spelled = job.roots[-len(self.include_dirs)]
        folder = spelled.removesuffix(self.include_dirs[0].removeprefix(home))
        moved = os.path.join(folder, os.path.basename(self._path)) if folder != spelled else None
        return [moved or self._path, *flags]

    def _ask(self, host: str) -> Preprocessor:
        return preprocessor([host, "-E", "-x", "c++"], self.environment)

    def _steps(self) -> str:
        """What nvcc would run for a sample job, without the names of its temporary files."""
        steps = plan([self._path, "-fatbin", "/kernel.cu"], self.environment).steps
        return re.sub(r'[^"=]*/tmpxft_\w+|tmpxft_\w+', "", "\n".join(steps))


def _files(path: str, variables: dict[str, str], host: str) -> dict[str, str | None]:
    home = variables.get("_HERE_")
    files = {
        "nvcc": path,
        "nvcc.profile": f"{home}/nvcc.profile",
        "cicc": f"{variables.get('CICC_PATH')}/cicc",
        "libdevice": f"{variables.get('NVVMIR_LIBRARY_DIR')}/libdevice.10.bc",
        "ptxas": shutil.which("ptxas", path=variables.get("PATH")),
        "fatbinary": shutil.which("fatbinary", path=variables.get("PATH")),
        "host compiler": host,
    }
    if os.path.isfile(launched := f"{home}/nvcc") and not os.path.samefile(launched, path):
        files |= {"nvcc": launched, _WRAPPER: path}
    return files


def _intermediate_ptx(folder: Path) -> bytes | None:
    if any(folder.glob("*.ltoir")):
        return None
    return b"".join(path.read_bytes() for path in sorted(folder.glob("*.ptx"))) or None


def _prerequisites(folder: Path) -> frozenset[str]:
    """The files in the rules that GCC wrote for make."""
    rules = os.fsdecode(b"".join(path.read_bytes() for path in folder.glob("*.d")))
    words = re.findall(r"(?:\\[ \t#]|\S)+", rules.replace("\\\n", " "), re.ASCII)
    paths = (re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words)
    return frozenset(p for p in paths if not p.endswith(":") and not p.startswith(f"{folder}/"))
