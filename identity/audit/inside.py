"""What only this process knows: its policies, the artifacts it loaded and its guarded graphs."""

import os

from identity import graph, policies
from identity.audit import sources
from identity.audit.model import Graph, Live
from identity.cache import loading
from identity.graph.launches import LaunchSet
from identity.records import digest, from_json, to_json
from identity.toolchain.job import Compiler


def live() -> Live:
    # An artifact that is loaded on eight devices is one artifact.
    artifacts = {(m.artifact.name, m.artifact.identity): m.artifact for m in loading.modules()}
    return Live(
        policies=policies.live(),
        artifacts=sources.in_order(
            sources.describe(artifact, os.path.join(*artifact.roots[:1], artifact.name))
            for artifact in artifacts.values()
        ),
        graphs=tuple(Graph(_savable(guard.launches), guard.place) for guard in graph.live()),
    )


def compilers() -> tuple[Compiler, ...]:
    """Those that made the loaded artifacts."""
    used = {digest(c): c for module in loading.modules() if (c := module.artifact.compiler)}
    return tuple(sorted(used.values(), key=lambda compiler: (compiler.name, digest(compiler))))


def _savable(launches: LaunchSet) -> LaunchSet:
    """JSON keeps no sign or payload of a NaN, and a saved report must keep its digest."""
    values = (argument.value for kernel in launches.kernels for argument in kernel.arguments)
    has_nan = any(value != value for value in values)
    return from_json(LaunchSet, to_json(launches)) if has_nan else launches
