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


def added(*, default: Any, role: Callable[[], Any] | None = None) -> Any:
    """A field that the record gained after it had been stored, such as `added(default=0)`.

    While it has its default it is left out of the digest and the JSON form, so old files keep their
    digests and read as having it. The default must therefore never change. `role` is `label`,
    `or_unknown` or `incidental`.
    """
    return attrs.field(default=default, metadata={**(role().metadata if role else {}), added: True})


@dataclass_transform(
    frozen_default=True, field_specifiers=(attrs.field, label, or_unknown, incidental, added)
)
def record(domain: str) -> Callable[[type[T]], type[T]]:
    """Declare a frozen record. `domain` keeps its digests apart from those of any other record."""
    if not isinstance(domain, str):
        raise TypeError('record needs a domain, as in @record("myproject.tuning")')

    def declare(cls: type[T]) -> type[T]:
        made: Any = attrs.frozen(cls)
        made.__domain__ = domain
        made.__roles__ = {f.name: f.metadata.get(Role, Role.ESSENTIAL) for f in attrs.fields(made)}
        made.__added__ = {
            f.name: f.default.factory() if hasattr(f.default, "factory") else f.default
            for f in attrs.fields(made)
            if added in f.metadata
        }
        return cast(type[T], made)

    return declare


def is_record(value: object) -> bool:
    # A subclass is not a record, since it could hold state that the digest would miss.
    return "__domain__" in type(value).__dict__


def replace(value: T, /, **changes: object) -> T:
    """A copy of a record, with these fields changed."""
    return cast(T, attrs.evolve(cast(Any, value), **changes))


def roles(cls: Any) -> dict[str, Role]:
    """Each field's role, in the order of declaration."""
    return cast(dict[str, Role], cls.__roles__)


def added_defaults(cls: Any) -> dict[str, Any]:
    """The default of each field that was declared with `added`."""
    return cast(dict[str, Any], cls.__added__)
