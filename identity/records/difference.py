"""The field-by-field difference between two records."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from identity.records.declaration import Role, is_record, record, roles
from identity.records.framing import frame_value
from identity.records.plain import to_json


@record("identity.difference")
class Difference:
    """One value that differs, in its JSON form. None stands for a side that lacks it."""

    path: tuple[str, ...]
    before: Any
    after: Any
    matters: bool = True  # False under an incidental field
    unknown: bool = False  # a side could not be known, so the two cannot be called the same

    def __str__(self) -> str:
        missing = "unknown" if self.unknown else "absent"
        before, after = (missing if side is None else side for side in (self.before, self.after))
        return f"{'.'.join(self.path)}: {before} -> {after}"


def diff(before: object, after: object) -> tuple[Difference, ...]:
    """Every difference, in the order of declaration. If the digests differ, one `matters`."""
    return tuple(_compare(before, after, (), True))


def _compare(a: Any, b: Any, path: tuple[str, ...], matters: bool) -> Iterator[Difference]:
    if is_record(a) and type(a) is type(b):
        for name, role in roles(type(a)).items():
            x, y = getattr(a, name), getattr(b, name)
            if role is Role.OR_UNKNOWN and (x is None or y is None):
                yield Difference((*path, name), to_json(x), to_json(y), matters, unknown=True)
            else:
                yield from _compare(x, y, (*path, name), matters and role is not Role.INCIDENTAL)
    elif isinstance(a, Mapping) and isinstance(b, Mapping):
        for name in {**a, **b}:
            if name in a and name in b:
                yield from _compare(a[name], b[name], (*path, name), matters)
            else:
                yield Difference((*path, name), to_json(a.get(name)), to_json(b.get(name)), matters)
    elif _are_records(a) and _are_records(b):
        a, b = _by_label(a), _by_label(b)
        yield from _compare(a, b, path, matters)
        order_a, order_b = [name for name in a if name in b], [name for name in b if name in a]
        if order_a != order_b:
            yield Difference((*path, "order"), order_a, order_b, matters)
    elif _holds_records(a) and isinstance(b, tuple | list) and len(a) == len(b):
        for position, (x, y) in enumerate(zip(a, b, strict=True)):
            yield from _compare(x, y, (*path, str(position)), matters)
    elif frame_value(a) != frame_value(b):
        # The frames are compared, because to == 1 is True and 0.0 is -0.0.
        yield Difference(path, to_json(a), to_json(b), matters)


def _are_records(value: object) -> bool:
    return isinstance(value, tuple | list) and all(map(is_record, value))


def _holds_records(value: object) -> bool:
    """Whether this is a sequence with a record at any depth."""
    return isinstance(value, tuple | list) and any(
        is_record(item) or _holds_records([*item.values()] if isinstance(item, Mapping) else item)
        for item in value
    )


def _by_label(records: Sequence[Any]) -> dict[str, Any]:
    """Records by their label, or position if they have none. Repeats get "#2", "#3" and so on."""
    named: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for position, item in enumerate(records):
        labels = [field for field, role in roles(type(item)).items() if role is Role.LABEL]
        name = first = " ".join(str(getattr(item, field)) for field in labels) or str(position)
        while name in named:
            repeats[first] = repeats.get(first, 1) + 1
            name = f"{first}#{repeats[first]}"
        named[name] = item
    return named
