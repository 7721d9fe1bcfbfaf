"""A nested value, flattened into a fact for each field."""

import contextlib
import enum
import functools
import re
import traceback
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from identity.audit.collect.environment import is_secret
from identity.audit.ranks.model import Fact, fact_of
from identity.audit.ranks.objects import describe, is_instance, name_of
from identity.errors import InputError
from identity.records import is_record, replace
from identity.records.declaration import Role, roles
from identity.records.framing import digested_fields, frame_value
from identity.text import count

# Each is a name with a fact, or with a tensor, module or optimizer that has yet to be read.
Leaves = list[tuple[str, Any]]

_NOT_PLAIN = object()
_DEEPEST_LIST = 8
_SECRET_IN_URL = re.compile(r"://[^\s'\"]*[@?][^\s'\"]*")


def flatten(name: str, value: Any) -> Leaves:
    """Raises InputError, which names the field that cannot be compared."""
    return Walk(lambda _: True).leaves(name, lambda: value)


def without_secrets(text: str) -> str:
    """A field's name holds the keys that lead to it, and a key may be a URL with a password."""
    return _SECRET_IN_URL.sub("://(not shown)", text)


class _FieldError(InputError):
    """It names its field already."""


class Walk:
    """It does not look into a field that is not wanted, so that one may hold anything."""

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self._is_wanted = is_wanted
        self._ignored = 0
        self._enclosing: dict[int, str] = {}

    def leaves(self, name: str, read: Callable[[], Any]) -> Leaves:
        """Reading may raise, as OmegaConf does for a missing value, so it is left to us."""
        if not self._is_wanted(name):
            self._ignored += 1
            # An ignored module still gives its parameters' names and shards to an optimizer.
            with contextlib.suppress(Exception):
                return [(name, value)] if _holds_tensors(value := read()) else []
            return []
        try:
            value, ignored = read(), self._ignored
            if outer := self._enclosing.get(id(value)):
                raise InputError(f"it leads back to {outer}")
            self._enclosing[id(value)] = name
            found = list(self._leaves(name, value))
            del self._enclosing[id(value)]
        except _FieldError:
            raise
        except RecursionError:
            # The name is as long as the nesting is deep.
            raise _FieldError(f"{name:.80} cannot be compared: it is nested too deeply") from None
        except Exception as error:
            raise _FieldError(f"{name} cannot be compared: {_reason(error)}") from error
        if isinstance(value, list | tuple | enum.Enum) and ignored == self._ignored:
            return _within(name, value, found)
        return found

    def _leaves(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if (plain := _plain(value)) is not _NOT_PLAIN:
            yield name, fact_of(plain, _shown(name, repr(plain)))
        elif _holds_tensors(value):
            yield name, value
        elif is_record(value):
            yield name, fact_of(value.__domain__, value.__domain__)
            digested = digested_fields(value)
            for field, role in roles(type(value)).items():
                if role is Role.OR_UNKNOWN and getattr(value, field) is None:
                    yield f"{name}.{field}", Fact(None, "unknown")
                elif field in digested:
                    yield from self._parts(name, {field: getattr(value, field)})
        elif isinstance(value, Mapping):
            if not value:
                yield name, fact_of({})
            yield from self._parts(name, value)
            # A subclass of dict may keep settings in attributes, beside its items.
            own = getattr(value, "__dict__", {}) if isinstance(value, dict) else {}
            beside = {k: v for k, v in own.items() if k[0] != "_" and k not in value}
            yield from self._parts(name, beside)
        elif isinstance(value, enum.Enum):
            yield name, _of_text(f"{name_of(type(value))}.{value.name}")
            yield from self._parts(name, {"value": value.value})
        elif _is_named_tuple(value):
            yield name, _of_text(name_of(type(value)))
            yield from self._parts(name, dict(zip(value._fields, value, strict=True)))
        elif isinstance(value, Set):
            yield name, _of_text("{" + ", ".join(sorted(map(_spelled, value))) + "}", name)
        elif _is_list(value):
            yield name, _of_text(f"a list of {count(len(value), 'item')}")
            yield from self._parts(name, dict(enumerate(value)))
        else:
            text, attributes = describe(value)
            yield name, _of_text(text, name)
            for key, item in attributes.items():
                found = self._parts(name, {key: item})
                # It is there only on the ranks that have asked for it.
                if isinstance(getattr(type(value), key, None), functools.cached_property):
                    found = [(part, _optional(leaf)) for part, leaf in found]
                yield from found

    def _parts(self, name: str, parts: Mapping[Any, Any]) -> Leaves:
        found: Leaves = []
        for key in parts:
            # Tuning tables are often keyed by shape. Brackets keep {"a.b": 1} from {"a": {"b": 1}}.
            is_word = isinstance(key, str) and key.isidentifier()
            part = f"{name}.{key}" if is_word else f"{name}[{_spelled(key)}]"
            found += self.leaves(part, functools.partial(parts.__getitem__, key))
        return found


def _plain(value: Any, depth: int = 0) -> Any:
    """Python's own form of a number, a text or a list of those, and otherwise _NOT_PLAIN."""
    if type(value) in (int, str):  # A long list is mostly of these.
        return value
    if is_instance(value, "numpy", "generic") and value.dtype.kind in "biufSU":
        value = value.item()
    if isinstance(value, float) and value != value:
        return float("nan")  # The sign of a NaN depends on how it arose, and on the CPU.
    if isinstance(value, str | bytes | int | float | None):
        return value
    # The limit on the depth leaves a list that holds itself to the walk, which names it.
    if depth > _DEEPEST_LIST or not _is_list(value) or _is_named_tuple(value):
        return _NOT_PLAIN
    items = []
    for item in value:
        items.append(_plain(item, depth + 1))
        if items[-1] is _NOT_PLAIN:
            return _NOT_PLAIN
    return tuple(items) if isinstance(value, tuple) else items


def _is_list(value: Any) -> bool:
    """A range may be huge, and the other two are texts rather than lists."""
    return isinstance(value, Sequence) and not isinstance(value, range | UserString | bytearray)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _holds_tensors(value: Any) -> bool:
    """A module that holds none, such as an activation, is a setting like any other object."""
    if is_instance(value, "torch.nn", "Module"):
        return any(True for tensors in (value.parameters(), value.buffers()) for _ in tensors)
    return is_instance(value, "torch", "Tensor") or is_instance(value, "torch.optim", "Optimizer")


def _spelled(value: Any) -> str:
    """A key or a member of a set, in a text that is the same in each process and is no other's."""
    if (plain := _plain(value)) is not _NOT_PLAIN:
        return repr(plain)
    with contextlib.suppress(InputError):  # as for an enum, a named tuple or a record
        frame_value(value)
        return repr(value)
    leaves = sorted(flatten("it", value), key=lambda leaf: leaf[0])
    if not all(isinstance(leaf, Fact) and leaf.value for _, leaf in leaves):
        raise InputError(f"a {type(value).__name__} cannot be a key or a member of a set")
    shown: str = leaves[0][1].shown
    if len(leaves) == 1 and leaves[0][1] == _of_text(shown):  # as for a dtype or a short path
        return shown
    return f"{shown} {fact_of([(name, leaf.value) for name, leaf in leaves]).value:.32}"


def _within(name: str, value: Any, leaves: Leaves) -> Leaves:
    """See `Fact.within`. It applies only to what a record could hold."""
    if _plain(value) is _NOT_PLAIN:
        with contextlib.suppress(InputError, RecursionError):
            whole = name, fact_of(value, name).value
            return [(part, replace(fact, within=whole)) for part, fact in leaves]
    return leaves


def _of_text(text: str, name: str = "") -> Fact:
    """The text stands for an object, so its fact is not that of a str."""
    return fact_of({"object": text}, _shown(name, text))


def _shown(name: str, text: str) -> str:
    """Configurations hold tokens and passwords, and our messages go to logs."""
    # Only quoted text is hidden, since "pad_token_id" and "num_key_value_heads" are no secrets.
    is_named_so = ("'" in text or '"' in text) and is_secret(re.sub(r"\W+", "_", name))
    return "not shown" if is_named_so or _SECRET_IN_URL.search(text) else text


def _optional(leaf: Any) -> Any:
    return replace(leaf, optional=True) if isinstance(leaf, Fact) else leaf


def _reason(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    return "reading it raised " + traceback.format_exception_only(error)[0].partition("\n")[0]
