"""The one answer to "what code has this process loaded?".

The cache, our own loader and the integrations add to it. The guard, the audit and `agree` ask it.
Every cache hit and `install` import this module, so it imports nothing that is slow.
"""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from identity import forks
from identity.errors import InputError

if TYPE_CHECKING:
    from identity.artifacts import ArtifactIdentity, Code, Kind, Origin
    from identity.choices import Choice
    from identity.cuda.nodes import Function
    from identity.findings import Finding
    from identity.toolchain.job import Compiler


class Loadable(Protocol):
    """What the runtime needs of the cache's Artifact."""

    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> Kind: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def data(self) -> bytes: ...
    @property
    def digest(self) -> str: ...
    @property
    def identity(self) -> ArtifactIdentity: ...
    @property
    def symbols(self) -> Mapping[str, str]: ...
    @property
    def options(self) -> tuple[str, ...] | None: ...
    @property
    def arch(self) -> str | None: ...
    @property
    def compiler(self) -> Compiler | None: ...
    def rebuild(self) -> Loadable: ...


class Loader(enum.Enum):
    """Who gave the code to the driver."""

    IDENTITY = enum.auto()
    CUPY = enum.auto()
    TRITON = enum.auto()
    INDUCTOR = enum.auto()
    NUMBA = enum.auto()
    LIBRARY = enum.auto()


class LoadedKernel(NamedTuple):
    """A kernel that a framework has loaded. None of its fields depends on a user's folders."""

    loader: str  # "triton", "inductor", "cupy" or "numba"
    name: str
    code: str | None  # a hex digest; None if unknown
    tuned: bool  # An autotuner loaded it, so a run with a warm cache may load fewer of this name.
    # Kernels of one loader, name and variant should have the same code. Where that is not known
    # of a kernel, its variant is its code.
    variant: str


class Loaded:
    def __init__(
        self,
        loader: Loader,
        code: Code | bytes | None,
        artifact: Loadable | None = None,
        owner: Any = None,
    ) -> None:
        """`owner` is the loader's own object, which keeps the driver from reusing the handle."""
        self.loader, self.artifact, self.owner = loader, artifact, owner
        # A cubin's bytes are digested only when asked for, since autotuning loads many unused ones.
        self._code = code

    @property
    def code(self) -> Code | None:
        if isinstance(cubin := self._code, bytes):
            from identity.cuda.cubins import identity_of

            code = None
            with contextlib.suppress(InputError):  # The code of an unreadable cubin is unknown.
                code = identity_of(cubin)
            self._code = code
            return code
        return cubin


# A whole module is found by its CUmodule, and a lone kernel by its CUfunction and symbol.
Handle = int | tuple[int, str]
# This kernel of ours changes no result, so a process that has it does not differ from one without.
FINGERPRINT_SOURCE, FINGERPRINT_KERNEL = "identity_fingerprint.cu", "identity_fingerprint"

STARTED_AT = time.time_ns()  # This is when `install` was called, or earlier.

_loaded: dict[Handle, Loaded] = {}
_served: set[tuple[str, str]] = set()
# Every load, as its loader, name, tuning, variant, and the SHA-256 of its bytes. No lock guards
# these, since a signal handler or a forked child could wait for one for ever.
_loads: dict[tuple[Loader, str, bool, str | None, bytes | None], None] = {}
_codes: dict[bytes | None, bytes | str | None] = {None: None}  # A digest replaces each cubin.
_choices: dict[object, Choice] = {}
_findings: dict[Finding, None] = {}
_revision = 0
# Triton's integration sets this.
find_tools: Callable[[], dict[str, str]] | None = None
# `install` sets this. It finds the libraries of kernels that no loader has announced.
search: Callable[[Sequence[str]], Mapping[str, Code | None]] | None = None


def add(handle: Handle, code: Loaded) -> None:
    """The driver reuses handles, so this replaces whatever had that handle before."""
    _loaded[handle] = code
    _changed()


def remove(handle: Handle) -> None:
    if _loaded.pop(handle, None):
        _changed()


def forget(loader: Loader) -> None:
    """For an integration that is taken off, and so will not hear of later loads."""
    for handle, code in _loaded.copy().items():
        if code.loader is loader:
            remove(handle)


def get(handle: Handle, loader: Loader) -> Loaded | None:
    found = _loaded.get(handle)
    return found if found and found.loader is loader else None


def loaded() -> list[Loaded]:
    """Everything that is known to be loaded, oldest first."""
    return list(_loaded.copy().values())


def add_kernel(
    loader: Loader,
    name: str,
    code: bytes | str | None,
    *,
    tuned: bool = False,
    variant: str | None = None,
) -> None:
    """Note a load for `kernels`. `code` is a cubin, the digest of other code, or unknown."""
    import hashlib  # The integration that calls this has imported it already.

    key = None
    if code is not None:
        key = hashlib.sha256(code.encode() if isinstance(code, str) else code).digest()
        _codes.setdefault(key, code)
    if (load := (loader, name, tuned, variant, key)) not in _loads:
        _loads[load] = None
        _changed()


def kernels() -> list[LoadedKernel]:
    """Each distinct kernel that a framework has ever loaded, oldest first. Any thread may ask."""
    found = []
    for loader, name, tuned, variant, key in _loads.copy():
        if isinstance(code := _codes[key], bytes):
            code = _codes[key] = _digest(code)
        found.append(LoadedKernel(loader.name.lower(), name, code, tuned, variant or code or ""))
    return list(dict.fromkeys(found))


def _digest(cubin: bytes) -> str | None:
    with forks.delayed():
        from identity.cuda.cubins import digest_of

    try:
        return digest_of(cubin)
    except InputError:
        return None


def add_choice(choice: Choice) -> None:
    _choices.setdefault((choice.question, choice.shown), choice)
    _changed()


def choices() -> list[Choice]:
    """Each distinct choice that a tuner has made, oldest first. Any thread may ask."""
    return list(_choices.copy().values())


def add_finding(finding: Finding) -> None:
    """Note what an integration could not cache or record, for the report."""
    _findings[finding] = None
    _changed()


def findings() -> list[Finding]:
    return list(_findings.copy())


def revision() -> int:
    """A number that grows whenever anything that is noted here changes."""
    return _revision


def _changed() -> None:
    global _revision
    _revision += 1


def tools() -> dict[str, str]:
    """The paths of the files that Triton would compile with now, by name. Any thread may ask."""
    find = find_tools
    return find() if find else {}


def identify(functions: Sequence[Function]) -> dict[Function, Code | None]:
    """The code of each kernel; None where it is unknown."""

    def find(function: Function) -> Loaded | None:
        return _loaded.get(function.module) or _loaded.get((function.handle, function.symbol))

    if search and (unknown := [function for function in functions if not find(function)]):
        # One search for many names costs little more than a search for one.
        with contextlib.suppress(OSError):  # A library is being replaced, so we ask again later.
            homes = search([function.symbol for function in unknown])
            for handle, _, symbol in unknown:
                add((handle, symbol), Loaded(Loader.LIBRARY, homes[symbol]))
    return {function: found.code if (found := find(function)) else None for function in functions}


def add_served(artifact: Loadable) -> None:
    """The program may load an artifact by means that we do not see, so each one is noted."""
    if artifact.name != FINGERPRINT_SOURCE:
        _served.add((artifact.name, artifact.digest))


def served() -> dict[str, list[str]]:
    """The digests of the artifacts that the cache has given to this process, by name."""
    digests: dict[str, list[str]] = {}
    for name, digest in sorted(_served.copy()):
        digests.setdefault(name, []).append(digest)
    return digests
