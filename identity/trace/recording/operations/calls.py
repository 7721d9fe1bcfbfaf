"""What an operation reads and writes, from its schema or from its kernel's parameters."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from identity.torch_internals import dispatch
from identity.torch_internals.compiled import Launch
from identity.trace.model import Role, Source

_COLLECTIVES = re.compile("_?c10d|_dtensor|symm_mem")
# These are views, or touch no element, though their schemas do not say so.
_NO_WORK = re.compile(
    r"aten\.(_unsafe_view|unsafe_(split|chunk).*|record_stream|is_\w+|sym_\w+|_has_\w+)$"
    r"|profiler\.|prim\.|\w+\.wait_tensor$|inductor\.(resize_storage|_reinterpret|_alloc_from)"
)
_ONLY_RESHAPES = re.compile(r"aten\.(_unsafe_view|view|t|transpose|permute|detach|(un)?squeeze)$")
_ALLOCATES = re.compile(r"aten\.(new_)?empty")
_READS_NOTHING = re.compile(r"aten\.(new_\w+|\w+_like)$")
_OVERWRITES = re.compile(r"aten\.(_foreach_)?(copy|fill|zero)_$")
# From this position on, their results are padded, or are scratch space for the backward pass.
_SCRATCH = {
    re.compile(r"aten\._\w*(attention(_for_cpu|_forward)?|ctc_loss|embedding_bag\w*only)$"): 1,
    re.compile(r"aten\.(_embedding_bag|log_sigmoid_forward)$"): 1,
    re.compile(r"aten\.(cudnn_batch_norm|_batch_norm_with_update|_cudnn_rnn|mkldnn_rnn_layer)$"): 3,
}
_PLAIN = frozenset([bool, int, float, complex, str, torch.dtype])
_UNNAMED = tuple(map(str, range(32)))  # for an operator that has no schema


@dataclass(slots=True)
class Call:
    name: str
    source: Source
    run: Callable[[], Any]
    arguments: str
    read: Sequence[Any]
    written: Sequence[Any]  # of its arguments
    role: Role = Role.WRITTEN  # of its results
    scratch: int | None = None  # the position of the first result that means nothing
    is_late: bool = False  # What it writes is not there until the program has waited.
    generator: Any = None  # that it draws from
    # A kernel may write only a part of these, so what they held is a possible input.
    perhaps_read: Sequence[Any] = ()
    code: Callable[[], str] | None = None


class Operator:
    """What is the same for all the calls of one operator of the dispatcher."""

    def __init__(self, operator: Any) -> None:
        self.operator, schema = operator, dispatch.schema_of(operator)
        name = self.name = f"{schema.namespace}.{schema.name}"
        self.does_work = not (schema.is_view or _NO_WORK.match(name))
        self.has_backward_work = not _ONLY_RESHAPES.match(name)
        names = [parameter.name for parameter in schema.parameters]
        written = {each.name for each in schema.parameters if each.is_written}
        unread = {each.name for each in schema.parameters if each.is_written and each.is_keyword}
        if schema.namespace == "c10d":  # Its schemas do not say what is written.
            unread = {each for each in names if each.startswith("output")}
            written = unread or set(names[:1])
        elif "batch_norm" in name and not re.search(
            "backward|no_(training|update)|functional", name
        ):
            written |= {"running_mean", "running_var"}  # Nor do these.
        is_random_fill = schema.is_seeded and name.endswith("_") and "relu" not in name
        if _OVERWRITES.match(name) or _READS_NOTHING.match(name) or is_random_fill:
            unread.add("self")
        self._names, self._written, self._unread = names or _UNNAMED, written, unread
        self._source = Source.COLLECTIVE if _COLLECTIVES.match(name) else Source.DISPATCHER
        self._role = Role.ALLOCATED if _ALLOCATES.match(name) else Role.WRITTEN
        self._scratch = next((at for pattern, at in _SCRATCH.items() if pattern.match(name)), None)
        self._is_seeded, self._may_be_late = schema.is_seeded, "non_blocking" in names

    def call(
        self, run: Callable[[], Any], arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Call:
        given = [*zip(self._names, arguments, strict=False), *keywords.items()]
        read, written, plain = list[Any](), list[Any](), ""
        for name, value in given:
            kind = type(value)
            if kind in _PLAIN or (kind is list and _is_plain(value)):
                if name not in ("non_blocking", "pin_memory"):
                    plain += f"; {name}={value}"
            elif value is not None:
                tensors = (value,) if kind is torch.Tensor else tensors_of(value)
                if name not in self._unread:
                    read += tensors
                if name in self._written:
                    written += tensors
        call = Call(
            self.name, self._source, run, plain[2:], read, written, self._role, self._scratch
        )
        if self._source is Source.COLLECTIVE:
            call.is_late = True
        elif self._may_be_late and dict(given).get("non_blocking") and read and read[0].is_cuda:
            call.is_late = written[0].is_cpu if written else str(keywords.get("device")) == "cpu"
        if self._is_seeded and (dict(given).get("dropout_p") or "dropout_p" not in self._names):
            call.generator = _generator(dict(given))
        return call


_operators: dict[int, Operator] = {}  # An operator is slow to hash, so they go by their ids.


def describe(operator: Any) -> Operator:
    return _operators.get(id(operator)) or _operators.setdefault(id(operator), Operator(operator))


def _generator(given: dict[str, Any]) -> Any:
    if generator := given.get("generator"):
        return generator
    devices = (tensor.device for tensor in tensors_of(list(given.values())))
    device = given.get("device") or next(devices, None)
    if not device or device.type != "cuda":
        return torch.default_generator
    ordinal = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[ordinal]


def of_compiled_kernel(launch: Launch, name: str) -> Call:
    """Inductor's names say what is read. It passes a user's own kernel on under other names."""
    read, written, perhaps_read, plain = list[Any](), list[Any](), list[Any](), []
    for at, value in enumerate(launch.arguments):
        parameter = launch.parameters[at] if at < len(launch.parameters) else str(at)
        if not isinstance(value, torch.Tensor):
            plain.append(f"{parameter}={value}")
        elif parameter.startswith("in_ptr"):
            read.append(value)
        elif not parameter.startswith(("ws_ptr", "sem_ptr")):
            written.append(value)
            (perhaps_read if parameter.startswith("out_ptr") else read).append(value)
    arguments = "; ".join(plain)
    return Call(
        name,
        Source.COMPILED,
        launch.run,
        arguments,
        read,
        written,
        perhaps_read=perhaps_read,
        code=launch.code,
    )


def of_triton_kernel(
    name: str, run: Callable[[], Any], given: dict[str, Any], code: Callable[[], str]
) -> Call:
    """It may read and write any tensor. Constants are compiled in, so `code` has them."""
    tensors = [
        each for value in given.values() for each in tensors_of(getattr(value, "base", value))
    ]
    plain = "; ".join(f"{name}={value}" for name, value in given.items() if _is_plain(value))
    return Call(name, Source.TRITON, run, plain, tensors, tensors, code=code)


def tensors_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_of(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN
