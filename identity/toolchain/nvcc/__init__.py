"""nvcc: CUDA C++ to cubin, PTX or fatbin, by way of the host's preprocessor, cicc and ptxas."""

import os
import re
import shlex
import shutil
from pathlib import Path

from identity import settings
from identity.artifacts import Kind
from identity.errors import InputError
from identity.files import FileHashes
from identity.headers.manifest import Reader
from identity.toolchain import discovery, programs
from identity.toolchain.job import Analysis, Compiler, Job, Output
from identity.toolchain.nvcc.commands import FLAG_VARIABLES, command_line, is_in_place, plan

_OVERRIDE = "IDENTITY_NVCC"
_VARIABLES = (
    *FLAG_VARIABLES,
    *("NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH"),
)


_opened: dict[tuple[str | None, ...], "Nvcc"] = {}


def open_toolchain(hashes: FileHashes) -> "Nvcc":
    choice = tuple(map(settings.text, (_OVERRIDE, "PATH", *discovery.VARIABLES, *_VARIABLES)))
    if choice not in _opened or not _opened[choice].programs.unchanged():
        _opened[choice] = Nvcc(programs.find("nvcc", _OVERRIDE, "nvidia-cuda-nvcc"), hashes)
    return _opened[choice]


class Nvcc:
    kinds = (Kind.CUBIN, Kind.PTX, Kind.FATBIN)

    def __init__(self, found: discovery.Found, hashes: FileHashes) -> None:
        self._path = found.path
        keyed = programs.environment(_VARIABLES)
        # nvcc adds to this path, and were it empty, would load libraries from the working folder.
        libraries = settings.text("LD_LIBRARY_PATH") or os.path.dirname(found.path)
        self.environment = {**keyed, "LD_LIBRARY_PATH": libraries}
        # 12.9 is the first release with --frandom-seed.
        version = programs.version_of(found.path, oldest=(12, 9))
        listed = programs.output_of([found.path, "--list-gpu-code"], {})
        self._architectures = tuple(sorted(set(map(int, re.findall(r"sm_(\d+)", listed)))))
        variables, preprocessing = plan([found.path, "-cubin", "kernel.cu"], self.environment)
        search_path = variables.get("PATH")
        host = shutil.which(preprocessing[0][0], path=search_path) or preprocessing[0][0]
        # Its folder comes first on the PATH, so the host compiler in the key is the one that runs.
        self.environment["PATH"] = f"{os.path.dirname(host)}:{os.environ.get('PATH', '')}"
        files = {
            "nvcc": found.path,
            "nvcc.profile": f"{variables.get('_HERE_')}/nvcc.profile",
            "cicc": f"{variables.get('CICC_PATH')}/cicc",
            "libdevice": f"{variables.get('NVVMIR_LIBRARY_DIR')}/libdevice.10.bc",
            "ptxas": shutil.which("ptxas", path=search_path),
            "fatbinary": shutil.which("fatbinary", path=search_path),
            "host compiler": host,
        }
        launched = f"{variables.get('_HERE_')}/nvcc"
        if os.path.isfile(launched) and not os.path.samefile(launched, found.path):
            files |= {"nvcc": launched, "nvcc's wrapper": found.path}
        # GCC's driver leaves the work to cc1plus. Other compilers have no such program.
        proper = programs.run([host, "-print-prog-name=cc1plus"], self.environment)[1].strip()
        files["host preprocessor"] = proper if os.path.isabs(proper) else host
        self.programs = programs.Programs(files, hashes)
        self.compiler = Compiler("nvcc", self.programs.parts, keyed, version, found.reason)
        flags = shlex.split(" ".join(variables.get(n, "") for n in ("INCLUDES", "SYSTEM_INCLUDES")))
        self.include_dirs = tuple(flag.removeprefix("-I") for flag in flags if flag != "-isystem")

    def architectures(self) -> tuple[int, ...]:
        return self._architectures

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        # The import is here, so that a hit does not pay for it.
        from identity.toolchain.nvcc import analysis

        return analysis.analyse(self._path, self.environment, job, reader, len(self.include_dirs))

    def compile(self, job: Job) -> Output:
        if job.names:
            raise InputError("name expressions need NVRTC; with nvcc, instantiate in the source")
        with programs.scratch() as folder:
            command = command_line(
                self._path, job, len(self.include_dirs), folder, in_place=is_in_place(job)
            )
            # GCC then lists the files that it read, beside its output.
            command.append("-Xcompiler=-MD")
            data, log = self.programs.compile(job, command, self.environment, folder / "out")
            read = _prerequisites(folder)
        return Output(data, programs.printable(log), {}, read)


def _prerequisites(folder: Path) -> frozenset[str]:
    """The files in the rules that GCC wrote for make."""
    rules = os.fsdecode(b"".join(path.read_bytes() for path in folder.glob("*.d")))
    words = re.findall(r"(?:\\[ \t#]|\S)+", rules.replace("\\\n", " "), re.ASCII)
    paths = (re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words)
    return frozenset(p for p in paths if not p.endswith(":") and not p.startswith(f"{folder}/"))
