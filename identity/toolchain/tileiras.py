"""tileiras: Tile IR bytecode to cubin."""

import os
import re

from identity import settings
from identity.artifacts import Kind
from identity.errors import CompileError, InputError
from identity.files import FileHashes
from identity.headers.manifest import Reader
from identity.toolchain import discovery, programs, scratch, tracked_options
from identity.toolchain.job import Analysis, Compiler, Job, Output

_OVERRIDE = "IDENTITY_TILEIRAS"
_VERSIONS = "IDENTITY_TILEIRAS_BYTECODE"
# A byte each for the major and minor version follows this, and then two for a tag.
_MAGIC = b"\x7fTileIR\0"
# Later releases have --list-versions, so only these versions are ever probed.
_PROBED_VERSIONS = ((13, 1), (13, 2))
# The probe is a kernel whose body is `ct.store(x, 0, ct.sum(ct.load(x, 0, 512), keepdims=True))`,
# for a 1-D float32 array x. With the libnvvm of 13.1, tileiras 13.2 compiles an empty module and a
# sum of 256, but not this. To make it again, call cuda-tile's export_kernel with symbol="k",
# gpu_code="sm_100", output_format="tileir_bytecode" and debug_info="none", and drop the 12 bytes of
# the header. The rest is the same in both probed versions, but differs in later ones.
_PROBE_KERNEL = (
    bytes.fromhex(
        "826f08cb01000606010b01010a0064440706050c01000106050c01000210050043010800010401054209073e"
        "020a070400080106033c010702030a58010b000102020001090101020b0b02020b00000c0d6d00010e5b0c0c"
        "1005004301080001040105420d0f66010704000d10010e0b5c0000841508cbcbcbcbcbcb01cbcbcbcbcbcbcb"
        "0000000000000000040000000083a90108cbcbcbcbcbcbcb01cbcbcb0000000012cbcbcbcbcbcbcb"
    )
    + bytes(144)
    + bytes.fromhex(
        "01cbcbcb000000000085950104cbcbcb0ecbcbcb000000000100000002000000030000000500000008000000"
        "0b000000110000001200000026000000330000003e000000410000004c0000000003070c020d03000d010010"
        "0304050500110e020100000000000000800100000000000000800f0100020000080100000000000d02010002"
        "0000000000000d02000d020101000000000000000f01010000000801000000000081130402cbcbcb00000000"
        "010000006b736d5f31303000"
    )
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
    name = "tileiras"
    has_other_paths = False
    kinds = (Kind.CUBIN,)
    include_dirs = ()

    def __init__(self, found: discovery.Found, hashes: FileHashes) -> None:
        self._path = found.path
        self.programs = programs.Programs(_files(found.path), hashes)
        self._version = programs.version_of(found.path, oldest=(13, 1))
        targets = re.findall(r"=sm_(\d+)\b", programs.output_of([found.path, "--help"], {}))
        self._architectures = tuple(sorted(set(map(int, targets))))
        self._stated = self._overridden() or self._listed()
        self.bytecode_versions = self._stated or self._probed()
        version = f"{self._version} (bytecode {_spell(*self.bytecode_versions) or 'none'})"
        self.compiler = Compiler(self.name, self.programs.parts, {}, version, found.reason)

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
        if self._stated and version not in self._stated:
            raise InputError(self._refusal(job, version))
        try:
            # A version on which the probe failed is still tried, as a smaller kernel may compile.
            return self._compile(job)
        except CompileError as error:
            if version in self.bytecode_versions:
                raise
            raise InputError(f"{self._refusal(job, version)}\n{error.log}") from None

    def _refusal(self, job: Job, version: Version) -> str:
        start = f"{job.name} is Tile IR bytecode {_spell(version)}, but tileiras {self._version}"
        if not self.bytecode_versions:
            return (
                f"{start} fails on a small kernel in every version. Install the ptxas and libnvvm "
                "of its own release with it"
            )
        return (
            f"{start} accepts {_spell(*self.bytecode_versions)}. Export it with "
            f'bytecode_version="{_spell(max(self.bytecode_versions))}", or install a tileiras that '
            "knows it"
        )

    def _compile(self, job: Job) -> Output:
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
        """Compile a kernel in each version up to the tool's own."""
        own = _versions(self._version)[0]
        accepted = []
        target = f"--gpu-name=sm_{max(self._architectures, default=0)}"
        with scratch.folder() as folder:
            source = folder / "probe"
            command = [self._path, target, str(source), "-o", str(folder / "out")]
            for version in (version for version in _PROBED_VERSIONS if version <= own):
                source.write_bytes(_MAGIC + bytes([*version, 0, 0]) + _PROBE_KERNEL)
                if not programs.run(command, {"TMPDIR": str(folder)})[0]:
                    accepted.append(version)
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
