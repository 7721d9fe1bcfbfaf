"""Records each operation of the chosen steps, and of every capture, whose replays may be in one."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from identity import torch_internals
from identity.errors import CaptureError
from identity.patching import wrap
from identity.runtime.registry import FINGERPRINT_KERNEL
from identity.torch_internals import dispatch
from identity.trace.fingerprints.values import Copies, replayed
from identity.trace.model import UNKNOWN, Key, Operand, Operation, Place, Role, Source, label
from identity.trace.plan import Plan
from identity.trace.recording import calls, composites, kernels, repeating, state
from identity.trace.recording.calls import Call
from identity.trace.recording.graphs import Tapes
from identity.trace.recording.memory import Memory, Storage, Use, plain_parts
from identity.trace.recording.models import Models
from identity.trace.recording.places import Places
from identity.trace.recording.writer import Writer, values_of, with_values

_BATCH = 4096  # This many are written at once, so that a long step takes no more memory.
_MOST = 500_000  # in a step; comparing more would take gigabytes
_REPEATS = 2  # Atomics may well fall in the same order twice.


class Operations:
    def __init__(
        self, plan: Plan, writer: Writer, tapes: Tapes, models: Models, settings: state.Settings
    ) -> None:
        self._plan, self._writer, self._tapes = plan, writer, tapes
        self._models, self._settings = models, settings
        self.places, self.mode = Places(models), dispatch.Mode(self._dispatch)
        self._memory = Memory()
        self._is_chosen = self._is_on = self._was_captured = False
        self._while_on = ExitStack()
        self._is_listening = False
        self._found: list[Operation] = []
        self._count = 0
        self._launched: dict[int, list[str]] = {}  # by each thread that is inside an operation
        self._composites = composites.Composites(self)

    def attach(self, undo: ExitStack) -> None:
        def left(original: Any, /, *arguments: Any) -> None:
            original(*arguments)
            # Leaving has put the thread's dispatch keys back, whatever the modes now are.
            if not torch.compiler.is_dynamo_compiling():
                self.mode.turn(self.mode.is_on())

        kernels.attach(self, self._writer, undo)
        wrap(undo, torch.inference_mode, "__exit__", left)
        torch_internals.hide_from_dynamo()(torch.inference_mode.__exit__)
        self._tapes.on_change, self._tapes.on_replay = self._update, self._memory.forget_values
        self._tapes.settle = self.follow_this_thread
        undo.callback(self.switch, False)

    # Turning on and off.

    def switch(self, is_chosen: bool) -> None:
        self._is_chosen, self._count = is_chosen, 0
        if is_chosen or self._is_on:
            self._memory.clear()
            self._update()

    def _update(self) -> None:
        self._memory.forget_values()
        was_on, self._is_on = self._is_on, self._is_chosen or self._tapes.is_capturing
        if self._is_on:
            self.rename()
            if torch.cuda.is_initialized():
                self._listen()
        if self._is_on and not was_on:
            self._composites.attach(self._while_on)
        elif was_on and not self._is_on:
            self._while_on.close()
            self._is_listening = self._memory.sees_all_writes = False
            self.places.clear()

    def follow_this_thread(self) -> None:
        """A thread has its own modes. Autograd's threads copy those of the one that calls them."""
        is_wanted = self._is_on and self._writer.is_open
        if is_wanted != self.mode.is_on() and not self.is_inside() and not _is_elsewhere():
            self.mode.turn(is_wanted)

    def _listen(self) -> None:
        if not self._is_listening:
            from identity.cuda.callbacks import Listener

            self._is_listening, listener = True, Listener(self._heard)
            try:
                if torch_internals.profiler_enabled()():
                    raise CaptureError("a profiler is running")
                self._while_on.callback(listener.stop)
                listener.start()
                self._memory.sees_all_writes = True
            except CaptureError as error:
                self._writer.gap(f"Which kernels ran was not seen: {error}.")

    def rename(self) -> None:
        if self._is_on:
            for key, tensor in self._models.state():
                self._memory.name(tensor, key.name)

    def is_inside(self) -> bool:
        return threading.get_ident() in self._launched

    def is_watching(self) -> bool:
        return self._is_on and self._writer.is_open and self.mode.is_on()

    # What is heard.

    def _heard(self, kernel: str | None) -> None:
        if kernel and kernel.startswith(FINGERPRINT_KERNEL):
            return
        if (launched := self._launched.get(threading.get_ident())) is not None:
            if kernel:
                launched.append(kernel)
            return
        self._memory.forget_values()
        with self._writer.excusing():
            if kernel and not torch_internals.is_compiling():
                name, place = kernel.partition(" <<<")[0], self.places.here()
                self._add(Operation(name, Source.UNSEEN, place, "", [kernel], _NONE, None, ()))

    def _dispatch(
        self, operator: Any, types: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        run = partial(operator, *arguments, **keywords)
        if not (self._is_on and self._writer.is_open) or dispatch.is_rehearsal()():
            return run()
        if any(each is not torch.Tensor and each is not torch.nn.Parameter for each in types):
            return NotImplemented  # The subclass comes back to us with its plain tensors.
        call = None
        with self._writer.excusing():
            self._composites.before_next()
            if known := calls.describe(operator):
                call = calls.of_operator(known, run, arguments, keywords)
            else:
                self.places.passing()
        result = self.record(call) if call else run()
        self._composites.after(operator, result)
        return result

    def add_tensors(self, keys: Sequence[Key], tensors: Sequence[Any]) -> None:
        """The search for a cause starts from these."""
        if self._is_on:
            self._notice_captures()
            for key, tensor in zip(keys, tensors, strict=True):
                uses = [(part, Role.READ, True) for part in plain_parts(tensor)]
                read = self._memory.operands(uses, afresh=True)
                self._add(Operation(label(key), Source.STEP, Place(), "", (), _NONE, None, read))

    # Recording.

    def record(self, call: Call, place: Place | None = None) -> Any:
        """Run it, with our mode off. Only its own exceptions get out."""
        launched: list[str] = []
        operation = None
        with self._inside(launched):
            with self._writer.excusing():
                operation = self._before(call, place or self.places.here())
            launched.clear()
            result = call.run()
            if operation:
                with self._writer.excusing():
                    self._after(call, operation, result, list(launched))
        return result

    @contextlib.contextmanager
    def _inside(self, launched: list[str]) -> Iterator[None]:
        self._launched[thread := threading.get_ident()] = launched
        try:
            yield
        finally:
            self._launched.pop(thread, None)

    def _notice_captures(self) -> bool:
        """A value that a graph takes is of no use outside it, nor one from outside within."""
        is_captured = self._tapes.current() is not None
        if is_captured != self._was_captured:
            self._was_captured = is_captured
            self._memory.forget_values()
        return is_captured

    def _before(self, call: Call, place: Place) -> Operation:
        if not self._is_listening and torch.cuda.is_initialized():
            self._listen()
        is_captured = self._notice_captures()
        # A replay reads the host's memory later, when we are not there to see it.
        uses = [(t, Role.READ, not (is_captured and t.is_cpu and t.dim())) for t in call.read]
        uses += [(tensor, Role.READ, False) for tensor in call.perhaps_read]
        operands = self._memory.operands(uses)
        random = None
        if call.generator:  # Each replay draws anew, and has a state of its own.
            random = UNKNOWN if is_captured else state.state_of(call.generator)
        if self._plan.repeat and repeating.can_repeat(call, is_captured):
            operands += self._repeat(call, is_captured)
        settings = self._settings.now()
        return Operation(
            call.name, call.source, place, call.arguments, (), settings, random, operands
        )

    def _repeat(self, call: Call, is_captured: bool) -> list[Operand]:
        found = []
        generators = [] if is_captured else state.generators_with(call.generator)
        try:
            for _ in range(_REPEATS):
                with repeating.undone(call.written, generators):
                    uses = _results(call, call.run())
                    again = [
                        (t, Role.REPEATED, True) for t, role, _ in uses if role == Role.WRITTEN
                    ]
                    found += self._memory.operands([*_written(call, Role.REPEATED), *again])
        except torch.OutOfMemoryError:
            self._writer.gap(f"There was not the memory to run {call.name} again.")
            return []
        except Exception:  # The run that counts will raise this for the program.
            return []
        return found

    def _after(self, call: Call, operation: Operation, result: Any, launched: list[str]) -> None:
        operands, storages = list(operation.operands), []
        for uses, are_results in (
            (_written(call, Role.WRITTEN), False),
            (_results(call, result), True),
        ):
            if uses:
                operands += self._memory.operands(uses, are_results=are_results)
                storages += self._memory.written
        if not operands:
            return
        ran: list[str] | None = launched
        if call.code:  # An autotuner's trials come before the launch that counts.
            ran = [" ".join([*launched[-1:], call.code()])]
        elif not launched and not self._memory.sees_all_writes and _is_on_gpu(call, result):
            ran = None
        elif not launched and not _is_on_gpu(call, result):
            ran = [state.cpu_kernels()]
        self._add(operation._replace(kernels=ran, operands=operands), storages)

    def _add(self, operation: Operation, written: Sequence[Storage] = ()) -> None:
        if tape := self._tapes.current():
            tape.add(partial(self._replay, operation, written))
        elif self._is_chosen:
            self._count += 1
            if self._count <= _MOST:
                self._found.append(operation)
            else:
                self._writer.gap(f"Only the first {_MOST} operations of a step are traced.")
            if len(self._found) >= _BATCH:
                self.flush()

    def _replay(self, operation: Operation, written: Sequence[Storage], copies: Copies) -> None:
        if self._is_chosen:
            self._memory.replayed(written)
            if operation.random is not None:
                operation = operation._replace(
                    random=state.state_of(state.generators_with(None)[-1])
                )
            values = (replayed(value, copies) for value in values_of([operation]))
            self._add(*with_values([operation], values))

    def flush(self) -> None:
        if self._found:
            found, self._found = self._found, []
            self._writer.operations(found)


_NONE: dict[str, str] = {}


def _is_elsewhere() -> bool:
    """The engine and the compiler put the thread's modes back as they found them."""
    return dispatch.autograd().task() != -1 or dispatch.is_rehearsal()()


def _written(call: Call, role: Role) -> list[Use]:
    return [(tensor, role, not call.is_late) for tensor in call.written]


def _results(call: Call, result: Any) -> list[Use]:
    """Without those that are arguments."""
    uses = []
    for at, part in enumerate(result if isinstance(result, tuple) else [result]):
        role = Role.UNDEFINED if call.scratch is not None and at >= call.scratch else call.role
        for tensor in calls.tensors_of(part):
            if not any(tensor is each for each in call.written):
                uses.append((tensor, role, role == Role.WRITTEN and not call.is_late))
    return uses


def _is_on_gpu(call: Call, result: Any) -> bool:
    return any(tensor.is_cuda for tensor in (*call.read, *call.written, *calls.tensors_of(result)))
