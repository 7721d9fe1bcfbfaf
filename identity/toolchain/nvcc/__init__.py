"""nvcc: CUDA C++ to an object, cubin, PTX or fatbin, through the host compiler, cicc and ptxas."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING

from identity import forks, settings
from identity.artifacts import Kind
from identity.errors import InputError
from identity.files import FileHashes
from identity.headers.manifest import Reader
from identity.lazy import cached_property
from identity.toolchain import confinement, discovery, programs, releases
from identity.toolchain.job import Analysis, Compiler, Job, Output, changed_during_compile
from identity.toolchain.nvcc import installation
from identity.toolchain.nvcc.arguments import FLAG_VARIABLES, HOST_COMPILER, flags_in
from identity.toolchain.options import take
from identity.toolchain.placement import paths_in

if TYPE_CHECKING:
    from pathlib import Path

_OVERRIDE = "IDENTITY_NVCC"
VARIABLES = (
    *FLAG_VARIABLES,
    *("NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH"),
)
# These change the output too. `compile` withholds them, and the launcher leaves the work to nvcc.
UNTRACKED_VARIABLES = (
    *("INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "NVVM_FLAGS", "PTXAS_FLAGS", "OCG_FLAGS"),
    *("NV_NVVM_VERSION", "LLVM_OVERRIDE_PRODUCER", "FINALIZER_USE_LEGACY_ELF_BUILDER"),
    *("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "GCC_COMPARE_DEBUG", "CCC_OVERRIDE_OPTIONS"),
    *("GCC_ROOT", "G++_ROOT", "BINUTILS_ROOT", "EDG_BASE", "compiler-bindir"),
)

_opened: dict[tuple[object, ...], "Nvcc"] = {}


def find() -> discovery.Found:
    return programs.find("nvcc", _OVERRIDE, "nvidia-cuda-nvcc", releases.prefer_matching)


def open_toolchain(
    hashes: FileHashes, options: Sequence[str] = (), *, objects: bool = False
) -> "Nvcc":
    """`options` may choose the host compiler. For `objects`, more programs are in the identity."""
    names = _OVERRIDE, "PATH", *discovery.VARIABLES, *VARIABLES
    choice = *map(settings.text, names), objects, *take(options, *HOST_COMPILER)[0]
    if choice not in _opened or not _opened[choice].is_current():
        _opened[choice] = Nvcc(find(), hashes, options, objects=objects)
    return _opened[choice]


class Nvcc:
    name = "nvcc"
    kinds = (Kind.CUBIN, Kind.PTX, Kind.FATBIN, Kind.OBJECT)

    def __init__(
        self,
        found: discovery.Found,
        hashes: FileHashes,
        options: Sequence[str] = (),
        *,
        objects: bool = False,
        for_wrappers: Mapping[str, str] = {},
    ) -> None:
        """`for_wrappers` are variables that a wrapper gets too, since it is asked what it does."""
        self._found, self._keyed = found, confinement.variables(VARIABLES)
        # nvcc adds to this path, and were it empty, would load libraries from the working folder.
        libraries = settings.text("LD_LIBRARY_PATH") or os.path.dirname(found.path)
        closed = {**self._keyed, "LD_LIBRARY_PATH": libraries, "PATH": settings.text("PATH") or ""}
        start = [found.path, *(f"-ccbin={path}" for path in take(options, *HOST_COMPILER)[0][-1:])]
        self.installed = installed = installation.find(start, closed, for_wrappers, hashes)
        self.environment = {**for_wrappers, **closed} if installed.wrappers else closed
        self.include_dirs = installed.include_dirs

        host = str(installed.files["host compiler"])
        inside = {**self.environment, "PATH": installed.search_path}
        questions: dict[str, Callable[[], str]] = {
            installation.NVCC_FLAGS: partial(installation.nvcc_steps, start, self.environment),
            installation.HOST_FLAGS: partial(
                installation.host_steps, host, inside, objects=objects
            ),
        }
        wrappers = {name: questions[name] for name in installed.wrappers}
        if flags := installed.host_flags[objects]:
            wrappers[installation.HOST_FLAGS] = lambda: flags
        files = {**installed.files, **(installed.assembler if objects else {})}
        self.programs = programs.Programs(files, hashes, wrappers)
        self._is_wrapped = installation.WRAPPER in files
        has_variables = self._keyed.keys() - {"NVCC_CCBIN"}
        self.has_other_paths = bool(wrappers or has_variables or host[0] != "/")

    def runs_anywhere(self) -> bool:
        """Whether no wrapper, variable or program's path can refer to the working directory."""
        words = flags_in(self._keyed)
        paths = [self._found.path, str(self.installed.files["host compiler"]), *paths_in(words)]
        paths += [p for value in take(words, "-I", "--include-path")[0] for p in value.split(",")]
        for name in self._keyed.keys() - {*FLAG_VARIABLES, "NVCC_CCBIN"}:
            paths += self._keyed[name].split(":")
        return not self.installed.wrappers and all(map(os.path.isabs, paths))

    @cached_property
    def compiler(self) -> Compiler:
        version = self.installed.version
        return Compiler(self.name, self.programs.parts, self._keyed, version, self._found.reason)

    def is_current(self) -> bool:
        return self.installed.holds() and self.programs.unchanged()

    def architectures(self) -> tuple[int, ...]:
        return self.installed.architectures

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        # The imports are here and in `compile`, so that a hit does not pay for them.
        with forks.delayed():
            from identity.toolchain.nvcc import analysis
        start = self._start(job)
        return analysis.analyse(start, self.environment, job, reader, len(self.include_dirs))

    def compile(self, job: Job) -> Output:
        with forks.delayed():
            from identity.toolchain import scratch
            from identity.toolchain.nvcc import intermediates, objects
            from identity.toolchain.nvcc.commands import command_line, is_in_place
        if job.names:
            raise InputError("name expressions need NVRTC; with nvcc, instantiate in the source")
        with scratch.folder() as folder:
            command = command_line(
                self._start(job), job, len(self.include_dirs), folder, in_place=is_in_place(job)
            )
            # The host compiler then lists the files that it read, beside its output.
            command.append("-Xcompiler=-MD")
            command += objects.naming_options(job, self.environment)
            # GCC's quotation marks follow the locale. Those of UTF-8 can be made plain later.
            locale = {"LC_CTYPE": "C.UTF-8"} if job.is_command else {}
            output = self.programs.compile(job, command, self.environment | locale, folder / "out")
            if job.kind in (Kind.FATBIN, Kind.OBJECT) and os.fsencode(folder) in output.data:
                output = self._repack(job, command, folder / "out", output)
            if not self.installed.holds():
                output = output._replace(findings=(changed_during_compile(self._found.path),))
            if job.kind is Kind.OBJECT:
                output = objects.finish(job, self.environment, folder, output)
            return output._replace(
                read=intermediates.prerequisites(folder),
                ptx=output.data if job.kind is Kind.PTX else intermediates.ptx(folder),
                included=intermediates.included(folder) if job.is_command else None,
            )

    def _repack(self, job: Job, command: list[str], out: "Path", output: Output) -> Output:
        """A fatbin with debug data names the file that nvcc was given, here a temporary copy.

        No option of nvcc overrides that name, so the steps from fatbinary's on are repeated with
        the source's.
        """
        from identity.toolchain.nvcc.commands import plan, source_path

        variables, steps, _ = plan(command, self.environment, job.directory)
        log, name = output.log, f"--ident={source_path(job)}"
        for step in dropwhile(lambda step: " --ident=" not in step, steps):
            # With --threads, a step ends by redirecting its output.
            words = takewhile(lambda word: word != ">", shlex.split(step))
            again = [name if word.startswith("--ident=") else word for word in words]
            output = self.programs.compile(job, again, self.environment | variables, out)
        return output._replace(log=log)

    def _start(self, job: Job) -> list[str]:
        """nvcc spells its own include folders from the path that it is run by.

        So where the job has those folders as relative paths, nvcc is run by a relative path too.
        """
        path, home = self._found.path, os.path.dirname(self._found.path)
        # GCC would name a system header by its real path, and so make links part of the output.
        flags = ["-Xcompiler=-fno-canonical-system-headers"] if self.installed.is_gcc else []
        if self._is_wrapped or not self.include_dirs or not self.include_dirs[0].startswith(home):
            return [path, *flags]
        spelled = job.roots[-len(self.include_dirs)]
        folder = spelled.removesuffix(self.include_dirs[0].removeprefix(home))
        return [os.path.join(folder, os.path.basename(path)) if folder != spelled else path, *flags]
