"""The exceptions that every layer shares, and the one way to warn.

Every layer imports this module, so it cannot name the types of the records that an error carries.
"""

import os
import sys
import warnings
from collections.abc import Hashable
from typing import Any


class IdentityError(Exception):
    """The base of every exception that this package raises."""


class InputError(IdentityError, ValueError):
    """An argument, setting or file cannot be used as given."""


class ToolchainError(IdentityError):
    """A compiler is missing, or failed for a reason other than the source."""


class CompileError(IdentityError):
    """The compiler rejected the source. `log` is what it said.

    Each of `findings` is a Finding about the install that can explain the failure.
    """

    findings: tuple[Any, ...] = ()

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\n{log}".rstrip())
        self.log = log

    def __str__(self) -> str:
        causes = (f"This may be the cause: {found}\n  {found.remedy}" for found in self.findings)
        return "\n".join([super().__str__(), *causes])


class UncacheableError(IdentityError):
    """A kernel cannot be cached, and the strict setting is on. Each of `findings` is a Finding."""

    def __init__(self, message: str, findings: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.findings = findings


class CacheMissError(IdentityError):
    """A kernel is not in the cache, and the fail-on-miss setting is on."""


class PinError(IdentityError):
    """The pinned report has no choice that fits a kernel, and the strict setting is on."""


class StoreError(IdentityError):
    """The store cannot be used. A compile never raises this: it warns and goes on."""


class DriverError(IdentityError):
    """The CUDA driver is missing, or refused a call. `code` is the CUresult, if there is one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class PolicyError(IdentityError):
    """A policy refuses to have a kernel loaded or captured."""


class CaptureError(IdentityError):
    """A capture failed, is empty or is not the one expected, or a graph holds no capture."""


class StaleGraphError(IdentityError):
    """Something that a CUDA graph baked in has changed. Each of `changes` is a graph.Change."""

    def __init__(self, message: str, changes: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.changes = changes


class DisagreementError(IdentityError):
    """The ranks of a job differ in what can change results. `differences` has a line for each."""

    def __init__(self, message: str, differences: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.differences = differences


class VerificationError(IdentityError):
    """Code did not pass its verification. The message has the evidence."""


class IdentityWarning(UserWarning):
    """Work went on, but slower or with less protection than it should have."""


def is_the_callers(error: Exception) -> bool:
    """Whether no system call raised this OSError, as when a signal handler raises TimeoutError."""
    return isinstance(error, OSError) and error.errno is None


_PACKAGE = os.path.dirname(__file__) + os.sep
_warned: set[Hashable] = set()


def warn(message: str, *, once: Hashable = None) -> None:
    """Warn at the user's own line; with `once`, only the first time that subject comes up."""
    if once is not None:
        if once in _warned:
            return
        _warned.add(once)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, IdentityWarning, stacklevel=level)
