"""Captured graphs. Our kernel is captured with the rest, and each replay's values are fetched."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from identity import torch_internals
from identity.patching import wrap
from identity.torch_internals import reading
from identity.trace.fingerprints import tensors as fingerprints
from identity.trace.fingerprints.values import Copies
from identity.trace.recording.writer import Writer

if TYPE_CHECKING:
    from identity.trace.fingerprints.boards import Board
    from identity.trace.fingerprints.device import Device

Method = Callable[..., Any]


class Tape:
    """What would have gone into the trace during a capture. It goes in at each replay."""

    def __init__(self) -> None:
        self.boards: dict[Board, Device] = {}
        self._entries: list[Callable[[Copies], None]] = []
        self._read: list[weakref.ref[Any]] = []
        self._kept: list[Any] = []

    def add(self, replay: Callable[[Copies], None], read: Iterable[Any] = ()) -> None:
        self._entries.append(replay)
        self._read += [weakref.ref(t.untyped_storage()) for t in read if fingerprints.span_of(t)]

    def keep_what_only_we_read(self, guard: Any) -> None:
        """The program is free to drop a tensor that its own kernels do not use."""
        used = {binding.allocation.start for binding in guard.bindings} if guard else set()
        storages = (reference() for reference in self._read)
        self._kept = [s for s in storages if s is not None and s.data_ptr() not in used]
        self._read.clear()

    def replay(self) -> None:
        copies: dict[Any, Any] = {}
        for board, device in self.boards.items():
            copies |= device.fetch(board, torch_internals.raw_stream()(device.ordinal))
        for entry in self._entries:
            entry(copies)


class Tapes:
    def __init__(self, writer: Writer, undo: ExitStack) -> None:
        self._writer = writer
        self._open: Tape | None = None
        self.is_replaying = False
        self._tapes: weakref.WeakKeyDictionary[Any, Tape] = weakref.WeakKeyDictionary()
        self.on_change: Callable[[], None] = lambda: None  # A capture has begun or ended.
        self.on_replay: Callable[[], None] = lambda: None
        self.settle: Callable[[], None] = lambda: None
        methods: dict[str, Method] = {
            "capture_begin": self._begin,
            "capture_end": self._end,
            "replay": self._replay,
        }
        for name, around in methods.items():
            wrap(undo, torch.cuda.CUDAGraph, name, around)
            torch_internals.hide_from_dynamo()(getattr(torch.cuda.CUDAGraph, name))

    @property
    def is_capturing(self) -> bool:
        return self._open is not None

    def current(self) -> Tape | None:
        return self._open if self._open and torch.cuda.is_current_stream_capturing() else None

    def _begin(self, original: Method, graph: Any, /, *arguments: Any, **keywords: Any) -> None:
        self._tapes.pop(graph, None)
        if self._writer.is_open:
            with self._writer.excusing():
                from identity.trace.fingerprints import device

                device.at(torch.cuda.current_device())  # Loading a kernel could wait for the GPU.
            self._switch(Tape())
        try:
            original(graph, *arguments, **keywords)
        except BaseException:
            self._switch(None)
            raise

    def _end(self, original: Method, graph: Any) -> None:
        tape = self._open
        self._switch(None)
        try:
            original(graph)
        finally:
            if tape:
                from identity.cuda import graphs

                graphs.hidden.clear()
        if tape:
            with self._writer.excusing():
                tape.keep_what_only_we_read(getattr(graph, "guard", None))
                self._tapes[graph] = tape

    def _switch(self, tape: Tape | None) -> None:
        self._open, fingerprints.capturing = tape, tape.boards if tape else None
        with self._writer.excusing():
            self.on_change()
        self.settle()

    def _replay(self, original: Method, graph: Any) -> None:
        tape = self._tapes.get(graph)
        self.is_replaying = tape is not None
        try:
            original(graph)
        finally:
            self.is_replaying = False
        if tape and self._writer.is_open:
            with self._writer.excusing(), reading.unobserved()():
                self.on_replay()
                tape.replay()
            self.settle()
