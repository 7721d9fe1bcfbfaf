"""What a compiler's process is allowed: a closed environment, and a limited time."""

from collections.abc import Iterable, Mapping

from identity import settings

DEFAULT_TIMEOUT = 1800  # The unit is seconds. A CUTLASS kernel can take many minutes.

# A compiler sees these, and the variables that are in its key. No other can shape its output.
# The last two reach only __DATE__ and __TIME__, which are never cached.
PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "HOME", "TZ", "SOURCE_DATE_EPOCH")

# The launcher sets this. A compiler then stays in its process group, so that a terminal and a build
# tool can stop it, and has no time limit.
is_in_foreground = False


def variables(names: Iterable[str]) -> dict[str, str]:
    """Those of the variables that are set."""
    return {name: value for name in names if (value := settings.text(name))}


def environment(keyed: Mapping[str, str]) -> dict[str, str]:
    return {**variables(PASSED_ON), **keyed}


def timeout() -> float | None:
    if is_in_foreground:
        return None
    return settings.seconds("IDENTITY_COMPILE_TIMEOUT", DEFAULT_TIMEOUT) or None


def stopped_after(seconds: float) -> str:
    return f"was stopped after {seconds:g} s (IDENTITY_COMPILE_TIMEOUT)"
