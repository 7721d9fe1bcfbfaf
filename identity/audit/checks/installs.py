"""Installs that cannot work: libraries whose parts do not match, and a stub for a driver."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, permutations
from typing import NamedTuple

from identity.audit.model import Library, Runtime
from identity.findings import Finding, Severity

# The libraries of one product call each other's private functions, so they must be of one release.
# The product's name, in lower case, is part of the name of every package that it is released as.
_PRODUCTS = {
    "cuBLAS": r"libcublas(Lt)?",
    "cuDNN": r"libcudnn(_(?!frontend).+)?",
    "cuFFT": r"libcufftw?",
    "cuFile": r"libcufile(_rdma)?",
    "cuSOLVER": r"libcusolver(Mg)?",
    "cuTENSOR": r"libcutensor(Mg)?",
    "NPP": r"libnpp(c|s|i[a-z]*)",
    "NVRTC": r"libnvrtc(-builtins)?(\.alt)?",
    "TensorRT": r"libnvinfer(_(plugin|builder_resource.*))?",
    "torch": r"lib(torch_(cpu|cuda.*)|c10_cuda)",
}


class _Part(NamedTuple):
    name: str
    version: str  # as much of it as is known, such as "9"
    package: str | None
    folder: str

    @property
    def has_release(self) -> bool:
        return "." in self.version

    def may_match(self, other: "_Part") -> bool:
        """A wheel's 9.20.0.48, a file's 9.20.0 and a bare 9 can all be one release."""
        mine, theirs = (re.findall(r"\w+", part.version) for part in (self, other))
        return all(a == b for a, b in zip(mine, theirs, strict=False))


def mixed_libraries(runtime: Runtime) -> Iterator[Finding]:
    for product, names in _PRODUCTS.items():
        parts = [_part(lib, product) for lib in runtime.libraries if re.fullmatch(names, lib.name)]
        remedy = (
            f"Load all of {product} from one install: remove the other, or take its folder out of "
            "LD_LIBRARY_PATH and the loader's cache."
        )
        if mixed := _mixed(parts):
            message = f"the parts of {product} are of different releases: {_spell(mixed)}"
            yield Finding("library-mismatch", message, None, None, Severity.ERROR, remedy)
        elif split := _split(parts):
            message = f"the parts of {product} are from separate installs, and may not match: "
            yield Finding(
                "library-split", message + _spell(split), None, None, Severity.INFO, remedy
            )


def stub_drivers(paths: Iterable[str]) -> Iterator[Finding]:
    for path in dict.fromkeys(paths):
        yield Finding(
            "driver-stub",
            "libcuda is the toolkit's stub, which is only for linking: every call to it fails with "
            "CUDA_ERROR_STUB_LIBRARY (34)",
            path,
            severity=Severity.ERROR,
            remedy="Take it, and any link to it, off the loader's path (LD_LIBRARY_PATH, RPATH or "
            "ld.so.conf), so that the driver's own libcuda is found.",
        )


def _part(library: Library, product: str) -> _Part:
    folder, file = os.path.split(library.path)
    version = library.version or ""
    # A package that only bundles the library, as PyTorch's may cuDNN, has a version of its own.
    if library.package and product.lower() not in library.package.lower():
        version = file.partition(".so.")[2]
    return _Part(library.name, version, library.package, folder)


def _mixed(parts: Sequence[_Part]) -> list[_Part]:
    """The parts that cannot go with another.

    Two releases can be loaded side by side, each with its own parts. A library is then here twice.
    """
    twice = [(x, y) for x, y in permutations(parts, 2) if x.name == y.name and not x.may_match(y)]
    return [
        part
        for a, b in combinations(parts, 2)
        if not a.may_match(b) and not any(x.may_match(a) and y.may_match(b) for x, y in twice)
        for part in (a, b)
    ]


def _split(parts: Sequence[_Part]) -> list[_Part]:
    """The parts that name no release and lie apart from a package's, with those of the package."""
    return [
        part
        for stray, owned in permutations(parts, 2)
        if not stray.has_release and owned.package not in (None, stray.package)
        if not any(p.name == owned.name and p.folder == stray.folder for p in parts)
        if not any(p.name == stray.name and p.folder == owned.folder for p in parts)
        for part in (stray, owned)
    ]


def _spell(parts: Iterable[_Part]) -> str:
    installs: dict[tuple[str, str], list[str]] = {}
    for part in dict.fromkeys(parts):
        version = part.version if part.has_release else "an unknown release"
        installs.setdefault((version, part.folder), []).append(part.name)
    return "; ".join(
        f"{', '.join(names)} of {version} in {folder}"
        for (version, folder), names in sorted(installs.items())
    )
