"""Reading compiler options."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice

from identity.errors import InputError

PRE_INCLUDE = tuple(
    dashes + name for name in ("include", "pre-include", "preinclude") for dashes in ("-", "--")
)
SYSTEM_INCLUDE = ("-isystem", "--system-include")
# Compilers strip only these, while `str.strip` knows many more.
WHITE_SPACE = " \t\n\r\v\f"
# The option after one of these is for another program.
PASSING = re.compile(r"-X\w+|--\w+-options")


def take(options: Sequence[str], *flags: str) -> tuple[list[str], tuple[str, ...]]:
    """The values given to any of `flags`, and the other options.

    A value follows as the next option, after "=" or a space, or directly after a one-letter flag.
    """
    values, rest = [], []
    remaining = iter(options)
    for option in remaining:
        text = option.strip(WHITE_SPACE)
        flag = next((flag for flag in flags if _starts(text, flag)), None)
        if flag is None:
            rest.append(option)
            if PASSING.fullmatch(text):
                rest += islice(remaining, 1)
        elif value := text[len(flag) :].removeprefix("=").strip(WHITE_SPACE) or next(remaining, ""):
            values.append(value)
        else:
            raise InputError(f"the option {flag} needs a value")
    return values, tuple(rest)


# `take` would be much of the work of a hit in memory. Callers must not change the list.
take_cached = lru_cache(maxsize=1024)(take)


def replace_values(
    options: Sequence[str], flags: Sequence[str], change: Callable[[str], str]
) -> tuple[str, ...]:
    """The options, with each value of one of `flags` changed where it stands."""
    changed = list(options)
    for at, option in enumerate(options):
        if at and options[at - 1] in flags:
            changed[at] = change(option)
        elif (match := re.fullmatch(r"([\w-]+)([= ])(.+)", option)) and match[1] in flags:
            changed[at] = match[1] + match[2] + change(match[3])
    return tuple(changed)


def has(options: Sequence[str], *names: str) -> bool:
    """Whether any of these options, named without dashes, is given or passed on to another tool."""
    words = " ".join(options).replace("=", " ").replace(",", " ").split()
    return any(word.lstrip("-") in names for word in words if word.startswith("-"))


def _starts(option: str, flag: str) -> bool:
    return option.startswith(flag) and (len(flag) == 2 or option[len(flag) :][:1] in "= ")
