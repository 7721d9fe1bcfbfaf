"""The program's models, and the names of their parameters and buffers. None is kept alive."""

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from identity.patching import wrap
from identity.torch_internals import reading
from identity.trace.model import Key, Kind

_WRAPPERS = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
# What no optimizer steps, such as a served model's weights, is read this many bytes a step on
# average. So a small model's is read at every step.
_BYTES_A_STEP = 16 << 20

Named = list[tuple[Key, Any]]


class _Model(NamedTuple):
    owner: str
    holders: Sequence[tuple[str, "weakref.ref[Any]"]]  # the modules in it with tensors of their own
    parameters: int
    period: int  # in steps


class Models:
    def __init__(self, undo: ExitStack) -> None:
        # A module may define equality, so these go by its id.
        self._models: dict[int, _Model] = {}
        self._keys: dict[int, tuple[list[int], list[Key]]] = {}  # of an optimizer's parameters
        self._stepped: set[int] = set()
        self.paths: dict[int, str] = {}
        # Compiled code calls its modules unseen, and nothing calls a moving average of a model.
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        hooks = torch.nn.modules.module
        undo.callback(hooks.register_module_parameter_registration_hook(self._remember).remove)
        undo.callback(hooks.register_module_module_registration_hook(self._remember).remove)
        wrap(undo, torch.nn.Module, "__setstate__", self._remember_copy)

    def _remember(self, module: Any, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._made[id(module)] = module

    def _remember_copy(self, original: Any, module: Any, state: Any) -> None:
        original(module, state)
        self._remember(module)

    def add(self, module: Any, prefix: str = "") -> Named:
        """If the module is new, this gives its parameters and buffers."""
        if id(module) in self.paths:
            return []
        inside = [(plain_path(path), each) for path, each in module.named_modules()]
        if prefix:
            inside = [(f"{prefix}.{path}".rstrip("."), each) for path, each in inside]
        holders = [(path, weakref.ref(each)) for path, each in inside if any(_own(each))]
        known = {id(tensor) for _, tensor in self.state()} if holders else set()
        for path, each in inside:
            self._models.pop(id(each), None)  # A model takes the place of its parts.
            if id(each) not in self.paths:
                weakref.finalize(each, self._forget, id(each)).atexit = False
            self.paths[id(each)] = path
        model = _Model(class_of(module), holders, 0, 1)
        state = list(_state_of(model))
        if state:
            size = sum(tensor.numel() * tensor.itemsize for _, tensor in state)
            parameters = sum(key.kind == Kind.PARAMETER for key, _ in state)
            model = model._replace(parameters=parameters, period=size // _BYTES_A_STEP + 1)
            self._models[id(module)] = model
        return [(key._replace(kind=Kind.INITIAL), t) for key, t in state if id(t) not in known]

    def _add_the_uncalled(self) -> Named:
        """Each outermost module with parameters of which no part is known."""
        made = list(self._made.values())
        inner = {id(child) for each in made for child in each.children()}
        waiting, initial = [each for each in made if id(each) not in inner], []
        known = {id(tensor) for _, tensor in self.state()}
        for module in waiting:
            held = set(map(id, module.parameters()))
            if not held.isdisjoint(known):
                waiting += module.children() if held - known else ()
            elif held:
                is_twin = class_of(module) in (model.owner for model in self._models.values())
                initial += self.add(module, f"another {class_of(module)}" if is_twin else "")
                known |= held
        return initial

    def saved(self, module: Any) -> Named:
        """The parameters and buffers of a module whose state is being saved."""
        named = {id(tensor): key for key, tensor in self.state()}
        holders = [(plain_path(path), weakref.ref(each)) for path, each in module.named_modules()]
        state = _state_of(_Model(f"{class_of(module)}, as saved", holders, 0, 1))
        return [(named.get(id(tensor), key), tensor) for key, tensor in state]

    def _forget(self, number: int) -> None:
        for table in self.paths, self._models, self._keys:
            table.pop(number, None)

    def state(self) -> Iterator[tuple[Key, Any]]:
        for model in sorted(self._models.values(), key=lambda model: -model.parameters):
            yield from _state_of(model)

    def unstepped(self, step: int | None) -> Named:
        """What no optimizer steps, if it is due at this step. With None, all of it is."""
        due = (m for m in list(self._models.values()) if step is None or step % m.period == 0)
        return [pair for m in due for pair in _state_of(m) if id(pair[1]) not in self._stepped]

    def of_optimizer(self, optimizer: Any) -> tuple[Named, Named]:
        """Its parameters, and the initial values of any model that this brought to light."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        ids, initial = list(map(id, parameters)), []
        if (known := self._keys.get(id(optimizer))) is None or known[0] != ids:
            initial += self._add_the_uncalled()
            named = {id(tensor): key for key, tensor in reversed(list(self.state()))}
            owner = type(optimizer).__name__
            keys = [named.get(i) or Key(Kind.PARAMETER, owner, str(n)) for n, i in enumerate(ids)]
            pairs = zip(keys, parameters, strict=True)
            initial += [(k._replace(kind=Kind.INITIAL), p) for k, p in pairs if id(p) not in named]
            if known is None:
                weakref.finalize(optimizer, self._forget, id(optimizer)).atexit = False
            known = self._keys[id(optimizer)] = ids, keys
            self._stepped = {each for ids, _ in self._keys.values() for each in ids}
        return list(zip(known[1], parameters, strict=True)), initial


def _own(module: Any) -> Iterator[tuple[Kind, str, Any]]:
    for kind, items in zip((Kind.PARAMETER, Kind.BUFFER), reading.own_tensors(module), strict=True):
        for name, tensor in items:
            if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                yield kind, name, tensor


def _state_of(model: _Model) -> Iterator[tuple[Key, Any]]:
    seen = set()
    for path, reference in model.holders:
        for kind, name, tensor in _own(module) if (module := reference()) is not None else ():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield Key(kind, model.owner, f"{path}.{name}" if path else name), tensor


def plain_path(path: str) -> str:
    """The same whether or not the model is compiled or distributed."""
    parts = [part for part in path.split(".") if part not in _WRAPPERS]
    return ".".join(parts[1:] if parts[:1] == ["module"] else parts)


def class_of(module: Any) -> str:
    children = dict(module.named_children())
    if len(children) == 1 and not plain_path(next(iter(children))):
        return class_of(*children.values())
    return type(module).__name__


def used_by(function: Any, arguments: Sequence[Any]) -> list[Any]:
    """The modules that a function is given, is bound to or names."""
    near = [*arguments, getattr(function, "__self__", None)]
    if code := getattr(function, "__code__", None):
        near += gc.get_referents(*function.__closure__ or ())
        near += map(function.__globals__.get, code.co_names)
    return [each for each in near if issubclass(type(each), torch.nn.Module)]
