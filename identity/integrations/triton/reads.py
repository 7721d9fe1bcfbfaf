"""Every value that a kernel can read while Triton compiles it.

Triton runs a kernel's Python at compile time, and its own key covers only the kernel's text and the
`constexpr` globals that it names directly. Here each dotted name is followed to its value, and each
function to the names that it reads in turn. Whatever cannot be described in full is Unbounded.
"""

import builtins
import contextlib
import enum
import hashlib
import numbers
import sys
from collections import ChainMap
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import filterfalse
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import triton
from triton.language import constexpr, dtype
from triton.runtime.jit import JITCallable, JITFunction

from identity.integrations.triton import names
from identity.integrations.triton.names import Name

# What these define depends only on its arguments, or on the build of Triton, which is in the key.
_PURE = (
    "abc builtins collections copy dataclasses enum functools itertools math operator types typing"
)
_PURE_MODULES = {prefix + name for name in _PURE.split() for prefix in ("", "_")}
_IMPURE_BUILTINS = {"__import__", "compile", "eval", "exec", "globals", "id", "input", "vars"}
_LANGUAGES = ("triton.language", "triton.experimental.gluon.language")
_IMPURE_TRITON = ("triton.backends", "triton.knobs", "triton.runtime", "triton.testing")
_TARGET_INFO = "triton.language.target_info"
_MOST_VALUES = 20_000
_LONGEST_TEXT = 200
_STEPS_SHOWN = 3
_ABSENT = object()


class Unbounded(Exception):
    """The kernel's code may depend on something that cannot be put in a key.

    Its arguments lead from the kernel to that thing. The first few are in the program's own code.
    """

    def __str__(self) -> str:
        return ", ".join([*self.args[:-1][:_STEPS_SHOWN], self.args[-1]])


class Reads:
    """`found` has an entry for each function and class that was met, and each name they read."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self._labels: dict[int, tuple[str, object]] = {}  # The object keeps its id from reuse.
        self._budget = _MOST_VALUES

    def describe(self, value: object) -> str:
        """A text that differs for any two values that a kernel could tell apart."""
        self._budget -= 1
        if self._budget < 0:
            raise Unbounded(f"there are more than {_MOST_VALUES} values")
        text = self._describe(value)
        return text if len(text) <= _LONGEST_TEXT else short_hash(text)

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, int, float, str, bytes):
            return repr(value)
        if kind in (tuple, list):
            return f"{kind.__name__}({', '.join(map(self.describe, value))})"
        if kind in (set, frozenset):
            return f"set({', '.join(sorted(map(self.describe, value)))})"
        if kind is dict:
            return f"dict({', '.join(map(self.describe, value.items()))})"
        if isinstance(value, constexpr):
            return self.describe(value.value)
        if isinstance(value, dtype):
            return f"tl.{value}"
        if isinstance(value, enum.Enum):
            return f"{self.describe(kind)}({self.describe(value.value)})"
        if isinstance(value, numbers.Number):
            return f"{kind.__qualname__}({value!r})"
        if isinstance(value, ModuleType):
            if not _is_pure_module(value.__name__):
                raise Unbounded(f"the module {value.__name__} is used as a whole")
            return value.__name__
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, MethodType | JITCallable) and hasattr(value, "__func__"):
            return self.describe((value.__self__, value.__func__))
        if isinstance(value, JITCallable | FunctionType | type):
            return self._definition(value)
        if isinstance(value, MethodDescriptorType | WrapperDescriptorType):
            return f"{self.describe(value.__objclass__)}.{value.__name__}"
        if isinstance(value, BuiltinMethodType):
            return self._builtin(value)
        if hasattr(kind, "__get__") and hasattr(value, "__wrapped__"):  # such as a staticmethod
            return self.describe((kind, value.__wrapped__))
        return self._instance(value)

    def _builtin(self, function: Any) -> str:
        name, owner = str(function.__qualname__), function.__self__
        if not isinstance(owner, ModuleType | None):
            return f"{self.describe(owner)}.{function.__name__}"
        if not _is_trusted(function) or name in _IMPURE_BUILTINS:
            raise Unbounded(f"{function.__module__}.{name} may give anything")
        return name

    def _instance(self, value: Any) -> str:
        """The pickle protocol gives all of an object's state, and fails if some of it is hidden."""
        try:
            state = value.__reduce_ex__(2)
        except Exception:
            raise Unbounded(f"a {type(value).__qualname__} has hidden state") from None
        if isinstance(state, str) and not callable(value):  # It is a constant, as torch.float16 is.
            return f"{type(value).__module__}.{state}"
        kind = self.describe(type(value))
        if isinstance(state, str):
            raise Unbounded(f"{state} may give anything")
        parts = [list(part) if isinstance(part, Iterator) else part for part in state[1:]]
        return f"{kind}{self.describe(parts)}"

    def _definition(self, defined: Any) -> str:
        # A function that is made inside another holds that one's arguments.
        is_made = isinstance(defined, FunctionType) and "<locals>" in defined.__qualname__
        if _is_trusted(defined) and not is_made:
            name = f"{defined.__module__}.{defined.__qualname__}"
            if defined.__module__ == _TARGET_INFO:  # It asks the driver, and not the compiler.
                return f"{name} on {sys.modules[_TARGET_INFO].current_target()}"
            return name
        if id(defined) not in self._labels:
            label = defined.__name__
            while label in self.found:
                label += "'"
            self._labels[id(defined)], self.found[label] = (label, defined), ""
            self.found[label] = short_hash(self._content(defined, label))
        return self._labels[id(defined)][0]

    def _content(self, defined: Any, label: str) -> str:
        if isinstance(defined, type):
            return self._class(defined)
        function = defined.fn if isinstance(defined, JITCallable) else defined
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure = {name: cell.cell_contents for name, cell in cells.items()}
        if _is_trusted(defined):
            return self.describe((defined.__qualname__, closure))
        scope = ChainMap(closure, defined.__globals__, vars(builtins))
        if isinstance(defined, JITFunction):
            text, used = f"{defined.src}{defined.noinline}", names.in_source(defined.src)
        else:
            text = f"{sys.implementation.cache_tag}{_bytecode(function.__code__)}"
            used = names.in_code(function.__code__)
        for module in filterfalse(_is_pure_module, used.imported):
            raise Unbounded(f"{module} is imported inside a function")
        for name in used.read:
            root = scope.get(name[0], _ABSENT)
            if name[0] not in used.assigned or _shows_through(root, name):
                self._read(label, name, root)
        return text + self.describe((function.__defaults__, function.__kwdefaults__, _own(defined)))

    def _read(self, reader: str, name: Name, value: Any) -> None:
        for attribute in name[1:]:
            inner = getattr(value, attribute, _ABSENT)
            if inner is _ABSENT and not isinstance(value, ModuleType):
                break  # Triton looks inside a constexpr, so all of this value counts.
            value = inner
        subject = f"{reader} reads {'.'.join(name)}"
        try:
            text = "nothing" if value is _ABSENT else self.describe(value)
        except Unbounded as error:
            raise Unbounded(subject, *error.args) from None
        # An edit that calls another of Triton's functions shows as an edit already.
        self.found[f"[{subject}]" if text.startswith("triton.") else subject] = text

    def _class(self, cls: type) -> str:
        if cls in map(_c_owner, vars(cls).values()):
            raise Unbounded(f"{cls.__module__}.{cls.__qualname__} is not written in Python")
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in ("__repr__", "__hash__", "_abc_impl")
            and (not name.startswith("__") or isinstance(member, FunctionType | JITCallable))
        }
        return self.describe((cls.__bases__, members))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _own(function: Any) -> dict[str, object]:
    """The attributes that a program has put on a function, as in `activation.scale = 2`."""
    tritons = _tritons_attributes() if isinstance(function, JITCallable) else {"signature"}
    return {
        name: value
        for name, value in vars(function).items()
        if not (name.startswith("__") or name in tritons or hasattr(type(function), name))
    }


@cache
def _tritons_attributes() -> set[str]:
    def sample() -> None: ...

    kernel = JITFunction(sample)
    return {*vars(kernel), *kernel.create_binder.__code__.co_names}  # It sets some at a launch.


def _c_owner(member: object) -> object:
    """The class that a method which is written in C belongs to."""
    if isinstance(member, MethodDescriptorType | WrapperDescriptorType):
        return member.__objclass__
    return member.__self__ if isinstance(member, BuiltinMethodType) else None


def _is_pure_module(name: str) -> bool:
    return name in _PURE_MODULES or (name.startswith(_LANGUAGES) and name != _TARGET_INFO)


def _is_trusted(defined: Any) -> bool:
    """A wrapper takes the `__module__` of what it wraps, but keeps its own globals."""
    module = defined.__module__ or ""
    home = getattr(defined, "__globals__", {}).get("__name__", module)
    if home.partition(".")[0] != module.partition(".")[0]:
        return False
    is_tritons = module.partition(".")[0] == triton.__name__
    if isinstance(defined, type):  # Its instances are described by their state.
        return is_tritons or module in _PURE_MODULES
    return module in _PURE_MODULES or (is_tritons and not module.startswith(_IMPURE_TRITON))


def _shows_through(value: object, name: Name) -> bool:
    """Unlike Python, Triton reads a global until the local of that name has been assigned."""
    is_module = isinstance(value, ModuleType)
    return isinstance(value, constexpr | dtype | JITCallable) or (is_module and len(name) > 1)


def _bytecode(code: CodeType) -> str:
    constants = (
        _bytecode(each) if isinstance(each, CodeType) else Reads().describe(each)
        for each in code.co_consts
    )
    return repr((code.co_code, code.co_names, code.co_varnames, *constants))


def text_of(value: object) -> str:
    """For a value that only names something, so that one which cannot be described will do."""
    with contextlib.suppress(Exception):
        return value if isinstance(value, str) else Reads().describe(value)
    return type(value).__qualname__
