"""The arithmetic of #if, as far as every compiler agrees on it."""

import operator
import re
from collections.abc import Callable

_SPELLINGS = {
    "true": "1",
    "and": "&&",
    "or": "||",
    "not": "!",
    "not_eq": "!=",
    "bitand": "&",
    "bitor": "|",
    "xor": "^",
    "compl": "~",
}
_NAME = re.compile(r"[A-Za-z_$][\w$]*")
_NUMBER = re.compile(r"(0[xX][\da-fA-F]{1,16}|0[0-7]{0,22}|[1-9]\d{0,18})([uU]?[lL]{0,2}[uU]?)")


class _Unusual(Exception):
    """The value depends on signedness, overflow or a character set, or there is none."""


def _divide(a: int, b: int) -> int:
    if a < 0 or b <= 0:
        raise _Unusual
    return a // b


def _power(a: int, bits: int) -> int:
    if a < 0 or not 0 <= bits < 63:
        raise _Unusual
    return 1 << bits


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a * _power(a, b), ">>": lambda a, b: a // _power(a, b)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b)},
]
_BINARY = {
    symbol: (level, apply)
    for level, operators in enumerate(_LEVELS, start=1)
    for symbol, apply in operators.items()
}
_UNARY: dict[str, Callable[[int], int]] = {
    "!": operator.not_,
    "-": operator.neg,
    "+": operator.pos,
    "~": lambda a: -a - 1,
}


def literal(tokens: list[str]) -> list[str]:
    """An expanded condition with no name left in it."""
    return [_SPELLINGS.get(t) or ("0" if _NAME.fullmatch(t) else t) for t in tokens if t]


def evaluate(tokens: list[str]) -> bool | None:
    """The truth of a `literal` condition; None where the compiler must be asked."""
    parser = _Parser(tokens)
    try:
        value = parser.choice()
        parser.expect("")
    except _Unusual:
        return None
    return None if parser.unsigned and parser.negative else bool(value)


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.rest = ["", *reversed(tokens)]
        self.unsigned = self.negative = False

    def expect(self, token: str) -> None:
        if self.rest.pop() != token:
            raise _Unusual

    def checked(self, value: int) -> int:
        if abs(value) >= 1 << 63:
            raise _Unusual
        self.negative |= value < 0
        return int(value)

    def choice(self) -> int:
        value = self.binary(1)
        if self.rest[-1] != "?":
            return value
        self.expect("?")
        yes = self.choice()
        self.expect(":")
        no = self.choice()
        return yes if value else no

    def binary(self, lowest: int) -> int:
        value = self.unary()
        while self.rest[-1] in _BINARY and _BINARY[self.rest[-1]][0] >= lowest:
            level, apply = _BINARY[self.rest.pop()]
            value = self.checked(apply(value, self.binary(level + 1)))
        return value

    def unary(self) -> int:
        token = self.rest.pop()
        if token in _UNARY:
            return self.checked(_UNARY[token](self.unary()))
        if token == "(":
            value = self.choice()
            self.expect(")")
            return value
        if not (number := _NUMBER.fullmatch(token)):
            raise _Unusual
        digits, suffix = number[1].lower(), number[2].lower()
        value = int(digits, 16 if "x" in digits else 8 if digits[0] == "0" else 10)
        # To NVRTC a literal that needs the 32nd bit can be unsigned without saying so.
        self.unsigned |= "u" in suffix or value >= 1 << 31
        return self.checked(value)
