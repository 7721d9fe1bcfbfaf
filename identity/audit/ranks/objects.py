"""What an object that is not plain data consists of: a text for its kind, and named attributes.

A repr may hold an address or leave state out, so it is trusted only for a few known types. Any
other object is taken apart as `copy` would do it. Nothing is pickled, and nothing is rebuilt.
"""

import copyreg
import dataclasses
import datetime
import decimal
import functools
import hashlib
import inspect
import pathlib
import pkgutil
import sys
import types
import typing
import uuid
from typing import Any, NamedTuple

from identity.errors import InputError

_KNOWN_BY_REPR = {
    *(complex, range, decimal.Decimal, uuid.UUID, pathlib.PosixPath, pathlib.PurePosixPath),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
}
_KNOWN_BY_REPR_IF_IMPORTED = {
    "torch": ("dtype", "device", "layout", "memory_format", "qscheme"),
    "numpy": ("dtype", "datetime64", "timedelta64", "longdouble", "complexfloating"),
}
# These libraries keep attributes that are not part of the value. Those of transformers are the
# process's place in the job, which it fills in itself, and a hash that differs between processes.
_NOT_OF_THE_VALUE = {
    "pydantic.main.BaseModel": ("__pydantic_fields_set__", "__fields_set__"),
    "transformers.generation.configuration_utils.GenerationConfig": ("_original_object_hash",),
    "transformers.training_args.TrainingArguments": (
        "local_rank",
        "distributed_state",
        "_setup_devices",
    ),
}
_DEFAULT_REDUCES = object.__reduce_ex__, object.__reduce__
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which a class statement never sets


class Description(NamedTuple):
    text: str
    attributes: dict[str, Any]


def describe(value: Any) -> Description:
    """Raises InputError, or whatever the object raises, if it does not show its state."""
    kind: Any = type(value)
    if kind in _KNOWN_BY_REPR or any(
        is_instance(value, module, *names) for module, names in _KNOWN_BY_REPR_IF_IMPORTED.items()
    ):
        return Description(repr(value), {})
    if isinstance(value, type):
        return Description(f"class {name_of(value)}", _of_class(value))
    if isinstance(value, types.FunctionType):
        return Description(_of_function(value), {})
    if is_instance(value, "numpy", "ndarray") and kind.__name__ in ("ndarray", "memmap"):
        return _of_array(value)
    if is_instance(value, "torch.nn", "Module"):
        return _of_module(value)
    reduces = kind.__reduce_ex__, kind.__reduce__
    if all(map(_is_python, kind.__mro__[:-1])) and reduces == _DEFAULT_REDUCES:
        return _of_instance(value)
    return _of_reduced(value)


def is_instance(value: object, module: str, *names: str) -> bool:
    """It imports nothing, since a program that has an instance has imported the module."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def name_of(code: Any) -> str:
    # A process that multiprocessing spawned has the script under another name.
    is_script = code.__module__ in ("__main__", "__mp_main__")
    return str(code.__qualname__ if is_script else f"{code.__module__}.{code.__qualname__}")


def _of_function(function: Any) -> str:
    """Closures of one function share its name, so the name must lead back to this very one."""
    path = f"{function.__module__}:{function.__qualname__}"
    if "<" in path or pkgutil.resolve_name(path) is not function:
        raise InputError(f"{function.__qualname__} is a lambda or a local function")
    return f"function {name_of(function)}"


def _is_python(kind: type) -> bool:
    """A class that is written in C may have state that is in no attribute."""
    return not (kind.__flags__ & _IMMUTABLE_TYPE or inspect.isbuiltin(vars(kind).get("__new__")))


def _of_class(kind: type) -> dict[str, Any]:
    """Its public constants, since `class Config: lr = 0.1` is a common way to write settings."""
    found: dict[str, Any] = {}
    for base in filter(_is_python, reversed(kind.__mro__)):
        found |= vars(base)
    return {
        name: item
        for name, item in found.items()
        if not (name.startswith("_") or type(item) in kind.__mro__) and _is_constant(item)
    }


def _is_constant(item: Any) -> bool:
    """Methods, properties and type aliases are not constants, but `activation = F.relu` is one."""
    if isinstance(item, types.FunctionType):
        return getattr(sys.modules.get(item.__module__), item.__qualname__, None) is item
    if isinstance(item, type | functools.partial):
        return True
    is_alias = callable(item) and typing.get_origin(item)
    return not (is_alias or hasattr(type(item), "__get__"))


def _of_module(module: Any) -> Description:
    """What every module has, such as its hooks, is PyTorch's bookkeeping and not a setting."""
    usual = {*vars(sys.modules["torch.nn"].Module()), "_compiled_call_impl"}
    settings = {name: item for name, item in vars(module).items() if name not in usual}
    below = module.named_modules(remove_duplicate=False)  # named_children leaves repeats out.
    children = {name: child for name, child in below if name and "." not in name}
    return Description(name_of(type(module)), settings | children)


def _of_instance(value: Any) -> Description:
    kind: Any = type(value)
    # A class's own __getstate__ may leave attributes out.
    found = _of_class(kind) | _attributes(object.__getstate__(value))
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        if field.name not in found and hasattr(value, field.name):  # A property serves it.
            found[field.name] = getattr(value, field.name)
    for base in kind.__mro__:
        for name in _NOT_OF_THE_VALUE.get(name_of(base), ()):
            found.pop(name, None)
    for name in ("__pydantic_extra__", "__pydantic_private__"):
        found |= found.pop(name, None) or {}
    if not (found or callable(value) or kind.__eq__ is not object.__eq__):
        raise InputError(f"this {kind.__name__} has no attributes to compare")
    return Description(name_of(kind), found)


def _of_reduced(value: Any) -> Description:
    kind = type(value)
    reduce: Any = copyreg.dispatch_table.get(kind)
    try:
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:
        raise InputError(f"a {kind.__name__} does not show its state") from None
    if isinstance(reduced, str):  # the name of a global, such as a built-in function
        if "<" in reduced:  # functools.cache gives the name of whatever it wraps.
            raise InputError(f"{reduced} is a lambda or a local function")
        return Description(f"{getattr(value, '__module__', kind.__module__)}.{reduced}", {})
    padded: list[Any] = [*reduced, None, None, None]
    maker, arguments, state, items, pairs = padded[:5]
    if getattr(maker, "__name__", "") == "__newobj__":
        maker, arguments = arguments[0], arguments[1:]
    contents = {
        "(maker)": None if maker is kind else maker,
        "(arguments)": arguments or None,
        "(items)": items and list(items),
        "(pairs)": pairs and dict(pairs),
    }
    found = {name: item for name, item in contents.items() if item is not None}
    return Description(name_of(kind), found | _attributes(state))


def _attributes(state: Any) -> dict[str, Any]:
    """By default a state is the instance's dict, or a pair of that and its slots."""
    parts = state if type(state) is tuple and len(state) == 2 else (state,)
    if all(p is None or (isinstance(p, dict) and all(type(k) is str for k in p)) for p in parts):
        return {name: item for part in parts for name, item in (part or {}).items()}
    return {"(state)": state}


def _of_array(array: Any) -> Description:
    form = f"{array.dtype}{list(array.shape)}"
    # The bytes of any other dtype hold pointers or padding.
    if array.dtype.kind not in "biufcmMSU" or array.dtype.char in "gG":
        return Description(form, {"(items)": array.tolist()})
    if array.dtype.kind == "f":
        array = array.copy()
        array[array != array] = float("nan")
    return Description(f"{form} {hashlib.sha256(array.tobytes()).hexdigest()}", {})
