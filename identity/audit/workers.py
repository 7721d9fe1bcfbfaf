"""Many processes of a job as a few workers.

Which process of a pool gets which task is left to chance, and one that is stopped early has loaded
less than the others. So processes of one role are one worker unless they contradict each other.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from identity.audit.collect import inside, sources
from identity.audit.model import Runtime, Worker
from identity.records import digest, replace


def merge(processes: Iterable[Worker]) -> tuple[Worker, ...]:
    merged: list[tuple[Worker, dict[object, object]]] = []
    # The order must not depend on which process began first.
    described = [(process, _facts(process)) for process in processes]
    described.sort(key=lambda pair: (pair[0].role, -len(pair[1]), repr(pair[1])))
    for process, facts in described:
        for place, (worker, known) in enumerate(merged):
            if all(known.get(name, value) == value for name, value in facts.items()):
                runtime = _union(worker.runtime, process.runtime)
                merged[place] = replace(worker, runtime=runtime), known | facts
                break
        else:
            merged.append((process, facts))
    return tuple(worker for worker, _ in merged)


def _facts(process: Worker) -> dict[object, object]:
    """What two processes must agree in, as far as both have it."""
    runtime, live = process.runtime, process.runtime.live
    assert live
    contents: dict[object, list[str]] = defaultdict(list)
    for library in runtime.libraries:
        contents["library", library.name].append(library.code or library.sha256 or "")
    for module in live.modules or ():
        contents["module", module.name].append(module.sha256 or "")
    for tool in live.tools or ():
        contents["tool", tool.name].append(tool.sha256 or "")
    for choice in live.choices or ():
        contents["choice", choice.question].append(choice.shown)
    facts: dict[object, object] = {
        "role": process.role,
        "variables": runtime.environment,
        "frameworks": runtime.frameworks,
        "devices": list(map(digest, runtime.devices)),
    }
    facts |= {("policy", policy.name): digest(policy) for policy in live.policies}
    facts |= {("setting", name): value for name, value in (live.settings or {}).items()}
    if live.graphs:
        facts["graphs"] = [graph.digest for graph in live.graphs]
    return facts | contents


def _union(first: Runtime, second: Runtime) -> Runtime:
    a, b = first.live, second.live
    assert a and b
    live = (
        a
        if a.modules is None
        else replace(
            a,
            policies=_by_name(a.policies, b.policies),
            artifacts=sources.in_order((*a.artifacts, *b.artifacts)),
            graphs=a.graphs or b.graphs,
            settings={**(b.settings or {}), **(a.settings or {})},
            stale=(*(a.stale or ()), *(b.stale or ())),
            kernels=inside.distinct_kernels((*(a.kernels or ()), *(b.kernels or ()))),
            tools=_by_name(a.tools, b.tools),
            modules=_by_name(a.modules, b.modules),
            history=_all_values(a.history or {}, b.history or {}),
            choices=inside.distinct_choices((*(a.choices or ()), *(b.choices or ()))),
            findings=tuple(dict.fromkeys((*a.findings, *b.findings))),
        )
    )
    libraries = _by_name(first.libraries, second.libraries)
    helpers = _by_name(first.helpers, second.helpers)
    return replace(first, live=live, libraries=libraries, helpers=helpers)


def _by_name(first: Iterable[Any] | None, second: Iterable[Any] | None) -> tuple[Any, ...]:
    names = {item.name for item in first or ()}
    both = [*(first or ()), *(item for item in second or () if item.name not in names)]
    return tuple(sorted(both, key=lambda item: item.name))


def _all_values(*histories: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    return {
        name: tuple(sorted({value for history in histories for value in history.get(name, ())}))
        for name in sorted(set().union(*histories))
    }
