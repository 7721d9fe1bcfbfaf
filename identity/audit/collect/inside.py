"""What only this process knows: its policies, the artifacts it loaded and its guarded graphs."""

import os
from collections.abc import Iterable

from identity import policies
from identity.audit.collect import sources
from identity.audit.model import Graph, Live
from identity.cache import Artifact
from identity.graph import captured
from identity.records import from_json, to_json
from identity.runtime import registry
from identity.runtime.registry import Loader
from identity.toolchain.job import Compiler


def live(graphs: Iterable[Graph] | None = None) -> Live:
    """What this process holds now. `graphs`, if given, replaces those that are alive."""
    artifacts = [sources.describe(artifact, path) for path, artifact in _loaded()]
    graphs = _guarded() if graphs is None else graphs
    return Live(policies.live(), sources.in_order(artifacts), tuple(map(_as_saved, graphs)))


def compilers() -> tuple[Compiler, ...]:
    """The compilers that made the loaded artifacts."""
    return sources.distinct(artifact.compiler for _, artifact in _loaded())


def _loaded() -> list[tuple[str, Artifact]]:
    """Each artifact once, with the path of its source, on however many devices it is loaded."""
    found = {}
    for code in registry.loaded():
        if isinstance(artifact := code.artifact, Artifact):
            folder = () if code.loader is Loader.CUPY else artifact.roots[:1]  # CuPy's are texts.
            path = os.path.join(*folder, artifact.name)
            found[code.loader, artifact.name, artifact.identity] = path, artifact
    return list(found.values())


def _guarded() -> list[Graph]:
    return [Graph(guard.launches, guard.place) for guard in list(captured.guards.values())]


def _as_saved(graph: Graph) -> Graph:
    """JSON keeps no sign or payload of a NaN, and a saved report must keep its digest."""
    values = (argument.value for kernel in graph.launches.kernels for argument in kernel.arguments)
    return from_json(Graph, to_json(graph)) if any(value != value for value in values) else graph
