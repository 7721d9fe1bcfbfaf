"""Who installed a file, and which frameworks are there: from pip's, conda's and dpkg's own notes.

importlib.metadata would parse every package's metadata, which takes seconds on a shared disk.
"""

import base64
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from identity.audit.collect.process import Process, site_of

_FRAMEWORKS = re.compile(
    r"torch(vision|audio|ao)?|(pytorch-)?triton|cupy(-cuda\d+x)?|jax(lib)?|tensorflow|numpy|"
    r"numba(-cuda)?|transformers|accelerate|deepspeed|megatron-core|vllm|sglang|xformers|"
    r"flash-attn(-\d)?|flashinfer-python|transformer-engine|bitsandbytes|warp-lang|tensorrt|"
    r"onnxruntime-gpu|cuda-(bindings|core|tile)|nvidia-cutlass(-dsl)?"
)
_CUDA_PACKAGE = re.compile(r"cu|nv|nccl|torch|triton")


class Owner(NamedTuple):
    package: str
    version: str | None
    sha256: str | None = None  # of the file as it was installed


class Packages:
    def __init__(self, process: Process) -> None:
        self._root, self._sites = process.root, process.sites
        self._texts: dict[str, str] = {}

    def frameworks(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for site in self._sites:
            for _, wheel in self._wheels(site):
                if _FRAMEWORKS.fullmatch(wheel.package) and wheel.version:
                    found.setdefault(wheel.package, wheel.version)
        return dict(sorted(found.items()))

    def owner(self, path: str, sha256: str | None = None) -> Owner | None:
        """The package that installed a file. If two wheels did, `sha256` chooses between them."""
        first = None
        for wheel in self._by_pip(path):
            if sha256 in (None, wheel.sha256):
                return wheel
            first = first or wheel
        return first or self._by_conda(path) or self._by_dpkg(path)

    def installed(self, soname: str) -> Iterator[str]:
        """The files of that name that NVIDIA's wheels have put where the process looks."""
        for site in self._sites:
            for wheel in self._list(f"{site}/nvidia"):
                if os.path.isfile(self._root + (path := f"{site}/nvidia/{wheel}/lib/{soname}")):
                    yield path

    def _by_pip(self, path: str) -> Iterator[Owner]:
        if not (site := site_of(path)):
            return
        name = path.removeprefix(f"{site}/")
        line = re.compile(rf"{re.escape(name)},(?:sha256=([\w-]{{43}}))?")
        likely_first = sorted(self._wheels(site), key=lambda wheel: wheel[0][:4] != name[:4])
        for folder, wheel in likely_first:
            if match := line.search(self._read(f"{site}/{folder}/RECORD")):
                sha256 = match[1] and base64.urlsafe_b64decode(match[1] + "=").hex()
                yield wheel._replace(sha256=sha256)

    def _by_conda(self, path: str) -> Owner | None:
        for prefix in Path(path).parents:
            for note in filter(_CUDA_PACKAGE.search, self._list(f"{prefix}/conda-meta")):
                text = self._read(f"{prefix}/conda-meta/{note}")
                if note.count("-") > 1 and f'"{os.path.relpath(path, prefix)}"' in text:
                    package, version, _ = note.rsplit("-", 2)
                    return Owner(package, version)
        return None

    def _by_dpkg(self, path: str) -> Owner | None:
        for note in filter(_CUDA_PACKAGE.search, self._list("/var/lib/dpkg/info")):
            if note.endswith(".list") and f"{path}\n" in self._read(f"/var/lib/dpkg/info/{note}"):
                return Owner(note.removesuffix(".list").partition(":")[0], None)
        return None

    def _wheels(self, site: str) -> Iterator[tuple[str, Owner]]:
        for folder in self._list(site):
            if match := re.fullmatch(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info", folder):
                yield folder, Owner(match[1].replace("_", "-").lower(), match[2])

    def _list(self, folder: str) -> Iterable[str]:
        with contextlib.suppress(OSError):
            return sorted(os.listdir(self._root + folder))
        return ()

    def _read(self, path: str) -> str:
        if path not in self._texts:
            self._texts[path] = ""
            with contextlib.suppress(OSError):
                self._texts[path] = os.fsdecode(Path(self._root + path).read_bytes())
        return self._texts[path]


def imported() -> dict[str, str]:
    """The frameworks that this process has imported, with their versions where they show one."""
    found = {}
    for name, module in sys.modules.copy().items():
        if "." not in name and _FRAMEWORKS.fullmatch(package := name.replace("_", "-")):
            # Any other way to an attribute would make a lazy module load itself.
            with contextlib.suppress(AttributeError):
                version = object.__getattribute__(module, "__dict__").get("__version__")
                found[package] = str(version) if isinstance(version, str) else ""
    return found


def as_imported(installed: dict[str, str], running: dict[str, str]) -> dict[str, str]:
    """The versions that a process runs, where it imported others than are installed now."""
    # A wheel and its module often disagree about suffixes such as "+cu130" and ".post1".
    return installed | {
        name: version
        for name, version in running.items()
        if version and name in installed and _numbers(version) != _numbers(installed[name])
    }


def _numbers(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:3]
