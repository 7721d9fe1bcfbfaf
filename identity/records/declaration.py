"""How a record is declared, and what each of its fields is for."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar, cast, dataclass_transform

import attrs

T = TypeVar("T")


class Role(enum.Enum):
    ESSENTIAL = enum.auto()
    LABEL = enum.auto()
    OR_UNKNOWN = enum.auto()
    INCIDENTAL = enum.auto()


def label(*, default: Any = attrs.NOTHING) -> Any:
    """The field that names a record among its siblings: `diff` pairs records by it."""
    return attrs.field(default=default, metadata={Role: Role.LABEL})


def or_unknown(*, default: Any = attrs.NOTHING) -> Any:
    """A field in which None means "could not be known": `diff` never calls two of those equal."""
    return attrs.field(default=default, metadata={Role: Role.OR_UNKNOWN})


def incidental(*, default: Any = attrs.NOTHING) -> Any:
    """A field that cannot change results, such as a path: shown and compared, but not digested."""
    return attrs.field(default=default, metadata={Role: Role.INCIDENTAL})


@dataclass_transform(
    frozen_default=True, field_specifiers=(attrs.field, label, or_unknown, incidental)
)
def record(domain: str) -> Callable[[type[T]], type[T]]:
    """Declare a frozen record. `domain` keeps its digests apart from those of any other record."""
    if not isinstance(domain, str):
        raise TypeError('record needs a domain, as in @record("myproject.tuning")')

    def declare(cls: type[T]) -> type[T]:
        made: Any = attrs.frozen(cls)
        made.__domain__ = domain
        made.__roles__ = {f.name: f.metadata.get(Role, Role.ESSENTIAL) for f in attrs.fields(made)}
        return cast(type[T], made)

    return declare


def is_record(value: object) -> bool:
    # Not inherited: an undeclared subclass could hold state that the digest would miss.
    return "__domain__" in type(value).__dict__


def replace(value: T, **changes: object) -> T:
    """A copy of a record, with these fields changed."""
    return cast(T, attrs.evolve(cast(Any, value), **changes))


def roles(cls: Any) -> dict[str, Role]:
    """Each field's role, in the order of declaration."""
    return cast(dict[str, Role], cls.__roles__)
