"""Watching PyTorch modules and optimizers, through weak references.

`read` runs before every replay, so its loops all run in C. `gc.get_referents` is there as the one
call that lists the contents of many dicts and lists at once.
"""

import marshal
import weakref
from collections.abc import Callable, Iterator, Sequence
from gc import get_referents
from itertools import chain, compress
from operator import call, itemgetter
from typing import Any

import numpy
import torch

from identity import torch_internals
from identity.graph.guard import values
from identity.graph.guard.values import Description, Held, Watcher
from identity.words import gather

_training, _params = itemgetter("training"), itemgetter("params")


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
        title = name or (f"optimizer {index}" if len(optimizers) > 1 else "optimizer")
        watchers.append(_Optimizer(title, optimizer, names))
    return watchers


def _addresses(named: Iterator[tuple[str, object]]) -> Description:
    tensors = torch_internals.tensors()
    return {
        name: Held(tensors.address(value))
        for name, value in named
        if isinstance(value, torch.Tensor) and tensors.has_storage(value)
    }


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
        description = _addresses(self._tensors(root))
        # The modes are described together, so that `model.eval()` is one change and not one a
        # layer.
        others = [path for path, module in modules.items() if module.training != root.training]
        mode = "train" if root.training else "eval"
        title = self._prefix or type(root).__name__
        description[f"{title} mode"] = f"{mode} except in {', '.join(others)}" if others else mode
        return description

    def _plan(self, modules: list[Any]) -> None:
        """Note which modules have anything to read, so that `read` passes over the rest."""
        self._references = list(map(weakref.ref, modules))
        states, getters = list(map(vars, modules)), torch_internals.module_dicts()
        # A TorchScript module keeps its parameters in C++, where only `describe` finds them.
        self._scripted = any(not isinstance(getters[1](state), dict) for state in states)
        self._moded = ["training" in state for state in states]
        self._filled = [(get, [bool(get(state)) for state in states]) for get in getters]
        self._placement = _placement_reader(self._held(states))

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
        return modes, self._placement(self._held(states))


class _Optimizer:
    def __init__(self, name: str, optimizer: Any, names: dict[int, str]) -> None:
        self._name, self._optimizer = name, weakref.ref(optimizer)
        self._titles = dict(enumerate(names.get(id(p)) for p in _all_parameters(optimizer)))
        self._placement = _placement_reader([])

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
        self._placement = _placement_reader(_held_by(optimizer))
        description = _addresses(self.tensors())
        for name, value in self._settings(optimizer):
            description.update(values.describe(name, value))
        description[f"{self._name} parameter count"] = len(list(_all_parameters(optimizer)))
        return description

    def read(self) -> object:
        optimizer = self._optimizer()
        if optimizer is None:
            return None
        plain, others = [], []
        for group in optimizer.param_groups:
            for key, value in group.items():
                kind = type(value)
                if kind in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, value))):
                    plain.append(value)
                elif key not in ("params", "param_names"):
                    others.append((len(plain), *values.describe("", value)))
        # Unlike ==, marshal tells 2 from 2.0 and 0.0 from -0.0, and it is as quick.
        return marshal.dumps(plain, 2), others, self._placement(_held_by(optimizer))


_PLAIN = frozenset(values.IMMUTABLE)


def _all_parameters(optimizer: Any) -> Iterator[Any]:
    return chain.from_iterable(map(_params, optimizer.param_groups))


def _held_by(optimizer: Any) -> list[Any]:
    return get_referents(*map(_params, optimizer.param_groups), *optimizer.state.values())


def _placement_reader(objects: list[Any]) -> Callable[[list[Any]], object]:
    """A function of a list that tells which objects it holds, and where its tensors' data is.

    `data_ptr()` takes 75 ns, and reading the word behind it takes 2. The function holds no object.
    It is safe because each step follows only pointers that the step before found unchanged, in
    objects that its argument keeps alive.
    """
    impl, storage, offset = torch_internals.tensor_offsets()
    tensors = [item for item in objects if isinstance(item, torch.Tensor)]
    if not tensors:
        return _identities
    impls = map(torch_internals.tensors().impl, tensors)
    read_impls = gather([id(tensor) + impl for tensor in tensors])
    read_data = gather([base + at for base in impls for at in (storage, offset)])
    planned_identities, planned_impls = _identities(objects), read_impls()

    def read(objects: list[Any]) -> object:
        if _identities(objects) != planned_identities or read_impls() != planned_impls:
            return object()  # This reading says nothing of the data, so it must equal no other.
        return planned_identities, planned_impls, read_data()

    return read


def _identities(objects: list[Any]) -> bytes:
    return numpy.fromiter(objects, object, len(objects)).tobytes()
