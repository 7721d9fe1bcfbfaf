"""Divides a program into steps, and takes the tensors of each."""

import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from identity.torch_internals import dispatch, reading
from identity.trace import file
from identity.trace.fingerprints import tensors as fingerprints
from identity.trace.fingerprints.values import Copies, Value, replayed
from identity.trace.model import End, Key, Kind, Row, label
from identity.trace.plan import Plan
from identity.trace.recording import contents, models, state
from identity.trace.recording.graphs import Tapes
from identity.trace.recording.models import Named
from identity.trace.recording.operations.recorder import Recorder
from identity.trace.recording.operations.watcher import Watcher
from identity.trace.recording.threads import Threads
from identity.trace.recording.writer import Writer


class Tracer:
    """Its methods may raise. They are called where no mode of PyTorch's is watching."""

    def __init__(self, plan: Plan, writer: Writer, undo: ExitStack) -> None:
        self._plan, self._writer = plan, writer
        self._number, self._level = 0, End(plan.level)
        self._generators, self._settings = state.Generators(), state.Settings(undo)
        self._models = models.Models(undo)
        self._options: dict[str, str] = {}
        self._lock = threading.RLock()
        self._has_optimizer = False
        self.threads = Threads(writer)
        self.tapes = Tapes(writer, undo)
        self.watcher: Watcher | None = None
        if plan.operations:
            recorder = Recorder(writer, self.tapes, self._models, self._settings, plan.repeat)
            self.watcher = Watcher(recorder, writer, self.tapes, self.threads, undo)
        writer.rank, writer.before_end = state.rank, self._exit
        self._begin()

    # Calls.

    def entering(
        self, owner: str, modules: Sequence[Any], arguments: Any
    ) -> tuple[str, End | None] | None:
        """Gives what `leaving` needs, or None if this is no call to record."""
        if not _is_real() or dispatch.autograd().task() != -1:  # A checkpoint is run again.
            return None
        first = next((each for module in modules for each in module.parameters()), None)
        if not self.threads.admits(first is not None):
            return None
        for module in modules:
            self._meet(initial := self._models.add(module))
            if initial and state.rank() is not None:
                self._follow_local_gradients(initial)
        end: End | None = End.CALL if first is None else End.MODEL
        is_training = self._has_optimizer or (first is not None and _has_gradient(first))
        if is_training and not torch.is_grad_enabled():
            owner += " without gradients"  # Logging often makes such calls.
            end = end if self._has_optimizer else None
        elif first is not None:
            self._rise(End.OPTIMIZER if self._has_optimizer else End.MODEL)
            self._options = {**self._options, f"{owner}.training": str(modules[0].training)}
        self._settings.observe(state.of_call(self._settings.now()))
        self._take(_named(Kind.INPUT, owner, arguments))
        return owner, end

    def leaving(self, owner: str, end: End | None, result: Any) -> None:
        self._settings.observe(state.of_call(self._settings.now()))
        self._take(outputs := _named(Kind.OUTPUT, owner, result))
        if not outputs and result is not None:
            self._writer.gap(f"The output of {owner} has no tensor that could be found.")
        if end is not None:
            self.end(end)

    def saving(self, module: Any) -> None:
        """A model may change after its last step, and be gone when the program ends."""
        if _is_real() and self.threads.is_owner() and not self.threads.inside:
            self._take(
                [pair for pair in self._models.saved(module) if fingerprints.span_of(pair[1])]
            )

    def _meet(self, initial: Named) -> None:
        self._take(initial)
        if initial and self.watcher:
            self.watcher.recorder.rename()

    def _follow_local_gradients(self, initial: Named) -> None:
        """DDP averages a gradient after these hooks, so they see each rank's own."""
        for key, tensor in initial:
            if type(tensor) is torch.nn.Parameter and tensor.requires_grad:
                hook = partial(self._local_gradient, key._replace(kind=Kind.LOCAL_GRADIENT))
                tensor.register_post_accumulate_grad_hook(hook)

    def _local_gradient(self, key: Key, parameter: Any) -> None:
        if self._writer.is_open and parameter.grad is not None:
            with self._writer.excusing(), reading.unobserved()():
                self._take([(key, parameter.grad)])

    # Optimizers and marks.

    def expect_optimizer(self) -> None:
        self._has_optimizer = True
        self.threads.claim()
        if self._writer.resume_in_child():  # A fork that trains is a rank, and no mere helper.
            self._number, self._models.paths = 0, {}
            self._begin()

    def stepping(self, optimizer: Any) -> bool:
        if not _is_real():
            return False
        self.threads.claim()
        self._rise(End.OPTIMIZER)
        parameters, initial = self._models.of_optimizer(optimizer)
        self._meet(initial)
        self._options = {**self._options, **state.options_of(optimizer)}
        self._settings.observe(self._settings.now())
        self._take(_gradients(parameters))
        return True

    def stepped(self, optimizer: Any, has_closure: bool) -> None:
        parameters, initial = self._models.of_optimizer(optimizer)
        self._meet(initial)
        # Lightning and L-BFGS compute the gradients inside the step.
        self._take([*(_gradients(parameters) if has_closure else ()), *parameters])
        self.end(End.OPTIMIZER)

    def mark(self) -> None:
        if _is_real():
            self.threads.claim()
            self.end(End.MARK)

    def note(self, name: str, value: Any) -> None:
        found = contents.noted(name, value) if _is_real() else []
        self._take([(Key(Kind.NOTE, "", path), each) for path, each in found if each is not None])
        for path in (path for path, each in found if each is None):
            self._writer.gap(f"The note {path} is no tensor, array or number, and is not compared.")

    # Steps.

    def _take(self, named: Named) -> None:
        if not named:
            return
        keys, tensors = zip(*named, strict=True)
        rows = tuple(map(Row, keys, map(fingerprints.form_of, tensors)))
        values = fingerprints.take(tensors)
        if self.watcher:
            self.watcher.recorder.add_tensors(keys, tensors)
        if tape := self.tapes.current():
            tape.add(partial(self._replay, rows, values), tensors)
        else:
            self._write(rows, values)

    def _write(self, rows: tuple[Row, ...], values: Sequence[Value]) -> None:
        if None in values:
            unread = label(rows[values.index(None)].key)
            self._writer.gap(f"This could not be read, and is not compared: {unread}.")
        self._writer.tensors(rows, values)

    def _replay(self, rows: tuple[Row, ...], values: Sequence[Value], copies: Copies) -> None:
        if not self.threads.is_in_call():  # Otherwise the graph is only a part of a model.
            self._write(rows, [replayed(value, copies) for value in values])

    def _rise(self, level: End) -> None:
        if level > self._level:
            self._level = level
            if 0 < self._number <= file.MOST_FOLDED:
                if self.watcher:
                    self.watcher.recorder.flush()
                self._writer.fold()
                self._number = 0
                self._begin()

    def end(self, end: End) -> None:
        if end < self._level:
            return
        if tape := self.tapes.current():
            tape.add(partial(self._replay_end, end, self._options))
            return
        with self._lock:
            self._rise(end)
            is_traced = self._plan.has_operations(self._number)
            rest = self._models.unstepped(None if is_traced else self._number)
            self._take([*_gradients(rest), *rest])
            self._write_step(end)
            if self._number == self._plan.last:
                self._wait_to_be_killed()
            self._number += 1
            self._begin()

    def _replay_end(self, end: End, options: Mapping[str, str], copies: Copies) -> None:
        if not self.threads.is_in_call():
            self._options = dict(options)
            self.end(end)

    def _begin(self) -> None:
        if self.watcher:
            self.watcher.begin_step(self._plan.has_operations(self._number))

    def _write_step(self, end: End) -> None:
        if self.watcher:
            self.watcher.recorder.flush()
        states = self._generators.states(), self._settings.of_step(), self._options
        self._writer.step(end, self._plan.has_operations(self._number), *states)
        self._options = {}

    def _exit(self) -> None:
        with reading.unobserved()():
            self._take(list(self._models.state()))
            self._write_step(End.EXIT)

    def _wait_to_be_killed(self) -> None:
        """Going on could overwrite a checkpoint, and would keep the GPU from the next run."""
        self._writer.flush(patience=600)
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)


def _is_real() -> bool:
    return not dispatch.is_rehearsal()() and torch.utils.data.get_worker_info() is None


def _named(kind: Kind, owner: str, value: Any) -> Named:
    return [(Key(kind, owner, name), tensor) for name, tensor in contents.tensors_in(value)]


def _gradients(parameters: Named) -> Named:
    return [
        (Key(Kind.GRADIENT, key.owner, key.name), parameter.grad)
        for key, parameter in parameters
        if _has_gradient(parameter)
    ]


def _has_gradient(parameter: Any) -> bool:
    return bool(parameter.is_leaf and parameter.grad is not None)
