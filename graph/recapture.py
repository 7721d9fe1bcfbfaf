"""A PyTorch step function that runs as a graph, and is captured again when that goes stale."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from identity import torch_internals
from identity.errors import CaptureError, InputError, warn
from identity.graph.guard import values
from identity.graph.torch import Graph, calls, capture
from identity.graph.torch.schedule import Schedule, Turn

log = logging.getLogger("identity.graph")

_ORDER = "order"


class Graphed:
    """Each call is exactly one step: eager while it warms up, and a replay from then on.

    Tensor arguments are copied into the graph's inputs and its outputs are cloned, so it is
    called just as `step` is. When the graph is stale, or the arguments differ in anything but
    the contents of tensors, it logs why, warms up and captures again. After `max_recaptures`
    within `window` calls it warns, and runs eagerly until the window has moved on.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        watch: object = None,
        warmup: int = 3,
        max_recaptures: int = 8,
        window: int = 1000,
        **keywords: Any,
    ) -> None:
        # Without a warm-up, an optimizer would create its state anew in every replay.
        if warmup < 1 or window < 1 or max_recaptures < 0:
            raise InputError("warmup and window must be at least 1, and max_recaptures at least 0")
        self._step = step
        self._stream = keywords.pop("stream", None)
        self._keywords = {"watch": watch, **keywords}
        self._schedule = Schedule(warmup, max_recaptures, window)
        self._conditions: dict[str, object] = {}
        self._inputs: list[Any] = []
        self._written: list[int] = []
        self._outputs: Any = None
        self.graph: Graph | None = None
        self.calls = self.captures = 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.calls += 1
        flatten = torch_internals.pytree().tree_flatten_with_path
        paths, structure = flatten((arguments, keywords), _is_empty)
        leaves = [leaf for _, leaf in paths]
        conditions = _conditions(paths)
        if self.graph and (reason := self._why_stale(self.graph, conditions)):
            log.warning("capturing %s again: %s", _name(self._step), reason)
            self.graph, self._outputs, self._inputs = None, None, []
            self._schedule.went_stale()
        if self.graph is None:
            if conditions != self._conditions:
                self._conditions = conditions
                self._schedule.arguments_changed()
            self._stream = self._stream or calls.new_stream()
            turn = self._schedule.turn(self.calls, captured_before=self.captures > 0)
            if turn is Turn.OVER_BUDGET:
                self._warn_over_budget()
            if turn is not Turn.CAPTURE:
                # Libraries set themselves up once for each stream, so this is the capture's.
                with calls.forked_to(self._stream):
                    return self._step(*arguments, **keywords)
            self._capture(leaves, structure)
        assert self.graph
        return self._replay(self.graph, leaves)

    def _why_stale(self, graph: Graph, conditions: dict[str, object]) -> str | None:
        if conditions != self._conditions:
            before = self._conditions
            names = [
                n for n in {**before, **conditions} if before.get(n, ...) != conditions.get(n, ...)
            ]
            if (name := next((n for n in names if n != _ORDER), None)) is None:
                return "the arguments are in another order"
            return (
                f"{name}: {values.transition(before.get(name), conditions.get(name), width=None)}"
            )
        changes = graph.changes()
        if len(changes) > 1:
            return f"{changes[0]} (and {len(changes) - 1} more)"
        return str(changes[0]) if changes else None

    def _warn_over_budget(self) -> None:
        warn(
            f"{_name(self._step)} went stale more than {self._schedule.limit} times within "
            f"{self._schedule.window} calls, so it runs eagerly for now; the identity.graph log "
            "says why",
            once=("recapture", id(self)),
        )

    def _capture(self, leaves: list[Any], structure: Any) -> None:
        # Tensors made in inference mode count no writes, and cannot be written outside it.
        with torch.inference_mode(False):
            inputs = [leaf.clone() if _on_gpu(leaf) else leaf for leaf in leaves]
        writes = torch_internals.tensors().writes
        before = {at: writes(leaf) for at, leaf in enumerate(inputs) if _on_gpu(leaf)}
        arguments, keywords = torch_internals.pytree().tree_unflatten(inputs, structure)
        with capture(stream=self._stream, **self._keywords) as graph:
            outputs = self._step(*arguments, **keywords)
        if changes := graph.changes():
            raise CaptureError(
                f"{_name(self._step)} makes its own graph stale: {changes[0]}. "
                "Have it update its state in place, with copy_()"
            )
        self._written = [at for at, count in before.items() if writes(inputs[at]) != count]
        self.graph, self._inputs, self._outputs = graph, inputs, outputs
        self.captures += 1

    def _replay(self, graph: Graph, leaves: list[Any]) -> Any:
        with torch.no_grad():
            for static, leaf in zip(self._inputs, leaves, strict=True):
                if _on_gpu(leaf):
                    static.copy_(leaf)
            super(Graph, graph).replay()  # The graph was checked a moment ago.
            for at in self._written:
                leaves[at].copy_(self._inputs[at])
            return torch_internals.pytree().tree_map_only(torch.Tensor, torch.clone, self._outputs)


def _is_empty(node: Any) -> bool:
    """An empty container counts as a leaf, or nothing would show that it was passed."""
    return isinstance(node, list | tuple | dict) and not node


def _on_gpu(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.device.type == calls.DEVICE


def _conditions(paths: list[tuple[Any, Any]]) -> dict[str, object]:
    """Everything about a call that a capture bakes in."""
    conditions: dict[str, object] = {
        "grad mode": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda"),
    }
    for path, leaf in paths:
        if not path[1:]:  # This is the empty tuple of arguments, or the empty dict of keywords.
            continue
        name = f"argument {torch_internals.pytree().keystr(path[1:])}"
        if not isinstance(leaf, torch.Tensor):
            conditions.update(values.describe(name, leaf))
        elif not _on_gpu(leaf) or leaf.requires_grad:
            raise InputError(
                f"{name} must be on the GPU and not require a gradient, since the graph gets a copy"
            )
        else:
            conditions[name] = tuple(leaf.shape), leaf.stride(), leaf.dtype, leaf.device
    # Leaves are matched with the graph's inputs by position, so the order of keywords counts.
    return conditions | {_ORDER: list(conditions)}


def _name(step: Callable[..., Any]) -> str:
    return getattr(step, "__name__", type(step).__name__)
