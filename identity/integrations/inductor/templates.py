"""Which kernel does a matmul, a convolution or an attention, and what is fused with it.

Inductor chooses some templates as it lowers each operation. It leaves most to its scheduler, which
times them with their neighbours fused in. It tries those fusions in the order in which their
compiles happen to end, so what is recorded is their outcome, as one choice for the graph.
"""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from math import inf
from typing import Any

import torch
from torch import _inductor as inductor  # Its modules may be half imported when this one is.

from identity.cache.choices import pin
from identity.choices import Choice, Tuner, Value
from identity.integrations.inductor import compiles
from identity.integrations.loads import variant_of
from identity.patching import wrap

_GROUPS = "identity_groups"  # of a scheduler: for each operation, those it is to be fused with
_FUSED = "fused with"


def attach_selection(module: Any, undo: ExitStack) -> None:
    selector = module.AlgorithmSelectorCache
    parameters = "name", "input_nodes", "layout", "input_gen_fns", "inputs_key", "choices"
    wrap(undo, selector, "do_autotuning", _select, "self", *parameters)
    wrap(undo, selector, "make_precompile_fn", _precompile, "self", "choices")


def attach_fusion(module: Any, undo: ExitStack) -> None:
    def speedup(original: Callable[..., Any], scheduler: Any, node1: Any, node2: Any) -> Any:
        return _is_faster_fused(module.FusionResult, original, scheduler, node1, node2)

    wrap(undo, module.Scheduler, "fuse_nodes", _fuse, "self", "nodes")
    wrap(undo, module.Scheduler, "speedup_by_fusion", speedup, "self", "node1", "node2")


def arch_of(device: Any) -> str:
    if device.type != "cuda":
        return str(device.type)
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def _precompile(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """If a pinned choice turns out not to fit, the candidates are compiled as they are timed."""
    if (pinned := pin.everything()) and _digest() in {choice.code for choice in pinned}:
        return dict
    return original(*arguments, **keywords)


def _select(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    _, name, inputs, layout, _, _, candidates, *_ = arguments
    if compiles.is_trial():
        return original(*arguments, **keywords)
    # All ranks must take part in the first. The second is deferred, but not to the scheduler.
    if keywords.get("is_collective") or _graph().scheduler:
        compiles.unreadable(f"the kernel for {name}")
        return original(*arguments, **keywords)
    timings: dict[Any, float] = {}

    def tune() -> Value:
        timings.update(original(*arguments, **keywords))
        return {"kernel": _kernel(min(timings, key=timings.__getitem__)) if timings else "default"}

    def use(value: Value) -> Value | None:
        timings.update(_as_if_timed(candidates, value.get("kernel")))
        return value if timings else None

    sizes = (" x ".join(map(str, node.get_size())) for node in inputs)
    case = ", ".join([getattr(_graph().current_node, "name", name), *sizes])
    subject = f"{name} template", case, _digest(), arch_of(layout.device)
    compiles.choose(Choice(Tuner.TEMPLATE, *subject, {}, _among(candidates)), tune, use)
    return timings


def _fuse(original: Callable[..., Any], scheduler: Any, nodes: Sequence[Any]) -> Any:
    templates = {node.get_name(): node.node for node in nodes if _is_undecided(node)}
    if not (templates or (inductor.config.benchmark_fusion and nodes)) or compiles.is_trial():
        return original(scheduler, nodes)
    if inductor.config.multi_kernel_hints:
        compiles.unreadable("the kernel for each of multi_kernel_hints")
        return original(scheduler, nodes)
    fused = []

    def tune() -> Value:
        fused.extend(original(scheduler, nodes))
        return _outcome(fused)

    def use(value: Value) -> Value | None:
        timings = {
            name: _as_if_timed(template.choices, value.get(f"{name} kernel"))
            for name, template in templates.items()
        }
        if not all(timings.values()):
            return None
        for name, template in templates.items():
            template._choice_timings[None] = timings[name]
        groups = [
            {field.split()[0], *others.split()}
            for field, others in value.items()
            if field.endswith(_FUSED)
        ]
        setattr(scheduler, _GROUPS, {name: group for group in groups for name in group})
        return tune()

    devices = sorted({arch_of(device) for node in nodes if (device := node.get_device())})
    name = "backward graph" if _graph().is_backward else "forward graph"
    code = _digest()
    among = _among([each for template in templates.values() for each in template.choices])
    question = Choice(Tuner.FUSION, name, f"code {code:.8}", code, " ".join(devices), {}, among)
    compiles.choose(question, tune, use)
    return fused


def _is_faster_fused(
    results: Any, original: Callable[..., Any], scheduler: Any, node1: Any, node2: Any
) -> Any:
    groups = getattr(scheduler, _GROUPS, None)
    undecided = [
        leaf for node in (node1, node2) for leaf in node.get_nodes() if _is_undecided(leaf)
    ]
    if groups is None or not (undecided or inductor.config.benchmark_fusion):
        return original(scheduler, node1, node2)

    def belong_together() -> bool:
        now = scheduler.get_fused_node(node1), scheduler.get_fused_node(node2)
        names = [leaf.get_name() for node in now for leaf in node.get_nodes()]
        return bool(groups.get(names[0], set()) >= set(names))

    def finalize() -> bool:
        if is_wanted := belong_together():
            winner = template.get_min_choice()[0]
            kind = "nvgemm" if type(winner).__name__ == "NVUniversalGemmCaller" else "triton"
            getattr(template, f"finalize_as_{kind}_caller")(winner)
        return is_wanted

    if not undecided:
        return results.fuse(belong_together())
    template = undecided[0].node
    # This also fixes the layouts of the template's inputs, as it did when they were timed.
    if scheduler._has_layout_conflict_for_template(template) or not belong_together():
        return results.fuse(False)
    # A timed fusion waits for the end of the round, and the other fusions depend on that order.
    done = Future[None]()
    done.set_result(None)
    return results.from_callable(finalize, inductor.codecache.LambdaFuture(done.result, done))


def _outcome(fused: Sequence[Any]) -> Value:
    value = {"nodes": str(len(fused))} if inductor.config.benchmark_fusion else {}
    for node in fused:
        leaves = sorted(
            node.get_nodes(), key=lambda leaf: (not _is_undecided(leaf), leaf.min_order)
        )
        first, *others = (leaf.get_name() for leaf in leaves)
        if _is_undecided(leaves[0]):
            value[f"{first} kernel"] = _kernel(_winner(leaves[0].node, is_fused=bool(others)))
        if others and (_is_undecided(leaves[0]) or inductor.config.benchmark_fusion):
            value[f"{first} {_FUSED}"] = " ".join(others)
    return value


def _winner(template: Any, *, is_fused: bool) -> Any:
    if is_fused:
        if caller := getattr(template, "_render_caller", None):  # Newer releases keep it.
            return caller
        for candidate in template.choices:
            if getattr(candidate, "make_kernel_render", False) is template.make_kernel_render:
                return candidate
    return template.get_min_choice()[0]


def _is_undecided(node: Any) -> bool:
    return isinstance(getattr(node, "node", None), inductor.ir.MultiTemplateBuffer)


def _as_if_timed(candidates: Sequence[Any], kernel: str | None) -> dict[Any, float]:
    """Empty if that kernel is no candidate."""
    timings = {candidate: 0.0 if _kernel(candidate) == kernel else inf for candidate in candidates}
    return timings if 0.0 in timings.values() else {}


def _kernel(candidate: Any) -> str:
    """A name ends in a count of the candidates that the process has made so far."""
    return ", ".join(filter(None, [re.sub(r"_\d+$", "", candidate.name), candidate.description]))


def _among(candidates: Sequence[Any]) -> str:
    return variant_of(list(map(_kernel, candidates)), inductor.config.benchmark_fusion)[:32]


def _graph() -> Any:
    return inductor.virtualized.V.graph


def _digest() -> str:
    """A digest of the graph that is being compiled, which is the same on every rank."""
    graph = _graph()
    if not hasattr(graph, "identity_digest"):
        code = re.sub(r"index=\d+|cuda:\d+", "", graph.orig_gm.code)
        inputs = (node.meta.get("val") for node in graph.orig_gm.graph.find_nodes(op="placeholder"))
        forms = [(x.shape, x.stride(), x.dtype) for x in inputs if isinstance(x, torch.Tensor)]
        graph.identity_digest = variant_of(code, forms, torch.backends.cuda.matmul.fp32_precision)
    return str(graph.identity_digest[:32])
