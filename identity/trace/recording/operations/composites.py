"""The few operations that take another path, and so give other bits, when any mode is watching.

Each is run whole with our mode off, and is recorded as one operation.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from identity.torch_internals import dispatch, reading
from identity.torch_internals.dispatch import Mode
from identity.trace.model import Source
from identity.trace.recording.operations import calls
from identity.trace.recording.operations.recorder import Recorder


def _broadcasts_a_batch(first: Any, second: Any) -> bool:
    return bool(first.dim() == second.dim() == 3 and (first.size(0) == 1) != (second.size(0) == 1))


def _always(*arguments: Any, **keywords: Any) -> bool:
    return True


_FORWARD: dict[str, Callable[..., bool]] = {
    "matmul": _broadcasts_a_batch,
    "linalg_svdvals": _always,
    "linalg_eigvalsh": _always,
    "linalg_eigvals": _always,
}
BACKWARD = {"aten.prod", "aten.cumprod", "aten.masked_fill", "aten.masked_fill_"}


class Composites:
    def __init__(self, recorder: Recorder, mode: Mode) -> None:
        self._recorder, self._mode = recorder, mode
        self.waiting: list[tuple[str, Any]] = []
        self._was_watching = False

    def attach(self, undo: ExitStack) -> None:
        for name, applies in _FORWARD.items():
            dispatch.intercept()(undo, name, partial(self._forward, applies))

    def _forward(
        self, applies: Callable[..., bool], operator: Any, whole: Any, *given: Any, **named: Any
    ) -> Any:
        run, known = partial(whole, *given, **named), calls.describe(operator)
        is_plain = all(map(reading.is_plain(), calls.tensors_of(given)))
        if not (
            is_plain and applies(*given, **named) and self._recorder.is_on and self._mode.is_on()
        ):
            return run()
        with self._mode.off():
            return self._recorder.record(known.call(run, given, named))

    def after(self, operator: calls.Operator, result: Any) -> None:
        """The result has no node until autograd has had it back."""
        if str(operator.operator).endswith(".Scalar") or not torch.is_grad_enabled():
            return
        self.waiting.append((operator.name, result))

    def before_next(self) -> None:
        while self.waiting:
            name, result = self.waiting.pop()
            if node := result.grad_fn:
                node.register_prehook(self._hide)
                node.register_hook(partial(self._show, f"{name} backward"))

    def _hide(self, gradients: Any) -> None:
        self._was_watching = self._recorder.is_on and self._mode.is_on()
        if self._was_watching:
            self._mode.turn(False)

    def _show(self, name: str, results: Any, gradients: Any) -> None:
        if self._was_watching:
            read = calls.tensors_of(gradients)
            call = calls.Call(name, Source.DISPATCHER, lambda: tuple(results), "", read, ())
            self._recorder.record(call)
            self._mode.turn(True)
