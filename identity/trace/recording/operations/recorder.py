"""Runs an operation, and records its operands, its place and its kernels."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from identity import torch_internals
from identity.errors import CaptureError
from identity.runtime.registry import FINGERPRINT_KERNEL
from identity.trace.fingerprints.values import Copies, replayed
from identity.trace.model import UNKNOWN, Key, Operand, Operation, Place, Role, Source, label
from identity.trace.recording import state
from identity.trace.recording.graphs import Tapes
from identity.trace.recording.models import Models
from identity.trace.recording.operations import calls, repeating
from identity.trace.recording.operations.calls import Call
from identity.trace.recording.operations.memory import Memory, Storage, Use, plain_parts
from identity.trace.recording.operations.places import Places
from identity.trace.recording.writer import Writer, values_of, with_values

if TYPE_CHECKING:
    from identity.cuda.callbacks import Listener

_BATCH = 4096  # This many are written at once, so that a long step takes no more memory.
_MOST = 500_000  # in a step; comparing more would take gigabytes
_REPEATS = 2  # Atomics may well fall in the same order twice.
_NO_SETTINGS: dict[str, str] = {}


class Recorder:
    def __init__(
        self, writer: Writer, tapes: Tapes, models: Models, settings: state.Settings, repeat: bool
    ) -> None:
        self._writer, self._tapes, self._models = writer, tapes, models
        self._settings, self._repeats = settings, repeat
        self.places, self._memory = Places(models), Memory()
        self.is_chosen = self._is_started = self._was_captured = False
        self._listener: Listener | None = None
        self._found: list[Operation] = []
        self._count = 0
        self._launched: dict[int, list[str]] = {}  # by each thread that is inside an operation

    # Starting and stopping.

    @property
    def is_on(self) -> bool:
        return self._is_started and self._writer.is_open

    def is_inside(self) -> bool:
        return threading.get_ident() in self._launched

    def begin_step(self, is_chosen: bool) -> None:
        self.is_chosen, self._count = is_chosen, 0
        if is_chosen:
            self._memory.clear()

    def start(self) -> None:
        self._is_started = True
        self.forget_values()
        self.rename()
        self._listen()

    def stop(self) -> None:
        self._is_started = self._memory.sees_all_writes = False
        self.places.clear()
        if listener := self._listener:
            self._listener = None
            listener.stop()

    def forget_values(self) -> None:
        self._memory.forget_values()

    def rename(self) -> None:
        for key, tensor in self._models.state() if self._is_started else ():
            self._memory.name(tensor, key.name)

    # Launches.

    def _listen(self) -> None:
        if self._listener is None and torch.cuda.is_initialized():
            from identity.cuda.callbacks import Listener

            self._listener = Listener(self._heard)
            try:
                if torch_internals.profiler_enabled()():
                    raise CaptureError("a profiler is running")
                self._listener.start()
                self._memory.sees_all_writes = True
            except CaptureError as error:
                self._writer.gap(f"Which kernels ran was not seen: {error}.")

    def _heard(self, kernel: str | None) -> None:
        if kernel and kernel.startswith(FINGERPRINT_KERNEL):
            return
        if (launched := self._launched.get(threading.get_ident())) is not None:
            if kernel:
                launched.append(kernel)
            return
        self.forget_values()
        with self._writer.excusing():
            if kernel and self.is_on and not torch_internals.is_compiling():
                name, place = kernel.partition(" <<<")[0], self.places.here()
                self._add(
                    Operation(name, Source.UNSEEN, place, "", [kernel], _NO_SETTINGS, None, ())
                )

    # Operations.

    def add_tensors(self, keys: Sequence[Key], tensors: Sequence[Any]) -> None:
        """The search for a cause starts from these."""
        if not self._is_started:
            return
        self._notice_captures()
        for key, tensor in zip(keys, tensors, strict=True):
            uses = [(part, Role.READ, True) for part in plain_parts(tensor)]
            read = self._memory.operands(uses, afresh=True)
            self._add(Operation(label(key), Source.STEP, Place(), "", (), _NO_SETTINGS, None, read))

    def record(self, call: Call, place: Place | None = None) -> Any:
        """Run it, where our mode is off. Only its own exceptions get out."""
        launched = self._launched[thread := threading.get_ident()] = []
        try:
            operation = None
            with self._writer.excusing():
                operation = self._before(call, place or self.places.here())
            launched.clear()
            result = call.run()
            if operation:
                with self._writer.excusing():
                    self._after(call, operation, result, launched.copy())
            return result
        finally:
            self._launched.pop(thread, None)

    def _notice_captures(self) -> bool:
        """A value that a graph takes is of no use outside it, nor one from outside within."""
        is_captured = self._tapes.current() is not None
        if is_captured != self._was_captured:
            self._was_captured = is_captured
            self.forget_values()
        return is_captured

    def _before(self, call: Call, place: Place) -> Operation:
        self._listen()
        is_captured = self._notice_captures()
        # A replay reads the host's memory later, when we are not there to see it.
        uses = [(t, Role.READ, not (is_captured and t.is_cpu and t.dim())) for t in call.read]
        uses += [(tensor, Role.READ, False) for tensor in call.perhaps_read]
        operands = self._memory.operands(uses)
        random = None
        if call.generator:  # Each replay draws anew, and has a state of its own.
            random = UNKNOWN if is_captured else state.state_of(call.generator)
        if self._repeats and repeating.can_repeat(call, is_captured):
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
                    made = [t for t, role, _ in _results(call, call.run()) if role == Role.WRITTEN]
                    uses = [(tensor, Role.REPEATED, True) for tensor in (*call.written, *made)]
                    found += self._memory.operands(uses)
        except torch.OutOfMemoryError:
            self._writer.gap(f"There was not the memory to run {call.name} again.")
            return []
        except Exception:  # The run that counts will raise this for the program.
            return []
        return found

    def _after(self, call: Call, operation: Operation, result: Any, launched: list[str]) -> None:
        operands, storages = list(operation.operands), list[Storage]()
        if call.written:
            uses = [(tensor, Role.WRITTEN, not call.is_late) for tensor in call.written]
            operands += self._memory.operands(uses, written=storages)
        if uses := _results(call, result):
            operands += self._memory.operands(uses, written=storages, are_new=True)
        if operands:
            kernels = self._kernels(call, result, launched)
            self._add(operation._replace(kernels=kernels, operands=operands), storages)

    def _kernels(self, call: Call, result: Any, launched: list[str]) -> list[str] | None:
        if call.code:  # An autotuner's trials come before the launch that counts.
            return [" ".join([*launched[-1:], call.code()])]
        if launched:
            return launched
        if not any(each.is_cuda for each in (*call.read, *call.written, *calls.tensors_of(result))):
            return [state.cpu_kernels()]
        return [] if self._memory.sees_all_writes else None

    def _add(self, operation: Operation, written: Sequence[Storage] = ()) -> None:
        if tape := self._tapes.current():
            tape.add(partial(self._replay, operation, written))
        elif self.is_chosen:
            self._count += 1
            if self._count <= _MOST:
                self._found.append(operation)
            else:
                self._writer.gap(f"Only the first {_MOST} operations of a step are traced.")
            if len(self._found) >= _BATCH:
                self.flush()

    def _replay(self, operation: Operation, written: Sequence[Storage], copies: Copies) -> None:
        if self.is_chosen:
            self._memory.replayed(written)
            if operation.random is not None:
                generator = torch.cuda.default_generators[torch.cuda.current_device()]
                operation = operation._replace(random=state.state_of(generator))
            values = (replayed(value, copies) for value in values_of([operation]))
            self._add(next(with_values([operation], values)))

    def flush(self) -> None:
        if self._found:
            found, self._found = self._found, []
            self._writer.operations(found)
            self._writer.flush()


def _results(call: Call, result: Any) -> list[Use]:
    """Without those that are arguments."""
    uses = []
    for at, part in enumerate(result if isinstance(result, tuple) else [result]):
        role = Role.UNDEFINED if call.scratch is not None and at >= call.scratch else call.role
        for tensor in calls.tensors_of(part):
            if not any(tensor is each for each in call.written):
                uses.append((tensor, role, role == Role.WRITTEN and not call.is_late))
    return uses
