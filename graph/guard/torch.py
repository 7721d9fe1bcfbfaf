"""Watching PyTorch modules and optimizers, through weak references.

`read` runs before every replay, so its loops all run in C. `gc.get_referents` is there as the one
call that lists the contents of many dicts and lists at once.
"""

import weakref
from collections.abc import Iterator, Sequence
from gc import get_referents
from itertools import chain, compress
from operator import call, itemgetter
from typing import Any

import torch

from identity.graph.guard import values
from identity.graph.guard.values import Held
from identity.graph.guard.watching import Description, Watcher
from identity.graph.memory.torch_layout import fingerprinter

_address = torch._C.TensorBase.data_ptr
_training, _params = itemgetter("training"), itemgetter("params")
_CONTENTS = itemgetter("_modules"), itemgetter("_parameters"), itemgetter("_buffers")


def claims(item: object) -> bool:
    return issubclass(type(item), torch.nn.Module | torch.optim.Optimizer)


def claim(named: Sequence[tuple[str, Any]]) -> list[Watcher]:
    """Watchers for the modules and optimizers among `named`. A name may be empty."""

    def take(cls: type) -> list[tuple[str, Any]]:
        unique = {id(item): (name, item) for name, item in named if issubclass(type(item), cls)}
        return list(unique.values())

    modules, optimizers = take(torch.nn.Module), take(torch.optim.Optimizer)
    watchers: list[Watcher] = []
    names: dict[int, str] = {}
    for index, (name, module) in enumerate(modules):
        prefix = name or (f"{type(module).__name__}{index}" if len(modules) > 1 else "")
        watchers.append(_Module(prefix, module))
        if optimizers:
            names = {id(p): path for path, p in module.named_parameters(prefix)} | names
    for index, (name, optimizer) in enumerate(optimizers):
        title = name or "optimizer" + f" {index}" * (len(optimizers) > 1)
        watchers.append(_Optimizer(title, optimizer, names))
    return watchers


def _has_address(value: object) -> bool:
    return isinstance(value, torch.Tensor) and torch._C._has_storage(value)


class _Module:
    def __init__(self, prefix: str, module: Any) -> None:
        self._prefix, self._root = prefix, weakref.ref(module)
        self._plan([])

    def _tensors(self, root: Any) -> Iterator[tuple[str, Any]]:
        yield from root.named_parameters(self._prefix, remove_duplicate=False)
        yield from root.named_buffers(self._prefix, remove_duplicate=False)

    def tensors(self) -> Iterator[tuple[str, object]]:
        root = self._root()
        for name, tensor in () if root is None else self._tensors(root):
            yield name, tensor
            if tensor.is_leaf and tensor.grad is not None:
                yield f"{name}.grad", tensor.grad

    def describe(self) -> Description:
        root = self._root()
        modules = {} if root is None else dict(root.named_modules(prefix=self._prefix))
        self._plan(list(modules.values()))
        if root is None:
            return {}
        description: Description = {
            name: Held(_address(t)) for name, t in self._tensors(root) if _has_address(t)
        }
        # One line for `model.eval()`, not one for each of its layers.
        idle = [path for path, module in modules.items() if module.training != root.training]
        mode = "train" if root.training else "eval"
        title = self._prefix or type(root).__name__
        description[f"{title} mode"] = mode + f" except in {', '.join(idle)}" * bool(idle)
        return description

    def _plan(self, modules: list[Any]) -> None:
        """Note which modules have anything to read, so that `read` passes over the rest."""
        # A TorchScript module keeps its parameters in C++, where only `describe` finds them.
        self._scripted = any(not isinstance(module._parameters, dict) for module in modules)
        self._references = list(map(weakref.ref, modules))
        states = list(map(vars, modules))
        self._moded = ["training" in state for state in states]
        self._filled = [(get, [bool(get(state)) for state in states]) for get in _CONTENTS]
        self._fingerprint = fingerprinter(self._held(states))

    def _held(self, states: list[Any]) -> list[Any]:
        dicts: list[Any] = []
        for get, filled in self._filled:
            dicts += map(get, compress(states, filled))
        return get_referents(*dicts)

    def read(self) -> object:
        if self._scripted:
            return self.describe()
        states = list(map(vars, map(call, self._references)))
        modes = list(map(_training, compress(states, self._moded)))
        return modes, self._fingerprint(self._held(states))


class _Optimizer:
    def __init__(self, name: str, optimizer: Any, names: dict[int, str]) -> None:
        self._name, self._optimizer = name, weakref.ref(optimizer)
        self._titles = dict(enumerate(names.get(id(p)) for p in _all_parameters(optimizer)))
        self._fingerprint = fingerprinter([])

    def tensors(self) -> Iterator[tuple[str, object]]:
        if (optimizer := self._optimizer()) is None:
            return
        for index, parameter in enumerate(_all_parameters(optimizer)):
            title = self._titles.get(index) or f"parameter {index}"
            yield self._titles.get(index) or f"{self._name} {title}", parameter
            for key, value in optimizer.state.get(parameter, {}).items():
                yield f"{self._name} {key} of {title}", value
        yield from self._settings(optimizer)

    def _settings(self, optimizer: Any) -> Iterator[tuple[str, object]]:
        for index, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                if key not in ("params", "param_names"):
                    yield f"{self._name} {key} (group {index})", value

    def describe(self) -> Description:
        optimizer = self._optimizer()
        if optimizer is None:
            return {}
        self._fingerprint = fingerprinter(_held_by(optimizer))
        description: Description = {
            name: Held(_address(value)) for name, value in self.tensors() if _has_address(value)
        }
        for name, value in self._settings(optimizer):
            description.update(values.describe(name, value))
        description[f"{self._name} parameter count"] = len(list(_all_parameters(optimizer)))
        return description

    def read(self) -> object:
        optimizer = self._optimizer()
        if optimizer is None:
            return None
        settings = [
            value if type(value) in _PLAIN else _setting(value)
            for group in optimizer.param_groups
            for key, value in group.items()
            if key not in ("params", "param_names")
        ]
        return settings, self._fingerprint(_held_by(optimizer))


_PLAIN = frozenset(values.IMMUTABLE)


def _setting(value: Any) -> object:
    if type(value) is tuple and _PLAIN.issuperset(map(type, value)):
        return value
    return list(values.describe("", value))


def _all_parameters(optimizer: Any) -> Iterator[Any]:
    return chain.from_iterable(map(_params, optimizer.param_groups))


def _held_by(optimizer: Any) -> list[Any]:
    return get_referents(*map(_params, optimizer.param_groups), *optimizer.state.values())
