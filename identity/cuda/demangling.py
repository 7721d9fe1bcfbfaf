"""What a kernel's mangled name says about its parameters."""

import ctypes
import enum
import re
from functools import cache, lru_cache
from typing import Any, NamedTuple


class Type(enum.StrEnum):
    POINTER = "pointer"
    POINTERS = "pointers"  # a std::array of them, as PyTorch's elementwise kernels take
    INT = "int"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    OPAQUE = "opaque"  # a struct, or anything in a kernel whose name is not mangled


class Prototype(NamedTuple):
    name: str  # demangled, without return type and parameters
    parameters: tuple[Type, ...] | None  # None if the symbol does not say
    spellings: tuple[str, ...] = ()  # each parameter's type, as C++ writes it


FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}  # for `struct`, by the size of a parameter

_SCALARS = {
    **dict.fromkeys(("char", "signed char", "short", "int", "long", "long long"), Type.INT),
    **{f"unsigned {name}": Type.UNSIGNED for name in ("char", "short", "int", "long", "long long")},
    "bool": Type.UNSIGNED,
    "float": Type.FLOAT,
    "double": Type.FLOAT,
}
_QUALIFIERS = re.compile(r"(?:\s*\b(?:const|volatile|restrict|__restrict__)\b)+$")
_POINTER_ARRAY = re.compile(r"std::array<[\w: ]+\*, \d+ul>")
_PUNCTUATION = re.compile(r"[<({\[\])}>,]")


@lru_cache(maxsize=4096)
def prototype(symbol: str) -> Prototype:
    text = _demangle(symbol)
    if not text.endswith(")"):
        return Prototype(text, None)
    # We scan from the right, since a name can hold parentheses, as in "(anonymous
    # namespace)::f<(bool)1>(int)".
    depth, end, parameters = 0, len(text) - 1, []
    for mark in reversed(list(_PUNCTUATION.finditer(text))):
        depth += (mark[0] in ")>}]") - (mark[0] in "(<{[")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            parameters.append(text[mark.end() : end].strip())
            end = mark.start()
        if depth == 0:
            spellings = tuple(filter(None, reversed(parameters)))
            name = text[:end].removeprefix("void ")
            return Prototype(name, tuple(map(_type, spellings)), spellings)
    # An operator such as >> in a template argument has unbalanced the brackets.
    return Prototype(text, None)


def _type(parameter: str) -> Type:
    bare = _QUALIFIERS.sub("", parameter)
    if bare.endswith("*"):
        return Type.POINTER
    return Type.POINTERS if _POINTER_ARRAY.fullmatch(bare) else _SCALARS.get(bare, Type.OPAQUE)


@cache
def _cxx() -> Any:
    return ctypes.CDLL("libstdc++.so.6")


def _demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):  # The demangler would turn a kernel named "f" into "float".
        return symbol
    demangle = _cxx()["__cxa_demangle"]
    demangle.restype = ctypes.POINTER(ctypes.c_char)
    text = demangle(symbol.encode(), None, None, None)
    if not text:
        return symbol
    try:
        return ctypes.string_at(text).decode()
    finally:
        _cxx().free(text)


def types_of(symbol: str, count: int) -> tuple[Type, ...]:
    """The types of a kernel's `count` parameters; opaque ones if the symbol does not say."""
    declared = prototype(symbol).parameters
    return declared if declared and len(declared) == count else (Type.OPAQUE,) * count
