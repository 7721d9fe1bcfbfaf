"""nvcc: CUDA C++ to cubin, PTX or fatbin, by way of the host's preprocessor, cicc and ptxas."""

import os
import re
import shlex
import shutil
from itertools import product
from pathlib import Path
from typing import NamedTuple

from identity import settings
from identity.artifacts import Kind
from identity.errors import InputError, ToolchainError
from identity.files import FileHashes
from identity.headers.manifest import Reader, Unreadable, read_file
from identity.toolchain import discovery, programs
from identity.toolchain.job import Analysis, Compiler, Job, Output
from identity.toolchain.options import has, take

_OVERRIDE = "IDENTITY_NVCC"
FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_VARIABLES = (
    *FLAG_VARIABLES,
    *("NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH"),
)

# nvcc pastes its arguments into shell commands, and quotes only paths and macros, and those badly.
_UNSAFE_IN_PATH = re.compile(r"""[$`\n"'\\,]""")
_UNSAFE_IN_MACRO = re.compile(r'[$`\n]|\\(?:["\\]|$)')
_UNSAFE_IN_OPTION = re.compile(r"[$`\n;|&<>()]")

_opened: dict[tuple[str | None, ...], "Nvcc"] = {}


def open_toolchain(hashes: FileHashes) -> "Nvcc":
    choice = tuple(map(settings.text, (_OVERRIDE, "PATH", *discovery.VARIABLES, *_VARIABLES)))
    if choice not in _opened or not _opened[choice].programs.unchanged():
        _opened[choice] = Nvcc(programs.find("nvcc", _OVERRIDE, "nvidia-cuda-nvcc"), hashes)
    return _opened[choice]


class Plan(NamedTuple):
    """What `nvcc -dryrun` says that it would do."""

    variables: dict[str, str]
    preprocessing: list[list[str]]  # the host preprocessor's commands, one for each target


class Nvcc:
    kinds = (Kind.CUBIN, Kind.PTX, Kind.FATBIN)

    def __init__(self, found: discovery.Found, hashes: FileHashes) -> None:
        self._path = found.path
        keyed = programs.environment(_VARIABLES)
        # nvcc adds to this path, and were it empty, would load libraries from the working folder.
        libraries = settings.text("LD_LIBRARY_PATH") or os.path.dirname(found.path)
        self.environment = {**keyed, "LD_LIBRARY_PATH": libraries}
        version = programs.version_of(found.path, oldest=(12, 9))  # the first with --frandom-seed
        listed = programs.output_of([found.path, "--list-gpu-code"], {})
        self._architectures = tuple(sorted(set(map(int, re.findall(r"sm_(\d+)", listed)))))
        variables, preprocessing = self.plan([found.path, "-cubin", "kernel.cu"])
        search_path = variables.get("PATH")
        host = shutil.which(preprocessing[0][0], path=search_path) or preprocessing[0][0]
        # The compiler that is in the key stays the one that runs, whatever appears on the PATH.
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
        # GCC's driver does no work itself. Any other compiler has no such program, and says so.
        proper = programs.run([host, "-print-prog-name=cc1plus"], self.environment)[1].strip()
        files["host preprocessor"] = proper if os.path.isabs(proper) else host
        self.programs = programs.Programs(files, hashes)
        self.compiler = Compiler("nvcc", self.programs.parts, keyed, version, found.reason)
        flags = shlex.split(" ".join(variables.get(n, "") for n in ("INCLUDES", "SYSTEM_INCLUDES")))
        self.include_dirs = tuple(flag.removeprefix("-I") for flag in flags if flag != "-isystem")

    def architectures(self) -> tuple[int, ...]:
        return self._architectures

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        from identity.toolchain import nvcc_analysis  # a hit does not pay for importing it

        return nvcc_analysis.analyse(self, job, reader)

    def compile(self, job: Job) -> Output:
        if job.names:
            raise InputError("name expressions need NVRTC; with nvcc, instantiate in the source")
        with programs.scratch() as folder:
            command = self.command(job, folder, in_place=is_in_place(job))
            command.append("-Xcompiler=-MD")  # lists what it read, beside its output
            data, log = self.programs.compile(job, command, self.environment, folder / "out")
            read = _prerequisites(folder)
        return Output(data, programs.printable(log), {}, read)

    def command(self, job: Job, folder: Path, *, in_place: bool) -> list[str]:
        """The command line. What it needs of the job's texts is written into `folder`."""
        source = os.path.join(job.roots[0], job.name)
        users = job.roots[1 : len(job.roots) - len(self.include_dirs)]
        _refuse_shell_syntax([source, str(folder), *users, *job.headers], job.options)
        options = [*job.options, *(f"-I{root}" for root in users)]
        if not has(job.options, "frandom-seed"):
            options.append(f"-frandom-seed={job.seed}")
        if not in_place:
            texts = memory_folder(folder)
            for name, text in job.headers.items():
                _write(texts, name, name, text)
            options.append(f'-Xcicc=--orig_src_file_name="{source}"')  # the name in debug data
            source = _write(texts, job.name, source, job.source)
            options = [f"-I{texts}", f'-Xcompiler=-iquote,"{job.roots[0] or "."}"', *options]
        return [
            *(self._path, f"-{job.kind}", f"-arch={job.arch}", "-x=cu", *options),
            # cicc hashes the source's path into names, and -G embeds those of intermediate files.
            *(f"-Xcicc=--orig_src_path_name=/{job.seed}", "-keep", f"-keep-dir={folder}"),
            *("-o", str(folder / "out"), f"./{source}" if source.startswith("-") else source),
        ]

    def plan(self, command: list[str]) -> Plan:
        command = [*command, "-dryrun"]
        output = programs.output_of(command, self.environment)
        steps = re.findall(r"^#\$ (.*)", output, re.MULTILINE)
        try:
            preprocessing = [shlex.split(step) for step in steps if " -E -x c++ " in step]
        except ValueError as error:
            raise ToolchainError(f"nvcc would run a command that is not valid: {error}") from None
        if not preprocessing:
            raise programs.failure(command, "would not run a preprocessor", output)
        return Plan(dict(re.findall(r"^#\$ (\w+)=(.*)", output, re.MULTILINE)), preprocessing)


def is_in_place(job: Job) -> bool:
    """Whether the source is a file that nvcc can be given as it lies, as a user would give it."""
    try:
        seen = None if job.headers else read_file(os.path.join(job.roots[0], job.name))
    except Unreadable:
        return False
    data = seen.data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") if seen else None
    return data == job.source


def memory_folder(folder: Path) -> Path:
    return folder / "in" / "memory"


def _write(folder: Path, name: str, shown: str, text: bytes) -> str:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise InputError(f"with nvcc, a header in memory cannot be named {name}; drop the / or ..")
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b'#line 1 "%s"\n%s' % (os.fsencode(shown), text))
    return str(path)


def _refuse_shell_syntax(paths: list[str], options: tuple[str, ...]) -> None:
    macros, options = take(options, "-D", "--define-macro")
    lists, options = take(options, "-include", "--pre-include", "-isystem", "--system-include")
    checks = (
        *product([*paths, *",".join(lists).split(",")], [_UNSAFE_IN_PATH]),
        *product(macros, [_UNSAFE_IN_MACRO]),
        *product(options, [_UNSAFE_IN_OPTION]),
    )
    for text, unsafe in checks:
        if match := unsafe.search(text):
            raise InputError(
                f"nvcc would hand the {match[0]!r} in {text!r} to a shell; "
                "do without that character, or use NVRTC"
            )


def _prerequisites(folder: Path) -> frozenset[str]:
    """The files in the rules that GCC wrote for make."""
    rules = os.fsdecode(b"".join(path.read_bytes() for path in folder.glob("*.d")))
    words = re.findall(r"(?:\\[ \t#]|\S)+", rules.replace("\\\n", " "), re.ASCII)
    paths = (re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words)
    return frozenset(p for p in paths if not p.endswith(":") and not p.startswith(f"{folder}/"))
