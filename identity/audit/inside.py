"""What only this process knows: its policies, the artifacts it loaded and its guarded graphs.

A module that the program has not imported holds nothing, and stays unimported.
"""

import os
import sys
from collections.abc import Iterator

from identity import policies
from identity.audit import sources
from identity.audit.model import Graph, Live
from identity.cache import Artifact
from identity.records import digest, from_json, to_json
from identity.toolchain.job import Compiler


def live() -> Live:
    artifacts = (sources.describe(a, os.path.join(*a.roots[:1], a.name)) for a in _loaded())
    return Live(policies.live(), sources.in_order(artifacts), tuple(_graphs()))


def compilers() -> tuple[Compiler, ...]:
    """Those that made the loaded artifacts."""
    used = {digest(a.compiler): a.compiler for a in _loaded() if a.compiler}
    return tuple(sorted(used.values(), key=lambda compiler: (compiler.name, digest(compiler))))


def _loaded() -> list[Artifact]:
    if "identity.cache.loading" not in sys.modules:
        return []
    from identity.cache.loading import modules

    # An artifact that is loaded on eight devices is one artifact.
    return list({(m.artifact.name, m.artifact.identity): m.artifact for m in modules()}.values())


def _graphs() -> Iterator[Graph]:
    if "identity.graph" not in sys.modules:
        return
    from identity import graph

    for guard in graph.live():
        launches = guard.launches
        values = (argument.value for kernel in launches.kernels for argument in kernel.arguments)
        # JSON keeps no sign or payload of a NaN, and a saved report must keep its digest.
        if any(value != value for value in values):
            launches = from_json(graph.LaunchSet, to_json(launches))
        yield Graph(launches, guard.place)
