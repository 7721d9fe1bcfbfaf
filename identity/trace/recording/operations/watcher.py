"""Has the dispatcher, and the hooks beside it, hand operations to the recorder when it is on."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from identity import torch_internals
from identity.patching import wrap
from identity.torch_internals import dispatch
from identity.trace.recording.graphs import Tapes
from identity.trace.recording.operations import calls, composites, kernels
from identity.trace.recording.operations.places import ModuleCall
from identity.trace.recording.operations.recorder import Recorder
from identity.trace.recording.threads import Threads
from identity.trace.recording.writer import Writer

_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])


class Watcher:
    def __init__(
        self, recorder: Recorder, writer: Writer, tapes: Tapes, threads: Threads, undo: ExitStack
    ) -> None:
        self.recorder, self._writer, self._tapes = recorder, writer, tapes
        self._threads = threads
        self._mode = dispatch.Mode(self._dispatch)
        self._composites = composites.Composites(recorder, self._mode)
        self._is_rehearsal = dispatch.is_rehearsal()
        self._while_on: ExitStack | None = None
        kernels.attach(recorder, self._mode, writer, undo)
        wrap(undo, torch.inference_mode, "__exit__", self._leave_inference)
        torch_internals.hide_from_dynamo()(torch.inference_mode.__exit__)
        tapes.on_change, tapes.on_replay = self._update, recorder.forget_values
        tapes.settle = self.follow_this_thread
        undo.callback(self.follow_this_thread)
        undo.callback(self.begin_step, False)

    def begin_step(self, is_chosen: bool) -> None:
        self.recorder.begin_step(is_chosen)
        self._update()

    def _update(self) -> None:
        if self.recorder.is_chosen or self._tapes.is_capturing:
            if self._while_on is None:
                self._while_on = ExitStack()
                self._composites.attach(self._while_on)
                self._while_on.callback(self.recorder.stop)
            self.recorder.start()
        elif self._while_on:
            self._while_on.close()
            self._while_on = None

    def follow_this_thread(self) -> None:
        """A thread has its own modes. Autograd's threads copy those of the one that calls them."""
        if self.recorder.is_on == self._mode.is_on() or self.recorder.is_inside():
            return
        if not self._is_rehearsal():
            self._mode.turn(self.recorder.is_on)

    def calls(self) -> list[ModuleCall]:
        """The modules that are being called, unless this is a thread that we do not watch."""
        return self.recorder.places.calls if self._threads.is_owner() or self._mode.is_on() else []

    def _leave_inference(self, original: Any, /, *arguments: Any) -> None:
        """Leaving puts the thread's dispatch keys back as they were, whatever its modes now are."""
        original(*arguments)
        self._mode.refresh()

    def _dispatch(
        self, operator: Any, types: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        recorder, known = self.recorder, None
        if recorder.is_on and not self._is_rehearsal():
            if types and not _PLAIN.issuperset(types):
                return NotImplemented  # The subclass comes back to us with its plain tensors.
            try:
                if self._composites.waiting:
                    self._composites.before_next()
                if (found := calls.describe(operator)).does_work:
                    call = found.call(
                        partial(operator, *arguments, **keywords), arguments, keywords
                    )
                    known = found
                elif found.has_backward_work:
                    recorder.places.passing()
            except Exception as error:
                self._writer.excuse(error)
        if not known:
            return operator(*arguments, **keywords)
        result = recorder.record(call)
        if known.name in composites.BACKWARD:
            self._composites.after(known, result)
        return result
