"""Records as plain JSON values, and back, checked against their annotations."""

import enum
import math
import types
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from identity.errors import InputError
from identity.records.declaration import added_defaults, is_record, roles
from identity.records.framing import frame_value

T = TypeVar("T")


def to_json(value: object) -> Any:
    """Dicts, lists and scalars. JSON has no bytes, NaN or infinity, so those become text."""
    match value:
        case enum.Enum():
            return to_json(value.value)
        case bytes():
            return value.hex()
        case float() if not math.isfinite(value):
            return repr(value)
        case None | str() | int() | float():
            return value
        case tuple() | list():
            return [to_json(item) for item in value]
        case _ if is_record(value):
            return _encode_record(value)
        case Mapping():
            return {name: to_json(item) for name, item in value.items()}
    raise InputError(f"a {type(value).__name__} has no JSON form")


def _encode_record(value: object) -> dict[str, Any]:
    fields = {name: to_json(getattr(value, name)) for name in roles(type(value))}
    for name, default in added_defaults(type(value)).items():
        # The JSON forms are compared too, because a frame leaves out a record's incidental fields.
        given, unchanged = (getattr(value, name), fields[name]), (default, to_json(default))
        if frame_value(given) == frame_value(unchanged):
            del fields[name]
    return fields


def from_json(cls: type[T], data: object) -> T:
    """The inverse of `to_json`. Raises InputError that names the field which does not fit.

    A missing field takes its default, so old files stay readable when a record gains a field.
    """
    return typing.cast(T, _decode(cls, data, cls.__name__))


_hints = cache(typing.get_type_hints)


def _decode(hint: Any, data: Any, where: str) -> Any:
    if hint is type(data) or hint in (Any, object):
        return data
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _decode_union(args, data, where)
    if origin is typing.Literal and data in args:
        return data
    if origin in (tuple, list) and isinstance(data, list | tuple):
        hints = args[:1] * len(data) if origin is list or args[-1] is ... else args
        # This shortcut is for manifests, which hold thousands of strings.
        if hints == tuple(map(type, data)):
            return origin(data)
        if len(hints) == len(data):
            return origin(_decode(hints[i], item, f"{where}[{i}]") for i, item in enumerate(data))
    if origin in (dict, Mapping) and isinstance(data, dict):
        if set(map(type, data.values())) == {args[1]}:
            return dict(data)
        return {name: _decode(args[1], item, f"{where}[{name}]") for name, item in data.items()}
    if hasattr(hint, "__domain__") and isinstance(data, dict):
        return _decode_record(hint, data, where)
    try:
        if isinstance(hint, enum.EnumType):
            return hint(data)
        if hint is bytes:
            return bytes.fromhex(data)
        if hint is float and (type(data) is int or data in ("nan", "inf", "-inf")):
            return float(data)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{where} should be {getattr(hint, '__name__', hint)}, not {data!r:.60}")


def _decode_union(choices: tuple[Any, ...], data: Any, where: str) -> Any:
    if type(data) in choices:
        return data
    errors = []
    for choice in choices:
        try:
            return _decode(choice, data, where)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _decode_record(cls: type, data: dict[str, Any], where: str) -> Any:
    if unknown := data.keys() - roles(cls).keys():
        name = min(map(str, unknown))
        raise InputError(f"{where} has an unknown field, {name!r}, perhaps from a later release")
    hints = _hints(cls)
    fields = {name: _decode(hints[name], item, f"{where}.{name}") for name, item in data.items()}
    try:
        return cls(**fields)
    except TypeError as error:
        raise InputError(f"{where} is incomplete: {error}") from None
