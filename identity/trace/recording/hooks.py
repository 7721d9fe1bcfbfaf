"""Where the tracer hears of the program: modules, optimizers, compiled functions and marks.

Dynamo may meet any of these wrappers. It inlines them, and then they only pass the call on, since
a graph break, or one more output, could change the kernels and so the bits.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from identity import torch_internals
from identity.patching import replace, wrap
from identity.torch_internals import compiled, reading
from identity.trace import marks
from identity.trace.model import End
from identity.trace.plan import Plan
from identity.trace.recording import models
from identity.trace.recording.operations.places import ModuleCall
from identity.trace.recording.tracer import Tracer
from identity.trace.recording.writer import Writer

Function = Callable[..., Any]


class _Inlined:
    """Dynamo repeats an assignment after its graph has run, so this tells what the graph did."""

    optimizer: Any = None
    has_step = has_note = False


_inlined = _Inlined()


def attach(plan: Plan, writer: Writer, undo: ExitStack) -> None:
    with reading.unobserved()():
        hooks = _Hooks(Tracer(plan, writer, undo), writer)
    optimizer = torch.optim.Optimizer
    replace(undo, torch.nn.Module, "__call__", hooks.module_call(torch.nn.Module.__call__))
    for name in "__init__", "__setstate__":
        wrap(undo, optimizer, name, functools.partial(hooks.optimizer_made, undo))
    wrap(undo, torch, "compile", hooks.compile)
    wrap(undo, torch.nn.Module, "state_dict", hooks.state_dict)
    replace(undo, torch.amp.GradScaler, "step", hooks.scaler_step(torch.amp.GradScaler.step))
    marks.listener = hooks
    for function in _Hooks.tell, _Hooks.enter, _Hooks.leave, _Hooks.after_compiled_code:
        torch_internals.hide_from_dynamo()(function)
    for mark in _Hooks.step, _Hooks.note, marks.step, marks.note:
        compiled.pass_through()(mark)
    hooks.settle()


class _Hooks:
    def __init__(self, tracer: Tracer, writer: Writer) -> None:
        self._tracer, self._writer = tracer, writer
        self._is_stepping = self._has_stepped = False
        self._steps: set[Function] = set()

    def tell(self, method: Function, *arguments: Any) -> Any:
        if not self._writer.is_open:
            return None
        try:
            with reading.unobserved()():
                return method(*arguments)
        except Exception as error:
            return self._writer.excuse(error)
        finally:
            self.settle()

    def settle(self) -> None:
        if self._tracer.watcher and self._tracer.threads.is_owner():
            self._tracer.watcher.follow_this_thread()

    def enter(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return self.tell(self._enter, callee, arguments, keywords)

    def _enter(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(callee, torch.nn.Module):
            owner, modules = models.class_of(callee), [callee]
        else:
            owner = getattr(callee, "__name__", type(callee).__name__)
            modules = models.used_by(callee, [*arguments, *keywords.values()])
            if modules and getattr(callee, "__self__", None) is modules[-1]:
                owner = models.class_of(modules[-1])
        is_single = len(arguments) == 1 and not keywords
        inputs = (
            arguments[0] if is_single else {str(n): a for n, a in enumerate(arguments)} | keywords
        )
        if call := self._tracer.entering(owner, modules, inputs):
            self._tracer.threads.inside.add(get_ident())
        return call

    def leave(self, call: tuple[str, End | None], result: Any) -> None:
        self.tell(self._tracer.leaving, *call, result)
        self.after_compiled_code()

    def after_compiled_code(self) -> None:
        optimizer, _inlined.optimizer = _inlined.optimizer, None
        if (
            optimizer is not None
            and not self._is_stepping
            and self.tell(self._tracer.stepping, optimizer)
        ):
            self.tell(self._tracer.stepped, optimizer, False)
        if _inlined.has_note:
            self._writer.gap("A note in compiled code is not taken: that could change its kernels.")
        if _inlined.has_step:
            _inlined.has_step = False
            self.tell(self._tracer.mark)

    def module_call(self, original: Function) -> Function:
        callers, watcher = self._tracer.threads.inside, self._tracer.watcher

        def call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if is_dynamo_compiling() or (not watcher and get_ident() in callers):
                return original(module, *arguments, **keywords)
            outermost = None if get_ident() in callers else self.enter(module, arguments, keywords)
            inside = watcher.calls() if watcher else []
            inside.append(ModuleCall(module))
            try:
                result = original(module, *arguments, **keywords)
            finally:
                inside.pop()
                if outermost:
                    callers.discard(get_ident())
            if outermost:
                self.leave(outermost, result)
            return result

        if watcher:
            watcher.recorder.places.call_code = call.__code__
        compiled.pass_through()(call)
        return functools.wraps(original)(call)

    def compile(self, original: Function, /, *arguments: Any, **keywords: Any) -> Any:
        made, callers = original(*arguments, **keywords), self._tracer.threads.inside
        function = arguments[0] if arguments else keywords.get("model")
        if (
            is_dynamo_compiling()
            or function is None
            or made is function
            or not compiled.is_function(made)
        ):
            return made

        @functools.wraps(made)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if is_dynamo_compiling() or get_ident() in callers:
                return made(*arguments, **keywords)
            outermost = self.enter(function, arguments, keywords)
            try:
                result = made(*arguments, **keywords)
            finally:
                if outermost:
                    callers.discard(get_ident())
            if outermost:
                self.leave(outermost, result)
            return result

        compiled.pass_through()(call)
        return call

    def optimizer_made(
        self, undo: ExitStack, original: Function, optimizer: Any, /, *given: Any, **named: Any
    ) -> None:
        """Its class's `step` is wrapped, since Dynamo would trace one of PyTorch's global hooks."""
        original(optimizer, *given, **named)
        if not is_dynamo_compiling():
            self._tracer.expect_optimizer()
            if (step := type(optimizer).step) not in self._steps:
                replace(undo, type(optimizer), "step", wrapped := self.optimizer_step(step))
                self._steps.add(wrapped)

    def optimizer_step(self, original: Function) -> Function:
        tracer = self._tracer

        @functools.wraps(original)
        def step(optimizer: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if is_dynamo_compiling():
                _inlined.optimizer = optimizer
                return original(optimizer, *arguments, **keywords)
            # One optimizer may wrap another, or call the step of its base class.
            if self._is_stepping or not self.tell(tracer.stepping, optimizer):
                return original(optimizer, *arguments, **keywords)
            self._is_stepping = self._has_stepped = True
            try:
                result = original(optimizer, *arguments, **keywords)
            finally:
                self._is_stepping, _inlined.optimizer = False, None
            has_closure = (arguments[0] if arguments else keywords.get("closure")) is not None
            self.tell(tracer.stepped, optimizer, has_closure)
            return result

        compiled.pass_through()(step)
        return step

    def scaler_step(self, original: Function) -> Function:
        """A step that one run skips for an overflow must count, or its later ones would shift."""

        def step(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            if is_dynamo_compiling():
                return original(scaler, optimizer, *arguments, **keywords)
            self._has_stepped = False
            result = original(scaler, optimizer, *arguments, **keywords)
            if not self._has_stepped and self.tell(self._tracer.stepping, optimizer):
                _inlined.optimizer = None
                self.tell(self._tracer.stepped, optimizer, False)
            return result

        compiled.pass_through()(step)
        return functools.wraps(original)(step)

    def state_dict(self, original: Function, module: Any, /, *given: Any, **named: Any) -> Any:
        if not (is_dynamo_compiling() or given or named.get("destination") is not None):
            self.tell(self._tracer.saving, module)
        return original(module, *given, **named)

    def step(self) -> None:
        if is_dynamo_compiling():
            _inlined.has_step = True
        else:
            self.tell(self._tracer.mark)

    def note(self, name: str, tensor: Any) -> None:
        if is_dynamo_compiling():
            _inlined.has_note = True
        else:
            self.tell(self._tracer.note, name, tensor)
