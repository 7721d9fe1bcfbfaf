"""Every use of PyTorch's private parts. Any release may change them, so none is taken on trust.

Each part is a function that tries it on a sample, once, and then returns it. If the part is missing
or behaves differently, the function raises CaptureError that says what cannot be done.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from identity.errors import CaptureError, warn
from identity.patching import replace, wrap
from identity.torch_internals.parts import part, require, unrecognised
from identity.words import peek

INDUCTOR = "torch._inductor"
INDUCTOR_GRAPHS = "torch._inductor.cudagraph_trees"
INDUCTOR_LAUNCHER = "torch._inductor.runtime.static_triton_launcher"
MODULE_DICTS = ("_modules", "_parameters", "_buffers")
# Newer releases of Inductor begin a capture through a back end's context manager.
_BEGINNING_A_CAPTURE = (
    "identity.",
    "torch.cuda.",
    "torch._inductor.graph_tree_backend",
    "contextlib",
)
COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor", "torch.utils.cpp_extension")


@part("read its setting {0}")
def setting(torch: Any, name: str, answer: type, *arguments: str) -> Callable[[], Any]:
    """The C++ getter, which is ten times as quick as the property in torch.backends."""
    getter = getattr(torch._C, name if name.startswith("_") else f"_get_{name}")
    read: Callable[[], Any] = partial(getter, *arguments) if arguments else getter
    sample = read()
    require(isinstance(getattr(sample, "name", sample), answer))  # An enum stands for its name.
    return read


@part("tell whether a profiler is running")
def profiler_enabled(torch: Any) -> Callable[[], bool]:
    read: Callable[[], bool] = torch.autograd._profiler_enabled
    require(isinstance(read(), bool))
    return read


def skipping_frames(torch: Any, for_callees: str) -> Callable[[Any], None]:
    """Gives what has Dynamo skip a function's frames, and take that action for those it calls."""
    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, getattr(actions, for_callees))

    def skip(function: Any) -> None:
        frames.set_code_exec_strategy(function.__code__, strategy)

    skip(lambda: None)
    return skip


@part("hide a function from torch.compile")
def hide_from_dynamo(torch: Any) -> Callable[[Any], None]:
    """As torch.compiler.disable, but without the second that importing Dynamo takes."""
    skip = skipping_frames(torch, "SKIP")

    def hide(function: Any) -> None:
        skip(function)
        function._torchdynamo_disable = True

    return hide


@part("take a call's arguments apart")
def pytree(torch: Any) -> Any:
    from torch.utils import _pytree

    ((path, leaf),), structure = _pytree.tree_flatten_with_path({"a": [1]}, lambda node: False)
    require((_pytree.keystr(path), leaf) == ("['a'][0]", 1))
    require(_pytree.tree_map_only(int, str, _pytree.tree_unflatten([2], structure)) == {"a": ["2"]})
    return _pytree


# Tensors, storages and modules.


class Tensors(NamedTuple):
    without_overrides: Callable[[], AbstractContextManager[None]]  # of __torch_function__
    writes: Callable[[Any], int]  # counts the updates in place


@part("look at tensors")
def tensors(torch: Any) -> Tensors:
    found = Tensors(torch._C.DisableTorchFunction, attrgetter("_version"))
    with found.without_overrides(), torch.inference_mode(False):
        sample = torch.empty(1, device="cpu")
        require(found.writes(sample) < found.writes(sample.zero_()))
    return found


def _offset_of(value: int, base: int, words: int) -> int:
    """Where the C++ object at `base` holds a value, among its first words."""
    found = list((ctypes.c_uint64 * words).from_address(base))
    require(value in found)
    return found.index(value) * 8


@part("see that a tensor is freed")
def storage_words(torch: Any) -> Callable[[Any], tuple[int, int, object]]:
    """Gives the addresses of a storage's data pointer and size, and what keeps them readable.

    That is a C++ weak reference, which does not keep the storage's memory.
    """
    from torch.multiprocessing.reductions import StorageWeakRef

    def words(storage: Any) -> tuple[int, int, object]:
        reference = StorageWeakRef(storage)
        return reference.cdata + start, reference.cdata + size, reference

    sample = torch.UntypedStorage(12345, device="cpu")
    start, size = (_offset_of(value, sample._cdata, 10) for value in (sample.data_ptr(), 12345))
    start_word, size_word, reference = words(sample)
    require(start_word == sample._cdata + start)
    sample.resize_(54321)
    require((peek(start_word), peek(size_word)) == (sample.data_ptr(), 54321))
    del sample
    require(reference and not peek(start_word))
    return words


class TensorOffsets(NamedTuple):
    impl: int  # in a Python tensor, of its TensorImpl
    storage: int  # in a TensorImpl
    first: int  # in a TensorImpl, of the number of its first element in the storage
    data: int  # in a StorageImpl


@part("see that a tensor is replaced")
def tensor_offsets(torch: Any) -> TensorOffsets:
    with torch._C._DisableTorchDispatch():  # A replay asks for this, inside the program's modes.
        whole = partial(torch.empty, 2000, dtype=torch.float32, device="cpu")
        sample, other = whole()[1234:], whole()[7:]
    storage = sample.untyped_storage()
    at = TensorOffsets(
        _offset_of(sample._cdata, id(sample), 5),
        _offset_of(storage._cdata, sample._cdata, 22),
        _offset_of(1234, sample._cdata, 22),
        _offset_of(storage.data_ptr(), storage._cdata, 10),
    )
    sample.data = other
    impl = peek(id(sample) + at.impl)
    require(peek(peek(impl + at.storage) + at.data) + 4 * peek(impl + at.first) == other.data_ptr())
    return at


class GradientOffsets(NamedTuple):
    autograd: int  # in a TensorImpl, of its AutogradMeta, which may be null
    python: int  # in a TensorImpl, of its Python tensor
    grad: int  # in an AutogradMeta, of the gradient's TensorImpl
    requires_grad: int  # in an AutogradMeta, of the word that has this flag


@part("see that a gradient is replaced")
def gradient_offsets(torch: Any) -> GradientOffsets:
    def changed(base: int, count: int, change: Callable[[], object]) -> int:
        words = (ctypes.c_uint64 * count).from_address(base)
        before = list(words)
        change()
        (offset,) = (8 * at for at in range(count) if words[at] != before[at])
        return offset

    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        sample, gradient = (torch.empty(1, dtype=torch.float32, device="cpu") for _ in range(2))
        autograd = changed(sample._cdata, 22, sample.requires_grad_)
        meta = peek(sample._cdata + autograd)
        grad = changed(meta, 22, partial(setattr, sample, "grad", gradient))
        requires_grad = changed(meta, 22, partial(sample.requires_grad_, False))
    require(peek(meta + grad) == gradient._cdata)
    return GradientOffsets(autograd, _offset_of(id(sample), sample._cdata, 22), grad, requires_grad)


@part("see what a module holds")
def module_dicts(torch: Any) -> tuple[str, str, str]:
    """The attributes in which a module has its submodules, its parameters and its buffers."""
    sample = torch.nn.Module()
    sample.child = torch.nn.Module()
    sample.weight = torch.nn.Parameter(torch.empty(0, device="cpu"))
    sample.register_buffer("mean", torch.empty(0, device="cpu"))
    require([[*vars(sample)[name]] for name in MODULE_DICTS] == [["child"], ["weight"], ["mean"]])
    return MODULE_DICTS


# Streams, captures and the caching allocator. These samples need a GPU.


@part("read the current stream")
def raw_stream(torch: Any) -> Callable[[int], int]:
    """Gives the handle of a device's current stream, without making a Stream object."""
    read: Callable[[int], int] = torch._C._cuda_getCurrentRawStream
    require(read(torch.cuda.current_device()) == torch.cuda.current_stream().cuda_stream)
    return read


@part("recover from a failed capture")
def release_pool(torch: Any) -> Callable[[int, tuple[int, int]], None]:
    """Only a failed capture has a pool to release, so no sample can be tried on these two."""
    end, release = torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool

    def end_and_release(device: int, pool: tuple[int, int]) -> None:
        end(device, pool)
        release(device, pool)

    return end_and_release


def capture_stream(capture: Any) -> tuple[Any, Any]:
    """The stream of a torch.cuda.graph, and the context that makes it the current one."""
    try:
        return capture.capture_stream, capture.stream_ctx
    except AttributeError as error:
        raise CaptureError(unrecognised("find the stream of a capture", error)) from error


@part("list the allocator's blocks")
def snapshot(torch: Any) -> Callable[[tuple[int, int], bool], Any]:
    """Gives the allocator's snapshot of one pool, or with (0, 0) of all, with its trace or without.

    Some releases drop a reference to each argument that they never took (pytorch/pytorch#196366),
    which crashes once a pool's number is too large to be one of Python's shared integers. The
    sample shows whether this release does, and only then is each argument given one to drop.
    """
    take = torch._C._cuda_memorySnapshot
    # No pool has these numbers. They and False get spare references, so that the sample is safe.
    sample = (*(int(digits) for digits in ("4000000001", "4000000002")), False)
    for argument in sample * 8:
        _add_reference(argument)
    before = list(map(sys.getrefcount, sample[:2]))
    require(take(sample)["segments"] == [])
    dropped = {a - b for a, b in zip(before, list(map(sys.getrefcount, sample[:2])), strict=True)}
    require(dropped in ({0}, {1}))

    def of_pool(pool: tuple[int, int], traced: bool) -> Any:
        # A bool is never freed, so a reference too many does no harm, and it always gets one.
        for argument in (*pool, traced) if dropped == {1} else (traced,):
            _add_reference(argument)
        return take((*pool, traced))

    return of_pool


def segments() -> Callable[[tuple[int, int]], list[Any]]:
    """Gives the segments of one pool, or with (0, 0) of every pool."""
    take = snapshot()
    return lambda pool: take(pool, False)["segments"]


@part("trace the allocator")
def allocator_trace(torch: Any) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    """Gives whether the allocator is recording its history, and what turns that on or off."""
    is_on, record = torch._C._cuda_isHistoryEnabled, torch.cuda.memory._record_memory_history
    require(isinstance(is_on(), bool))
    return is_on, lambda on: record("all" if on else None, context=None, stacks="python")


def _add_reference(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


Hear = Callable[[], None]


@part("see that a workspace is freed")
def hook_frees(torch: Any) -> Callable[[ExitStack, Hear, Hear, Callable[[int], None]], None]:
    """Wraps the functions by which Python code frees a block that has no tensor.

    `workspaces()` is called after cuBLAS's are freed, `casts()` after autocast's are, and
    `deleting(address)` before a raw block is.
    """

    def hook(
        undo: ExitStack, workspaces: Hear, casts: Hear, deleting: Callable[[int], None]
    ) -> None:
        def clear(cleared: Hear, original: Callable[[], None]) -> None:
            original()
            cleared()

        def delete(original: Callable[[int], None], address: int) -> None:
            deleting(address)
            original(address)

        wrap(undo, torch._C, "_cuda_clearCublasWorkspaces", partial(clear, workspaces))
        wrap(undo, torch._C, "_cuda_cudaCachingAllocator_raw_delete", delete)
        wrap(undo, torch, "clear_autocast_cache", partial(clear, casts))
        hide_from_dynamo()(torch.clear_autocast_cache)

    heard: list[int] = []
    with ExitStack() as undo:
        hook(undo, lambda: None, lambda: None, heard.append)
        torch.cuda.caching_allocator_delete(0)  # Freeing a null pointer does nothing.
    require(0 in heard)
    return hook


# Inductor. A sample would need a compile, so the signatures are checked when they are wrapped. If
# an object then lacks an attribute, the program goes on, and we warn.


def hook_inductor_loads(
    launcher: Any, undo: ExitStack, loaded: Callable[[int, str, str], None]
) -> None:
    """Call `loaded(function, symbol, path)` for each cubin that the static launcher loads."""

    def function_on(kernel: Any, device: int) -> int | None:
        # From 2.14 on, a kernel may have one for each device.
        handle: int | None = kernel.function or getattr(kernel, "functions", {}).get(device)
        return handle

    def load_kernel(original: Callable[..., None], kernel: Any, device: int) -> None:
        try:  # Loading forgets the path, so it is read first.
            name, path, before = kernel.name, kernel.cubin_path, function_on(kernel, device)
        except AttributeError as error:
            warn(unrecognised("identify Inductor's kernels", error), once=load_kernel)
            return original(kernel, device)
        original(kernel, device)
        if not before and (handle := function_on(kernel, device)):
            loaded(handle, name, path)
        return None

    kernels = launcher.StaticallyLaunchedTritonKernel
    wrap(undo, kernels, "load_kernel", load_kernel, "self", "device")


def hook_inductor_unloads(
    launcher: Any, undo: ExitStack, unloading: Callable[[int, str], None]
) -> None:
    """Call `unloading(function, symbol)` before the static launcher unloads a kernel."""

    def close(original: Callable[[Any], None], kernel: Any) -> None:
        held = vars(kernel)  # A kernel whose constructor has failed is closed too.
        for handle in filter(None, [held.get("function"), *held.get("functions", {}).values()]):
            unloading(handle, kernel.name)
        original(kernel)

    if hasattr(kernels := launcher.StaticallyLaunchedTritonKernel, "close"):  # 2.11 never unloads.
        wrap(undo, kernels, "close", close, "self")


def is_inductor_capture() -> bool:
    """Whether the capture that this thread begins is one of Inductor's own."""
    frame = sys._getframe().f_back if INDUCTOR_GRAPHS in sys.modules else None
    while frame and str(frame.f_globals.get("__name__")).startswith(_BEGINNING_A_CAPTURE):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__") == INDUCTOR_GRAPHS)


def is_inductor_load(files: Collection[str]) -> bool:
    """`files` are those on the stack of a load, each as the last three parts of its path."""
    return "_inductor/runtime/triton_heuristics.py" in files


def is_inductor_trial(files: Collection[str]) -> bool:
    """Whether a kernel is loaded only to time a candidate, while its graph is being compiled."""
    return any(
        file in files
        for file in (
            "torch/_inductor/autotune_process.py",
            "torch/_inductor/scheduler.py",
            "torch/_inductor/select_algorithm.py",
            "_inductor/fx_passes/pad_mm.py",
        )
    )


def inductor_ptxas() -> str | None:
    """The ptxas that PyTorch ships, which Inductor uses unless TRITON_PTXAS_PATH names another."""
    if not (file := getattr(sys.modules.get(INDUCTOR_LAUNCHER), "__file__", None)):
        return None
    path = os.path.join(file.rsplit(os.sep, 3)[0], "bin", "ptxas")
    return path if os.access(path, os.X_OK) else None


def hook_inductor_captures(
    trees: Any, undo: ExitStack, captured: Callable[[Any, set[int]], None]
) -> None:
    """Call `captured(graph, starts)` with each new graph, and where its static inputs begin."""

    def record(original: Callable[..., Any], node: Any, model: Any, inputs: list[Any]) -> Any:
        try:
            graph, static = node.graph, map(inputs.__getitem__, node.static_input_idxs)
        except AttributeError as error:
            warn(unrecognised("leave its static inputs to Inductor", error), once=record)
            return original(node, model, inputs)
        # Some inputs are sizes or generators. The list is emptied during the capture.
        starts = {x.untyped_storage().data_ptr() for x in static if hasattr(x, "untyped_storage")}
        outputs = original(node, model, inputs)
        captured(graph, starts)
        return outputs

    wrap(undo, trees.CUDAGraphNode, "_record", record, "self", "model", "inputs")


# Settings. Which of them there are depends on the release and on the build.

# What these modules change, they change only when their caches are cold.
_COMPILERS = (
    "torch._dynamo.convert_frame",
    "torch._inductor.async_compile",
    "torch._inductor.codecache",
    "torch._inductor.compile_",
    "torch._inductor.runtime.",
)


def binding(name: str) -> Any:
    """One of PyTorch's C++ functions, or None if this build has none of that name."""
    return getattr(sys.modules["torch"]._C, name, None)


def is_compiling() -> bool:
    """Whether this thread is inside torch.compile's compiler.

    torch.compiler.is_compiling() answers for every thread at once, and only while Dynamo traces.
    """
    frame = sys._getframe().f_back if "torch._dynamo" in sys.modules else None
    while frame and not str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
        frame = frame.f_back
    return frame is not None


def is_compiling_graph() -> bool:
    """Whether this thread is inside Inductor's compile of one graph."""
    return hasattr(sys.modules["torch._inductor.virtualized"].V.graph, "orig_gm")


def hook_setters(torch: Any, undo: ExitStack, arounds: Mapping[str, Callable[..., Any]]) -> None:
    """Wrap each of these C++ functions that this build has, wherever PyTorch has put it."""
    # A property of torch.backends holds the setter that there was when it was imported.
    properties = [
        (value, "setter")
        for name, module in sys.modules.copy().items()
        if name.startswith("torch.backends")
        for value in vars(type(module)).values()
        if "setter" in getattr(value, "__dict__", ())
    ]
    undo.callback(_forget_dynamos_rules)
    for name, around in arounds.items():
        if original := binding(name):
            wrap(undo, torch._C, name, around)
            hide_from_dynamo()(wrapper := binding(name))
            for owner, attribute in (torch, name), *properties:
                if vars(owner).get(attribute) is original:
                    replace(undo, owner, attribute, wrapper)
    _forget_dynamos_rules()


def _forget_dynamos_rules() -> None:
    """Dynamo looks up once, by name, the functions that it may put in a graph."""
    rules = getattr(sys.modules.get("torch._dynamo.trace_rules"), "get_torch_obj_rule_map", None)
    if forget := getattr(rules, "cache_clear", None):
        forget()
