"""Dynamo, and the code that Inductor writes, as a tracer sees them."""

import linecache
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from identity.patching import replace, wrap
from identity.torch_internals import skipping_frames
from identity.torch_internals.parts import part

DYNAMO = "torch._dynamo.output_graph"
TRITON_KERNELS = "torch._inductor.runtime.triton_heuristics"
CPP_KERNELS = "torch._inductor.codecache"
GENERATED = "torch._inductor.runtime.compile_tasks."  # The names of its modules begin so.

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_SOURCES = re.compile(r"\s*# .*Source Nodes: \[(.*?)\]")
_CALLED = re.compile(r"([\w.]+?)(?:\.run)?\(")
_CPP_PARAMETERS = re.compile(r'extern "C" .*?\bkernel\((.*?)\)', re.DOTALL)


@part("stay out of torch.compile's way")
def pass_through(torch: Any) -> Callable[[Any], None]:
    """Dynamo will not compile such a function by itself, but still compiles what it calls."""
    return skipping_frames(torch, "DEFAULT")


def is_function(compiled: Any) -> bool:
    """Whether torch.compile has made a function, and not a module, a class or a decorator."""
    return isinstance(compiled, FunctionType) and hasattr(compiled, "_torchdynamo_orig_callable")


class Node(NamedTuple):
    """An operation of the program's, as Dynamo saw it."""

    target: str
    frames: Sequence[tuple[str, int]]  # innermost first
    module: str | None  # such as "L['self'].layers.0"
    module_class: str | None


def hook_graphs(dynamo: Any, undo: ExitStack, made: Callable[[str, dict[str, Node]], None]) -> None:
    """Call `made(name, nodes)` for each graph. The code that calls it has that global name."""

    def compile_graph(original: Any, output: Any, graph: Any, *rest: Any, **keywords: Any) -> Any:
        made(graph.meta.get("backend_id", ""), dict(_nodes(graph)))
        return original(output, graph, *rest, **keywords)

    wrap(undo, dynamo.OutputGraph, "call_user_compiler", compile_graph, "self", "gm")


def _nodes(graph: Any) -> Iterator[tuple[str, Node]]:
    for node in graph.graph.nodes:
        if node.op.startswith("call_"):
            found = _FRAME.findall(node.meta.get("stack_trace") or "")
            path, cls = [(None, None), *(node.meta.get("nn_module_stack") or {}).values()][-1]
            target = getattr(node.target, "__name__", str(node.target))
            frames = [(file, int(line)) for file, line in reversed(found)]
            yield node.name, Node(target, frames, path, getattr(cls, "__name__", None))


@cache
def call_at(code: CodeType, line: int) -> tuple[str, tuple[str, ...]]:
    """What a line of Inductor's calls, and the names of the nodes that this stands for."""
    called = _CALLED.search(linecache.getline(code.co_filename, line))
    for above in range(line - 1, max(line - 4, 0), -1):
        text = linecache.getline(code.co_filename, above)
        if sources := _SOURCES.match(text):
            return called[1] if called else "", tuple(filter(None, sources[1].split(", ")))
        if not text.lstrip().startswith(("#", "stream", "raw_stream")):
            break
    return called[1] if called else "", ()


class Launch(NamedTuple):
    run: Callable[[], Any]
    name: str | None  # None if only the line that calls it has it
    parameters: Sequence[str]  # Inductor names them in_ptr0, out_ptr0, in_out_ptr0 and ws_ptr.
    arguments: Sequence[Any]
    code: Callable[[], str]  # After the run, this tells the kernel from any other of its name.


def hook_triton_kernels(kernels: Any, undo: ExitStack, around: Callable[[Launch], Any]) -> None:
    def run(original: Any, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        signature = kernel.triton_meta["signature"]
        return around(
            Launch(
                lambda: original(kernel, *arguments, **keywords),
                kernel.inductor_meta.get("kernel_name"),
                [name for name, kind in signature.items() if kind != "constexpr"],
                arguments,
                lambda: _choice_of(kernel),
            )
        )

    wrap(undo, kernels.CachingAutotuner, "run", run, "self")


def _choice_of(kernel: Any) -> str:
    """Triton's own hash would also tell apart equal kernels of different graphs."""
    constants = {**kernel.triton_meta.get("constants", {}), **kernel.launchers[0].config.kwargs}
    chosen = (f"{name}={value}" for name, value in constants.items())
    return " ".join([*chosen, f"{zlib.crc32(kernel.fn.src.encode()):08x}"])


def hook_cpp_kernels(caches: Any, undo: ExitStack, around: Callable[[Launch], Any]) -> None:
    cls = caches.CppPythonBindingsCodeCache
    original = vars(cls)["load_pybinding_async"].__func__

    def load(owner: Any, types: Any, source: str, *rest: Any, **keywords: Any) -> Any:
        future = original(owner, types, source, *rest, **keywords)
        if owner is not cls or not (declared := _CPP_PARAMETERS.search(source)):
            return future
        names = [parameter.split()[-1] for parameter in declared[1].split(",")]
        code = caches.code_hash(source[source.index('extern "C"') :])[:12]

        def loaded() -> Any:
            kernel = future()
            return lambda *arguments: around(
                Launch(lambda: kernel(*arguments), None, names, arguments, lambda: code)
            )

        return loaded

    replace(undo, cls, "load_pybinding_async", classmethod(load))
