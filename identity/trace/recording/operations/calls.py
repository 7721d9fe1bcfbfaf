"""What an operation reads and writes, from its schema or from its kernel's parameters."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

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
_ALLOCATES = re.compile(r"aten\.(new_)?empty")
_READS_NOTHING = re.compile(r"aten\.(new_\w+|\w+_like)$")
_OVERWRITES = re.compile(r"aten\.(_foreach_)?(copy|fill|zero)_$")
# From this position on, their results are padded, or are scratch space for the backward pass.
_SCRATCH = {
    re.compile(r"aten\._\w*(attention(_for_cpu|_forward)?|ctc_loss|embedding_bag\w*only)$"): 1,
    re.compile(r"aten\.(_embedding_bag|log_sigmoid_forward)$"): 1,
    re.compile(r"aten\.(cudnn_batch_norm|_batch_norm_with_update|_cudnn_rnn|mkldnn_rnn_layer)$"): 3,
}
_PLAIN = bool, int, float, complex, str, torch.dtype


class Call(NamedTuple):
    name: str
    source: Source
    run: Callable[[], Any]
    arguments: str
    read: Sequence[Any]
    written: Sequence[Any]  # of its arguments
    # A kernel may write only a part of these, so what they held is a possible input.
    perhaps_read: Sequence[Any] = ()
    role: Role = Role.WRITTEN  # of its results
    scratch: int | None = None  # the position of the first result that means nothing
    is_late: bool = False  # What it writes is not there until the program has waited.
    generator: Any = None  # that it draws from
    code: Callable[[], str] | None = None


class _Operator(NamedTuple):
    name: str
    source: Source
    names: Sequence[str]
    written: frozenset[str]
    unread: frozenset[str]
    role: Role
    scratch: int | None
    is_seeded: bool


@cache
def describe(operator: Any) -> _Operator | None:
    """None if it does no work."""
    schema = dispatch.schema_of(operator)
    name = f"{schema.namespace}.{schema.name}"
    if schema.is_view or _NO_WORK.match(name):
        return None
    names = [parameter.name for parameter in schema.parameters]
    written = {parameter.name for parameter in schema.parameters if parameter.is_written}
    unread = {each.name for each in schema.parameters if each.is_written and each.is_keyword}
    is_collective = bool(_COLLECTIVES.match(name))
    if schema.namespace == "c10d":  # Its schemas do not say what is written.
        unread = {each for each in names if each.startswith("output")}
        written = unread or set(names[:1])
    elif "batch_norm" in name and not re.search("backward|no_(training|update)|functional", name):
        written |= {"running_mean", "running_var"} & set(names)  # Nor do these.
    is_random_fill = schema.is_seeded and schema.name.endswith("_") and "relu" not in name
    if _OVERWRITES.match(name) or _READS_NOTHING.match(name) or is_random_fill:
        unread.add("self")
    return _Operator(
        name,
        Source.COLLECTIVE if is_collective else Source.DISPATCHER,
        names,
        frozenset(written),
        frozenset(unread),
        Role.ALLOCATED if _ALLOCATES.match(name) else Role.WRITTEN,
        next((first for pattern, first in _SCRATCH.items() if pattern.match(name)), None),
        schema.is_seeded,
    )


def of_operator(
    known: _Operator, run: Callable[[], Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> Call:
    given = dict(zip(known.names or map(str, range(len(arguments))), arguments, strict=False))
    given.update(keywords)
    read, written, plain = [], [], []
    for name, value in given.items():
        if isinstance(value, _PLAIN):
            if name not in ("non_blocking", "pin_memory"):
                plain.append(f"{name}={value}")
        elif tensors := [value] if isinstance(value, torch.Tensor) else tensors_of(value):
            if name not in known.unread:
                read += tensors
            if name in known.written:
                written += tensors
        elif isinstance(value, list | tuple) and _is_plain(value):
            plain.append(f"{name}={value}")
    is_late = known.source == Source.COLLECTIVE
    if given.get("non_blocking") and read and read[0].is_cuda:
        is_late = written[0].is_cpu if written else str(given.get("device")) == "cpu"
    draws = known.is_seeded and (given.get("dropout_p") or "dropout_p" not in known.names)
    return Call(
        *(known.name, known.source, run, "; ".join(plain), read, written, ()),
        *(known.role, known.scratch, is_late, _generator(given) if draws else None),
    )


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
        name, Source.COMPILED, launch.run, arguments, read, written, perhaps_read, code=launch.code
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
    return isinstance(value, _PLAIN)
