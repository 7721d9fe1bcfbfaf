"""What only this process knows: its policies, the artifacts it loaded and its guarded graphs."""

import os
from collections.abc import Iterable

from identity import policies
from identity.audit.collect import sources
from identity.audit.model import Graph, Live
from identity.cache import Artifact
from identity.graph import captured
from identity.records import from_json, to_json
from identity.toolchain.job import Compiler


def live(graphs: Iterable[Graph] | None = None) -> Live:
    """With `graphs` in place of those that are alive, if it is given."""
    artifacts = [sources.describe(a, os.path.join(*a.roots[:1], a.name)) for a in _loaded()]
    artifacts += [sources.describe(a, a.name) for a in _loaded_by_cupy()]  # from no folder
    graphs = _guarded() if graphs is None else graphs
    return Live(policies.live(), sources.in_order(artifacts), tuple(map(_as_saved, graphs)))


def compilers() -> tuple[Compiler, ...]:
    """Those that made the loaded artifacts."""
    return sources.distinct(a.compiler for a in (*_loaded(), *_loaded_by_cupy()))


def _loaded() -> list[Artifact]:
    from identity.runtime.modules import modules

    # An artifact that is loaded on eight devices is one artifact.
    return list({(m.artifact.name, m.artifact.identity): m.artifact for m in modules()}.values())


def _loaded_by_cupy() -> list[Artifact]:
    from identity.integrations import cupy_modules

    return cupy_modules.artifacts()


def _guarded() -> list[Graph]:
    return [Graph(guard.launches, guard.place) for guard in list(captured.guards.values())]


def _as_saved(graph: Graph) -> Graph:
    """JSON keeps no sign or payload of a NaN, and a saved report must keep its digest."""
    values = (argument.value for kernel in graph.launches.kernels for argument in kernel.arguments)
    return from_json(Graph, to_json(graph)) if any(value != value for value in values) else graph
