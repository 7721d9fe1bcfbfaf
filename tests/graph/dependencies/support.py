"""A guard for a step that runs on the CPU, as if each of its operations were a launch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from identity.graph import LaunchSet
from identity.graph.dependencies.learning import Learning
from identity.graph.guard import watching
from identity.graph.guard.changes import Checks
from identity.graph.guard.guard import Guard
from identity.graph.memory import torch as torch_memory
from identity.graph.memory.allocations import Binding, Usage
from identity.graph.recording import torch as for_torch
from identity.graph.recording import variables
from identity.torch_internals.reading import inner
from tests.graph.support import told


class _Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bindings, self.own, self._made = {}, set(), {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if not operation.is_view:
            for tensor in self._tensors(arguments):
                self._use(tensor)
            for tensor in self._tensors(result):
                if tensor.untyped_storage().data_ptr() not in self.bindings:
                    self._made[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
                self._use(tensor)
        return result

    def _tensors(self, tree):
        """A number in a tensor is passed by value."""
        found = (t for t in tree_leaves(tree) if isinstance(t, torch.Tensor))
        plain = (part for t in found for part in inner(t) or [t])
        return [t for t in plain if t.untyped_storage().nbytes() > t.itemsize]

    def _use(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._made:
            return self.own.add(tensor.data_ptr())
        binding = Binding(torch_memory.track_storage(storage), None, True, {0: "k"})
        return self.bindings.setdefault(storage.data_ptr(), binding).addresses.add(
            tensor.data_ptr()
        )


def guarded(step, watch=None, strict=True, **keywords):
    """Strict by default, so that `changes()` shows what was learnt."""
    watchers, learning = watching.watchers(watch), Learning(lambda tensor: None)
    try:
        with _Launches() as launches:
            step()
        names = learning.stop(watchers.living(), variables.holders)
    finally:
        learning.close()
    bindings, checks = list(launches.bindings.values()), Checks([], [])
    for binding in bindings:
        binding.name = names.get(binding.allocation.start)
    learnt = learning.finish(usage := Usage(bindings, launches.own))
    for_torch.add_objects(checks, learnt, usage)
    guard = Guard(
        LaunchSet(()),
        bindings,
        place="train.py:41",
        locator=None,
        watchers=watchers.values,
        monitors=[*checks.firm, *(checks.doubts if strict else ())],
        doubts=() if strict else checks.doubts,
        gradients=lambda: for_torch.gradients(learnt.gradients),
        **keywords,
    )
    assert guard.changes() == guard.changes() == (), told(guard)
    return guard


def serving(model, *inputs, **keywords):
    with torch.no_grad():
        return guarded(lambda: model(*inputs), **keywords)


class Descent(torch.optim.Optimizer):
    """Like a capturable optimizer, it counts nothing on the host."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3, "betas": (0.9, 0.999)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if parameter.grad is not None:
                    average = state.setdefault("exp_avg", torch.zeros_like(parameter))
                    average.lerp_(parameter.grad, 1 - group["betas"][0])
                    parameter.sub_(average, alpha=group["lr"])
