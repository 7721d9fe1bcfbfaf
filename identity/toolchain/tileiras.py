"""tileiras: Tile IR bytecode to cubin."""

import os
import re

from identity import settings
from identity.artifacts import Kind
from identity.errors import InputError
from identity.files import FileHashes
from identity.headers.manifest import Reader
from identity.toolchain import discovery, programs, scratch, tracked_options
from identity.toolchain.job import Analysis, Compiler, Job, Output

_OVERRIDE = "IDENTITY_TILEIRAS"
_VERSIONS = "IDENTITY_TILEIRAS_BYTECODE"
# A byte each for the major and minor version follows this, and then two for a tag.
_MAGIC = b"\x7fTileIR\0"
# In a module with no function, the header is followed by five empty sections and the end mark.
_EMPTY_MODULE = bytes.fromhex(
    "820108cb00 840808cbcbcbcb00cbcbcbcbcbcbcb"
    "831108cbcbcbcbcb00cbcbcb00cbcbcb01cbcbcb0000000000"
    "850e0402cbcbcb00000000010000000003 810404cbcbcb00cbcbcb 00"
)
# tileiras looks for its other parts at these paths, below the folder above its own.
_NEEDED = {"ptxas": ["bin/ptxas"], "libnvvm": ["nvvm/lib64/libnvvm.so", "lib/libnvvm.so.4"]}
_OPTIONAL = {
    "libdevice": ["nvvm/libdevice/libdevice.10.bc"],
    "libnvJitLink": ["lib64/libnvJitLink.so.13", "lib/libnvJitLink.so.13"],
}

Version = tuple[int, int]

_opened: dict[tuple[str | None, ...], "Tileiras"] = {}


def open_toolchain(hashes: FileHashes) -> "Tileiras":
    choice = tuple(map(settings.text, (_OVERRIDE, _VERSIONS, "PATH", *discovery.VARIABLES)))
    if choice not in _opened or not _opened[choice].programs.unchanged():
        found = programs.find("tileiras", _OVERRIDE, "nvidia-cuda-tileiras")
        _opened[choice] = Tileiras(found, hashes)
    return _opened[choice]


class Tileiras:
    kinds = (Kind.CUBIN,)
    include_dirs = ()

    def __init__(self, found: discovery.Found, hashes: FileHashes) -> None:
        self._path = found.path
        self.programs = programs.Programs(_files(found.path), hashes)
        self._version = programs.version_of(found.path, oldest=(13, 1))
        targets = re.findall(r"=sm_(\d+)\b", programs.output_of([found.path, "--help"], {}))
        self._architectures = tuple(sorted(set(map(int, targets))))
        self.bytecode_versions = self._overridden() or self._listed() or self._probed()
        version = f"{self._version} (bytecode {_spell(*self.bytecode_versions)})"
        self.compiler = Compiler("tileiras", self.programs.parts, {}, version, found.reason)

    def architectures(self) -> tuple[int, ...]:
        return self._architectures

    def analyse(self, job: Job, reader: Reader) -> Analysis:
        """Bytecode includes nothing, and carries the paths of its debug data within it."""
        return Analysis(tracked_options.untracked(job.options, tracked_options.TILEIRAS, job.name))

    def compile(self, job: Job) -> Output:
        if job.headers or job.names:
            raise InputError("tileiras takes neither headers nor name expressions")
        if not job.source.startswith(_MAGIC) or len(job.source) < len(_MAGIC) + 4:
            raise InputError(f"{job.name} is not Tile IR bytecode, such as export_kernel writes")
        version = job.source[len(_MAGIC)], job.source[len(_MAGIC) + 1]
        if version not in self.bytecode_versions:
            newest = _spell(max(self.bytecode_versions))
            raise InputError(
                f"{job.name} is Tile IR bytecode {_spell(version)}, but tileiras {self._version} "
                f"accepts {_spell(*self.bytecode_versions)}. Export it with "
                f'bytecode_version="{newest}", or install a tileiras that knows it'
            )
        with scratch.folder() as folder:
            source, output = folder / "kernel.tilebc", folder / "kernel.cubin"
            source.write_bytes(job.source)
            # It always uses all features of the exact target, and has no names for them.
            target = f"--gpu-name={job.arch.rstrip('af')}"
            command = [self._path, target, *job.options, str(source), "-o", str(output)]
            return self.programs.compile(job, command, {}, output)

    def _overridden(self) -> tuple[Version, ...]:
        text = settings.text(_VERSIONS) or ""
        if text and not re.fullmatch(r"[\s,]*(\d{1,3}\.\d{1,3}\b[\s,]*)+", text):
            raise InputError(f"{_VERSIONS} is {text!r}; set it to versions, such as 13.1,13.2")
        return _versions(text)

    def _listed(self) -> tuple[Version, ...]:
        status, output = programs.run([self._path, "--list-versions"], {})
        return () if status else _versions(output)

    def _probed(self) -> tuple[Version, ...]:
        """Compile an empty module in each version up to the tool's own."""
        major, newest = _versions(self._version)[0]
        accepted = []
        target = f"--gpu-name=sm_{max(self._architectures, default=0)}"
        with scratch.folder() as folder:
            source = folder / "empty"
            command = [self._path, target, str(source), "-o", str(folder / "out")]
            for minor in range(newest + 1):
                source.write_bytes(_MAGIC + bytes([major, minor, 0, 0]) + _EMPTY_MODULE)
                status, output = programs.run(command, {"TMPDIR": str(folder)})
                if not status:
                    accepted.append((major, minor))
        if not accepted:
            raise programs.failure(command, "cannot compile an empty module of any version", output)
        return tuple(accepted)


def _files(path: str) -> dict[str, str | None]:
    home = os.path.dirname(os.path.dirname(os.path.realpath(path)))
    files: dict[str, str | None] = {"tileiras": path}
    for name, places in (_NEEDED | _OPTIONAL).items():
        found = next(filter(os.path.isfile, (f"{home}/{place}" for place in places)), None)
        if found or name in _NEEDED:
            files[name] = found
    return files


def _versions(text: str) -> tuple[Version, ...]:
    return tuple(sorted({(int(a), int(b)) for a, b in re.findall(r"(\d+)\.(\d+)[\d.]*", text)}))


def _spell(*versions: Version) -> str:
    return ", ".join(f"{major}.{minor}" for major, minor in versions)
