"""Which architecture to compile for."""

import re
from collections.abc import Sequence
from functools import cache
from types import ModuleType

from identity import forks
from identity.artifacts import Kind
from identity.errors import DriverError, InputError, ToolchainError
from identity.toolchain.job import Toolchain

_ARCH = re.compile(r"(sm|compute)_([1-9]\d{1,2})([af]?)")
# The first target with each suffix: for one architecture alone, and for its family.
_FIRST = {"": 0, "a": 90, "f": 100}


def resolve(toolchain: Toolchain, arch: str | None, kind: Kind) -> tuple[str, Kind]:
    """The target and output kind: as asked, or without `arch`, the best for the current device."""
    known = toolchain.architectures()
    if kind not in toolchain.kinds:
        raise InputError(f"{_title(toolchain)} makes {', '.join(toolchain.kinds)}, but no {kind}")
    if arch is None:
        try:
            major, minor = _capability(_device().current_ordinal())
        except DriverError as error:
            raise InputError(
                f'there is no GPU to take the target from; name one, as in arch="sm_90" or '
                f"--arch sm_90. ({error})"
            ) from error
        return for_device(toolchain, major * 10 + minor, kind)
    match = _ARCH.fullmatch(arch) if isinstance(arch, str) else None
    if not match or int(match[2]) not in known:
        raise InputError(f"{_title(toolchain)} has no target {arch!r}; it knows {_list(known)}")
    if int(match[2]) < (first := _FIRST[match[3]]):
        raise InputError(
            f"there is no target {arch!r}: the suffix {match[3]} begins with sm_{first}; "
            f"ask for {arch[:-1]}"
        )
    if match[1] == "compute" and kind is Kind.CUBIN:
        raise InputError(f"{arch} has no machine code; ask for sm_{match[2]}, or for kind ptx")
    return arch, kind


def for_device(toolchain: Toolchain, capability: int, kind: Kind) -> tuple[str, Kind]:
    """Machine code if the compiler knows the device, else PTX for the newest target below it."""
    known = toolchain.architectures()
    if capability in known:
        return f"sm_{capability}", kind
    below = [arch for arch in known if arch < capability]
    if not below or Kind.PTX not in toolchain.kinds:
        raise ToolchainError(
            f"{_title(toolchain)} cannot compile for this device, sm_{capability}: it knows "
            f"{_list(known)}. Use {'a newer' if below else 'an older'} CUDA release"
        )
    return f"compute_{max(below)}", Kind.PTX if kind is Kind.CUBIN else kind


@cache
def _capability(ordinal: int) -> tuple[int, int]:
    capability: tuple[int, int] = _device().describe(ordinal).capability
    return capability


def has_device() -> bool:
    return bool(_device().devices())


@cache
def _device() -> ModuleType:
    """A hit for a named target does not pay for this import."""
    with forks.delayed():
        from identity.cuda import device
    return device


def _title(toolchain: Toolchain) -> str:
    return f"{toolchain.compiler.name} {toolchain.compiler.version}"


def _list(architectures: Sequence[int]) -> str:
    return ", ".join(f"sm_{arch}" for arch in architectures)
