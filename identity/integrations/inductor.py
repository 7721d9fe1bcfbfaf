"""torch.compile: a code identity for its kernels, and no alarm for what it checks itself."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from identity.integrations.cubins import Loaded
from identity.patching import wrap


def attach_launcher(launcher: Any, undo: ExitStack) -> None:
    """The static launcher loads Triton's cubins behind Triton's back."""
    loaded = Loaded(undo)

    def function_on(kernel: Any, device: int) -> int | None:
        # From 2.14 on, a kernel may have one for each device.
        handle: int | None = kernel.function or getattr(kernel, "functions", {}).get(device)
        return handle

    def load_kernel(original: Callable[..., None], kernel: Any, device: int) -> None:
        path, before = kernel.cubin_path, function_on(kernel, device)  # loading forgets the path
        original(kernel, device)
        if not before and (handle := function_on(kernel, device)):
            loaded.note(handle, kernel.name, path)

    wrap(
        undo, launcher.StaticallyLaunchedTritonKernel, "load_kernel", load_kernel, "self", "device"
    )


def attach_graphs(trees: Any, undo: ExitStack) -> None:
    wrap(undo, trees.CUDAGraphNode, "_record", _record, "self", "model", "inputs")


def _record(original: Callable[..., Any], node: Any, model: Any, inputs: list[Any]) -> Any:
    """Inductor replays a graph only if its static inputs, such as weights, are where they were.

    They need not be the same tensors: a new key-value cache often lands on the last one's address.
    """
    static = map(inputs.__getitem__, node.static_input_idxs)  # some are sizes or generators
    starts = {x.untyped_storage().data_ptr() for x in static if hasattr(x, "untyped_storage")}
    outputs = original(node, model, inputs)
    if guard := getattr(node.graph, "guard", None):
        guard.exempt(starts)
    return outputs
