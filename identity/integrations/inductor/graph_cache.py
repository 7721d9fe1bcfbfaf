"""A hit in Inductor's cache of whole graphs brings compiled kernels and timed choices along.

So the key of a graph also covers Triton's tools and the pinned choices, an entry keeps the choices
that were made for it, and its kernels are taken from our store.
"""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from identity.cache import choices, described
from identity.choices import Choice
from identity.findings import Finding
from identity.integrations.inductor import compiles, kernels
from identity.integrations.inductor.loads import is_triton_ours
from identity.integrations.loads import variant_of
from identity.patching import wrap
from identity.records import from_json, record, to_json
from identity.runtime import registry

_NOTES = "identity_notes"  # They are JSON, so that any process can unpickle the graph.


@record("identity.graph-notes")
class _Notes:
    tools: str
    choices: tuple[Choice, ...]
    findings: tuple[Finding, ...]


def attach(codecache: Any, undo: ExitStack) -> None:
    graphs = sys.modules["torch._inductor.output_code"].CompiledFxGraph
    wrap(undo, codecache.FxGraphHashDetails, "__init__", _extend_key, "self")
    wrap(undo, graphs, "__init__", _add_notes, "self")
    wrap(undo, codecache.FxGraphCache, "cache_hit_post_compile", _hit, "graph")


def _extend_key(original: Callable[..., None], details: Any, *rest: Any, **keywords: Any) -> None:
    original(details, *rest, **keywords)
    config = torch._inductor.config
    tunes_early = config.cpp_wrapper or config.triton.autotune_at_compile_time
    pinned = [c for c in choices.pin.everything() if c.is_compiled_in or tunes_early]
    details.identity = variant_of(_tools(), [(c.subject, c.shown) for c in pinned])


def _add_notes(original: Callable[..., None], graph: Any, *rest: Any, **keywords: Any) -> None:
    original(graph, *rest, **keywords)
    made = compiles.take_made()
    notes = _Notes(
        _tools(),
        tuple(each for each in made if isinstance(each, Choice)),
        tuple(each for each in made if isinstance(each, Finding)),
    )
    setattr(graph, _NOTES, json.dumps(to_json(notes)))


def _hit(original: Callable[..., Any], graph: Any, *rest: Any, **keywords: Any) -> Any:
    compiles.take_made()
    notes = _notes_of(graph)
    for choice in notes.choices:
        choices.recall(choice)
    for finding in notes.findings:
        choices.report_unreadable(finding)
    bundle = graph._triton_bundle
    if bundle and is_triton_ours():
        # Inductor compiles a kernel that is left out here from its source, through our store.
        ready = bundle.static_autotuners if notes.tools == _tools() else []
        ready = [each for each in ready if _restore(each.kernel)]
        graph._triton_bundle = dataclasses.replace(
            bundle, kernel_artifacts=[], static_autotuners=ready
        )
    try:
        return original(graph, *rest, **keywords)
    finally:
        graph._triton_bundle = bundle


def _notes_of(graph: Any) -> _Notes:
    """A graph has none if the program loads it by a key that it saved without us."""
    if saved := getattr(graph, _NOTES, None):
        return from_json(_Notes, json.loads(saved))
    return _Notes("", (), (choices.unreadable("the code of a graph that was saved without us"),))


def _restore(kernel: Any) -> bool:
    """Give each config of a kernel its cubin from the store, if the store has them all."""
    from identity.integrations.triton import files

    if not kernels.is_reusable(kernel):
        return False
    for compiled in (result.kernel for result in kernel.compile_results):
        outputs = described.get(compiled.name, compiled.hash) or {}
        if not (
            cubins := {name: data for name, data in outputs.items() if name.endswith(".cubin")}
        ):
            return False
        (compiled.cubin_raw,) = cubins.values()
        (compiled.cubin_path,) = files.place(compiled.hash, cubins).values()
    return True


def _tools() -> str:
    if is_triton_ours():
        from identity.integrations.triton import keys

        with contextlib.suppress(OSError):  # Each compile then says which tool is missing.
            tools = {name: keys.of_file(path) for name, path in registry.tools().items()}
            return variant_of(tools, keys.settings())
    return ""
