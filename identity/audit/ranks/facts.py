"""What ranks compare: the identity of a process, flattened into named facts."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from identity import policies
from identity.audit import gather
from identity.audit.collect import mapped
from identity.audit.collect.environment import AFFECT_RESULTS
from identity.audit.comparison.changes import spell
from identity.audit.model import Library, Runtime
from identity.audit.ranks.fields import flatten
from identity.audit.ranks.model import WIDTH, Fact, Named, fact_of
from identity.choices import Choice
from identity.cuda import device
from identity.errors import InputError, warn
from identity.graph.launches import LaunchSet, brief
from identity.policies.declared import TORCH
from identity.policies.numerics import TorchNumerics
from identity.records import replace
from identity.runtime import registry
from identity.text import count


def of_this_process(launches: Mapping[str, LaunchSet] | bool, ordinal: int | None) -> Named:
    """`ordinal` is this rank's GPU; without one, every model that it sees counts."""
    runtime = gather.runtime()
    yield from of_runtime(
        runtime, runtime.devices if ordinal is None else [device.describe(ordinal)]
    )
    for policy in policies.live(ordinal):
        yield from flatten(f"policy {policy.name}", _record_of(policy.name, ordinal))
    yield from _of_kernels(registry.kernels())
    yield from _optional((_title(choice), choice.shown) for choice in registry.choices())
    for name, digests in sorted(registry.served().items()):
        yield f"artifact {name}", fact_of(digests, " and ".join(f"{d:.12}" for d in digests))
    if isinstance(launches, bool):
        graphs = runtime.live.graphs if launches and runtime.live else ()
        launches = {f"#{number}": graph.launches for number, graph in enumerate(graphs)}
    for name in names_in(launches, "launches"):
        yield from _launches(f"launches {name}", launches[name])


def of_runtime(runtime: Runtime, devices: Iterable[device.Device]) -> Named:
    copies: dict[str, list[Library]] = defaultdict(list)
    for library in runtime.libraries:
        # libcuda is compared as part of the driver.
        if mapped.is_reported(library.name) and library.name != "libcuda":
            copies[library.name].append(library)
    for name, found in copies.items():
        shown = " and ".join(sorted({copy.version or "of no known version" for copy in found}))
        contents = sorted({copy.sha256 or "" for copy in found})
        yield name, fact_of(contents, shown) if all(contents) else Fact(None, shown)
    if driver := runtime.driver:
        shown = "{} for CUDA {}.{}".format(driver.kernel_module or "?", *driver.api)
        yield "driver", fact_of(driver, shown) if driver.libcuda else Fact(None, shown)
    if models := {fact_of(model).value: model for model in devices}:
        names = sorted(
            f"{m.name} ({m.multiprocessors} SMs, {m.memory >> 20} MiB)" for m in models.values()
        )
        yield "device", fact_of(sorted(map(str, models)), " and ".join(names))
    host = {"machine": runtime.host.machine, "python": runtime.host.python}
    for name, text in {**runtime.frameworks, **host}.items():
        yield name, fact_of(text, spell(text))
    for name, text in runtime.environment.items():
        is_asked_for = any(fnmatchcase(name, pattern) for pattern in runtime.patterns)
        matters = is_asked_for or name in AFFECT_RESULTS
        yield name, replace(fact_of(text, spell(text)), advisory=not matters)
    yield from _optional(_of_code(runtime))
    for name, value in ((runtime.live and runtime.live.settings) or {}).items():
        # The others are settings of the CPU, which nodes with the same GPUs need not share.
        if name.startswith("jax") or (not models and name == "torch cpu_capability"):
            yield from _optional([(f"setting {name}", value)])


def _of_code(runtime: Runtime) -> Iterator[tuple[str, str | None]]:
    extensions = [lib for lib in runtime.libraries if not mapped.is_reported(lib.name)]
    copies = Counter(library.name for library in extensions)
    for library in extensions:
        # A compile cache gives all its libraries one name, each in a folder of its own.
        folder = f" in {Path(library.path).parent.name}" if copies[library.name] > 1 else ""
        yield library.name + folder, library.code or library.sha256
    if live := runtime.live:
        yield from ((f"triton {tool.name}", tool.sha256) for tool in live.tools or ())
        for module in live.modules or ():
            is_script = module.name == "__main__"
            yield (
                f"code {os.path.relpath(module.path) if is_script else module.name}",
                module.sha256,
            )


def _of_kernels(kernels: Iterable[registry.LoadedKernel]) -> Named:
    """Two ranks have the same kernel only if they have specialised it in the same way."""
    return _optional((f"kernel {k.name} ({k.loader} {k.variant:.12})", k.code) for k in kernels)


def _title(choice: Choice) -> str:
    """Ranks are compared where they tuned the same subject, even among other candidates."""
    return f"choice {choice.name} ({choice.case}; {choice.tuner} {choice.code:.8} {choice.arch})"


def _optional(pairs: Iterable[tuple[str, str | None]]) -> Named:
    """What is unknown here is left out with a warning, as the job may well be right."""
    values = defaultdict(set)
    for name, value in pairs:
        if value is None:
            warn(f"agree() cannot compare {name}, which is unknown on this rank", once=name)
        else:
            values[name].add(value)
    for name, found in values.items():
        fact = fact_of(sorted(found), " and ".join(map(spell, sorted(found))))
        yield name, replace(fact, optional=True)


def _record_of(policy: str, ordinal: int | None) -> object:
    return TorchNumerics.current() if policy == TORCH else policies.get(policy, ordinal)


def _launches(title: str, launch_set: LaunchSet) -> Named:
    if not isinstance(launch_set, LaunchSet):
        raise InputError(f"{title} is a {type(launch_set).__name__}; pass graph.launches")
    yield title, Fact(launch_set.digest, count(len(launch_set), "node"))
    by_name = defaultdict(list)
    for kernel in launch_set.kernels:
        by_name[brief(kernel.symbol, WIDTH)].append(kernel)
    for name, kernels in by_name.items():
        yield f"{title} {name}", fact_of(kernels, count(len(kernels), "launch", "launches"))


def names_in(given: Mapping[str, Any], argument: str) -> list[str]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        # Its repr is not shown, because that of a configuration may hold a token.
        kind = "a mapping with other keys" if isinstance(given, Mapping) else type(given).__name__
        raise InputError(f'{argument} should be {{"name": value}}, not {kind}')
    return list(given)
