"""Where in the user's program an operation is: its module, file and line."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from identity.runtime.imported import is_own, is_own_code
from identity.torch_internals import compiled, dispatch
from identity.torch_internals.compiled import Node
from identity.trace.model import Place
from identity.trace.recording import models

Nodes = Mapping[str, Node]
# The user's file and line, the nodes of the compiled graph, and the frame of Inductor's code.
_Outside = tuple[str | None, int | None, Nodes, FrameType | None]
_NO_NODES: Nodes = {}
NOWHERE = Place()
_place = lru_cache(maxsize=1 << 16)(Place)  # New ones would keep the garbage collector busy.
# The backward of each of these has another name, and may add with atomics.
_IN_BACKWARD = {
    "index_select": "index_add",
    "gather": "scatter_add",
    "getitem": "index_put",
    "scaled_dot_product_attention": "attention_backward",
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], "convolution"),
}
_SOURCE_NAME = re.compile(r"^[LG]\['(\w+)'\]")
_MOST_NODES = 1 << 20


@dataclass(slots=True)
class ModuleCall:
    module: Any
    outside: _Outside | None = None


class Places:
    def __init__(self, known: models.Models) -> None:
        self._models, self._autograd = known, dispatch.autograd()
        self.calls: list[ModuleCall] = []  # outermost first
        self.call_code: CodeType | None = None  # of the function that adds to those
        self._graphs: dict[str, Nodes] = {}
        self._codes: dict[int, tuple[CodeType, bool, bool, Nodes]] = {}
        # Each thread numbers its nodes, so those that a checkpoint makes again are kept apart.
        self._forward: dict[int, Place] = {}
        self._again: dict[int, Place] = {}
        self._nodes: dict[Place, Nodes] = {}  # of the graph that was last called at each
        self._outer_task = -1
        self.called = ""  # the kernel that the last place's line of generated code calls

    def add_graph(self, name: str, nodes: Nodes) -> None:
        self._graphs[name] = nodes

    def clear(self) -> None:
        """Some are kept, since a backward pass may be captured after its forward pass."""
        if len(self._forward) > _MOST_NODES // 16:
            self._forward.clear()
        self._again.clear()

    def passing(self) -> None:
        """A view is not recorded, but its backward may be."""
        if self._autograd.newest() not in self._forward and self._autograd.task() == -1:
            self.here()

    def here(self) -> Place:
        calls, autograd = self.calls, self._autograd
        file, line, nodes, generated = self._walk(sys._getframe(2), len(calls) - 1)
        task = autograd.task()
        if task == -1 or (calls and torch.is_grad_enabled()):
            module = calls[-1].module if calls else None
            path, cls = self._models.paths.get(id(module)), type(module).__name__ if calls else None
            place = _place(path, cls, file, line, task != -1)
            made = self._forward if task == -1 else self._again
            self._outer_task = task
            if len(made) < _MOST_NODES:
                made.setdefault(autograd.newest(), place)
                if nodes:
                    self._nodes[place] = nodes
        else:
            made = self._again if self._outer_task not in (-1, task) else self._forward
            number = autograd.running()
            # A view that only reshapes has no entry, and is at the next operation that has one.
            near = () if number is None else range(number, number + 4)
            forward = next(filter(None, map(made.get, near)), NOWHERE)
            place, nodes = _place(*forward[:-1], True), self._nodes.get(forward, _NO_NODES)
        self.called = ""
        if generated:
            self.called, sources = compiled.call_at(generated.f_code, generated.f_lineno)
            return self._of_nodes(place, nodes, sources)
        return place

    def _walk(self, frame: FrameType | None, depth: int) -> _Outside:
        """Outwards, as far as the user's code. What is outside a module's call is found once."""
        nodes, generated, codes = _NO_NODES, None, self._codes
        while frame:
            code = frame.f_code
            if code is self.call_code and 0 <= depth < len(self.calls):
                call = self.calls[depth]
                call.outside = call.outside or self._walk(frame.f_back, depth - 1)
                return *call.outside[:2], nodes or call.outside[2], generated
            # A code object is slow to hash. The entry keeps it, and so its id, alive.
            _, is_users, is_generated, graph = codes.get(id(code)) or self._classify(frame)
            nodes = nodes or graph
            if is_users:
                return code.co_filename, frame.f_lineno, nodes, generated
            if is_generated and not generated:
                generated = frame
            frame = frame.f_back
        return None, None, nodes, generated

    def _classify(self, frame: FrameType) -> tuple[CodeType, bool, bool, Nodes]:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        graph = next(filter(None, map(self._graphs.get, code.co_names)), _NO_NODES)
        is_users = is_own_code(module, code.co_filename)
        found = self._codes[id(code)] = code, is_users, module.startswith(compiled.GENERATED), graph
        return found

    def _of_nodes(self, outer: Place, nodes: Nodes, sources: tuple[str, ...]) -> Place:
        if not (node := _node_for(self.called, sources, nodes)):
            return outer
        file, line = next(_users(node), (outer.file, outer.line))
        if not node.module:
            return outer._replace(file=file, line=line)
        path = _SOURCE_NAME.sub("", node.module).removeprefix(".")
        if outer.module:
            path = f"{outer.module}.{path}"
        return Place(models.plain_path(path), node.module_class, file, line, outer.is_backward)


def _node_for(called: str, sources: tuple[str, ...], nodes: Nodes) -> Node | None:
    """Kernels for the CPU, and most of a backward pass, have only their names to go by."""
    words = f"_{called.replace('.', '_')}_"
    named = [
        node
        for node in nodes.values()
        for name in (node.target.rstrip("_"), _IN_BACKWARD.get(node.target))
        if f"_{name}_" in words
    ]
    listed = [nodes[name] for name in sources if name in nodes]
    for found, is_certain in (
        (list(filter(_accumulates, listed)), True),
        (list(filter(_accumulates, named)), False),
        (listed, True),
        (named, False),
    ):
        if found and (is_certain or len({(*n.frames[:1], n.module) for n in found}) == 1):
            return found[-1]
    return None


def _accumulates(node: Node) -> bool:
    """Of the operations in one fused kernel, these are the likeliest to be asked about."""
    return bool(re.search("index|scatter|embedding|gather|setitem", node.target))


def _users(node: Node) -> Iterator[tuple[str, int]]:
    return ((file, line) for file, line in node.frames if _is_users_file(file))


@cache
def _is_users_file(file: str) -> bool:
    for name, module in sys.modules.copy().items():
        # To ask a lazy module for an attribute would import it.
        if type(module) is ModuleType and vars(module).get("__file__") == file:
            return is_own(name, file)
    return is_own("", file)
