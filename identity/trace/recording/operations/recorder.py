"""Runs an operation, and records its operands, its place and its kernels."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import torch

from identity import torch_internals
from identity.errors import CaptureError
from identity.runtime.registry import FINGERPRINT_KERNEL
from identity.trace.file import Batch, OperationRow
from identity.trace.fingerprints import tensors as fingerprints
from identity.trace.fingerprints.values import Copies, Value, replayed
from identity.trace.model import UNKNOWN, Key, Place, Role, Source, label
from identity.trace.recording import state
from identity.trace.recording.graphs import Tapes
from identity.trace.recording.models import Models
from identity.trace.recording.operations import calls, repeating
from identity.trace.recording.operations.calls import Call
from identity.trace.recording.operations.memory import Memory, Operands, plain_parts
from identity.trace.recording.operations.places import NOWHERE, Places
from identity.trace.recording.writer import Writer

if TYPE_CHECKING:
    from identity.cuda.callbacks import Listener

_BATCH = 4096  # This many are written at once, so that a long step takes no more memory.
_MOST = 500_000  # in a step; comparing more would take gigabytes
_REPEATS = 2  # Atomics may well fall in the same order twice.
_Settings = Mapping[str, str] | None
_READ, _WRITTEN = Role.READ, Role.WRITTEN  # An enum's members are slow to look up.


class Recorder:
    def __init__(
        self, writer: Writer, tapes: Tapes, models: Models, settings: state.Settings, repeat: bool
    ) -> None:
        self._writer, self._tapes, self._models = writer, tapes, models
        self._settings, self._repeats = settings, repeat
        self.places, self._memory = Places(models), Memory()
        self.is_chosen = self._is_started = False
        self._listener: Listener | None = None
        self._found = Batch()
        self._values: list[Value] = []
        self._count, self._lock = 0, threading.RLock()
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

            self._listener = Listener(self._heard, FINGERPRINT_KERNEL)
            try:
                if torch_internals.profiler_enabled()():
                    raise CaptureError("a profiler is running")
                self._listener.start()
                self._memory.sees_all_writes = True
            except CaptureError as error:
                self._writer.gap(f"Which kernels ran was not seen: {error}.")

    def _heard(self, kernel: str | None) -> None:
        if (launched := self._launched.get(threading.get_ident())) is not None:
            if kernel:
                launched.append(kernel)
            return
        self.forget_values()
        with self._writer.excusing():
            is_known = self._tapes.is_replaying or not kernel or torch_internals.is_compiling()
            if kernel and self.is_on and not is_known:
                name, place = kernel.partition(" <<<")[0], self.places.here()
                self._add((name, Source.UNSEEN, place, "", [kernel], None, ()), ())

    # Operations.

    def add_tensors(self, keys: Sequence[Key], tensors: Sequence[Any]) -> None:
        """Records a step's own tensors as reads, from which the search for a cause starts."""
        if not self._is_started:
            return
        tape = self._tapes.current()
        self._memory.set_captured(tape is not None)
        self.forget_values()
        read, ends = Operands(), [0]
        for tensor in tensors:
            self._memory.add(read, filter(fingerprints.span_of, plain_parts(tensor)), Role.READ)
            ends.append(len(read.rows))
        self._memory.take(read)
        for key, (start, end) in zip(keys, pairwise(ends), strict=True):
            what = label(key), Source.STEP, NOWHERE, "", (), None
            self._add((*what, read.rows[start:end]), read.values[start:end])

    def record(self, call: Call, place: Place | None = None) -> Any:
        """Run it, where our mode is off. Only its own exceptions get out."""
        launched = self._launched[thread := threading.get_ident()] = []
        operands = Operands()
        try:
            try:
                place, random = place or self.places.here(), self._before(call, operands)
            except Exception as error:
                self._writer.excuse(error)
                return call.run()
            launched.clear()
            result = call.run()
            try:
                self._after(call, operands, result, (place, launched.copy(), random))
            except Exception as error:
                self._writer.excuse(error)
            return result
        finally:
            self._launched.pop(thread, None)

    def _before(self, call: Call, operands: Operands) -> int | None:
        """Gives the state of the generator that it draws from."""
        if self._listener is None:
            self._listen()
        self._memory.set_captured(is_captured := self._tapes.current() is not None)
        self._memory.add(operands, call.read, _READ)
        if call.perhaps_read:
            self._memory.add(operands, call.perhaps_read, Role.READ, is_readable=False)
        if call.written:  # Otherwise its inputs can wait for the launch that reads its outputs.
            self._memory.take(operands)
        if self._repeats and repeating.can_repeat(call, is_captured):
            self._repeat(call, operands, is_captured)
        if not call.generator:
            return None
        # Each replay of a capture has a state of its own.
        return UNKNOWN if is_captured else state.state_of(call.generator)

    def _after(
        self, call: Call, operands: Operands, result: Any, seen: tuple[Place, list[str], int | None]
    ) -> None:
        (place, launched, random), memory = seen, self._memory
        made, scratch = _results(call, result)
        if call.written:
            memory.add(operands, call.written, _WRITTEN, is_readable=not call.is_late)
        is_readable = call.role is _WRITTEN and not call.is_late
        memory.add(operands, made, call.role, is_readable=is_readable, are_new=True)
        if scratch:
            memory.add(operands, scratch, Role.UNDEFINED, is_readable=False, are_new=True)
        memory.take(operands)
        if operands.rows:
            kernels = self._kernels(call, made, launched)
            row = call.name, call.source, place, call.arguments, kernels, random, operands.rows
            self._add(row, operands.values, self._settings.now())

    def _repeat(self, call: Call, operands: Operands, is_captured: bool) -> None:
        again = Operands()
        generators = [] if is_captured else state.generators_with(call.generator)
        try:
            for _ in range(_REPEATS):
                with repeating.undone(call.written, generators):
                    made, _ = _results(call, call.run())
                    self._memory.add(again, [*call.written, *made], Role.REPEATED)
                    self._memory.take(again)
        except torch.OutOfMemoryError:
            self._writer.gap(f"There was not the memory to run {call.name} again.")
            return
        except Exception:  # The run that counts will raise this for the program.
            return
        operands.rows += again.rows
        operands.values += again.values

    def _kernels(
        self, call: Call, made: list[Any], launched: Sequence[str]
    ) -> Sequence[str] | None:
        if call.code:  # An autotuner's trials come before the launch that counts.
            return [" ".join([*launched[-1:], call.code()])]
        if launched:
            return launched
        tensors = chain(call.read, call.written, made)
        if not any(tensor.is_cuda for tensor in tensors):
            return [state.cpu_kernels()]
        return [] if self._memory.sees_all_writes else None

    def _add(self, row: OperationRow, values: Sequence[Value], settings: _Settings = None) -> None:
        if tape := self._tapes.current():
            tape.add(partial(self._replay, row, values, settings))
        elif self.is_chosen:
            self._count += 1
            if self._count > _MOST:
                self._writer.gap(f"Only the first {_MOST} operations of a step are traced.")
                return
            with self._lock:
                self._found.add(row, settings)
                self._values += values
            if len(self._found) >= _BATCH:
                self.flush()

    def _replay(
        self, row: OperationRow, values: Sequence[Value], settings: _Settings, copies: Copies
    ) -> None:
        if self.is_chosen:
            *what, random, operands = row
            if random is not None:
                random = state.state_of(torch.cuda.default_generators[torch.cuda.current_device()])
            self._add(
                (*what, random, operands), [replayed(value, copies) for value in values], settings
            )

    def flush(self) -> None:
        with self._lock:
            found, values, self._found, self._values = self._found, self._values, Batch(), []
        if found:
            self._writer.operations(found, values)
            self._writer.flush()


def _results(call: Call, result: Any) -> tuple[list[Any], list[Any]]:
    """The results that are not among its arguments, and those that are only scratch space."""
    scratch = ()
    if call.scratch is not None and isinstance(result, tuple):
        result, scratch = result[: call.scratch], result[call.scratch :]
    made = [result] if type(result) is torch.Tensor else calls.tensors_of(result)
    if call.written:
        written = set(map(id, call.written))
        made = [tensor for tensor in made if id(tensor) not in written]
    return made, calls.tensors_of(scratch) if scratch else []
