"""The targets of a job, from `arch` and from the options."""

from collections.abc import Sequence

from identity import forks
from identity.artifacts import Kind
from identity.errors import InputError
from identity.toolchain import target
from identity.toolchain.job import Toolchain
from identity.toolchain.options import has, take_cached

Targets = str | Sequence[str] | None

_ARCH = "arch", "gpu-architecture"


def listed(arch: Targets) -> list[str]:
    if isinstance(arch, str):
        return arch.split(",")
    if isinstance(arch, list | tuple):
        return [each for item in arch for each in listed(item)]
    if arch is not None:
        raise InputError(f"there is no target {arch!r}; name one such as sm_90")
    return []


def need_options(targets: list[str], kind: Kind, options: tuple[str, ...]) -> bool:
    """Whether they can be named only as on nvcc's command line."""
    if targets or kind is not Kind.FATBIN:
        return kind is Kind.OBJECT or len(targets) > 1
    has_gencode = has(options, "gencode", "generate-code")
    return has_gencode and not has(options, *_ARCH) and not target.has_device()


def one(
    tools: Toolchain, targets: list[str], kind: Kind, options: tuple[str, ...]
) -> tuple[str, Kind, tuple[str, ...]]:
    """The target, the kind that it allows, and the options without it."""
    if options:
        named, options = take_cached(options, "-arch", "--gpu-architecture")
        if len({*named, *targets}) > 1:
            raise InputError(f"the options ask for {' and '.join(named)}; name one target, as arch")
        targets = named or targets
    arch, kind = target.resolve(tools, targets[0] if targets else None, kind)
    return arch, kind, options


def as_options(
    tools: Toolchain, targets: list[str], kind: Kind, options: tuple[str, ...]
) -> tuple[str, ...]:
    """The options, with nvcc's for those targets that they do not name already."""
    with forks.delayed():
        from identity.toolchain.nvcc import arguments
    named = arguments.targets(options)
    is_named = named != arguments.NO_TARGET
    if is_named and ",".join(targets) in ("", named):
        return options
    if has(options, *_ARCH):
        raise InputError(f"the options ask for {named}; name the targets once, as arch")
    wanted: Sequence[str | None] = targets
    resolved = [target.resolve(tools, arch, kind)[0] for arch in wanted or [None]]
    if kind not in (Kind.FATBIN, Kind.OBJECT):
        raise InputError(
            f"a {kind} has one target; for several, ask nvcc for a fatbin or an object"
        )
    if len(resolved) == 1 and not is_named:
        return *options, f"-arch={resolved[0]}"
    gencodes = (f"-gencode=arch=compute_{arch.partition('_')[2]},code={arch}" for arch in resolved)
    return *options, *gencodes
