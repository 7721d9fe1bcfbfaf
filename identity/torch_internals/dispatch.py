"""The dispatcher and autograd, as a tracer sees them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from identity.torch_internals import hide_from_dynamo
from identity.torch_internals.parts import part, require

Handler = Callable[[Any, tuple[type, ...], tuple[Any, ...], dict[str, Any]], Any]


class Mode:
    """A dispatch mode that stays below the program's own, whenever it comes or goes.

    `with` would not do: a step may end inside a block of the program's, and PyTorch would then
    count us among the modes that turn torch.compile off.
    """

    def __init__(self, handler: Handler) -> None:
        self._mode = _mode_class()(handler)
        self._size, self._at, self._push, self._pop = _stack()

    def is_on(self) -> bool:
        """For this thread. It is off inside its own handler, and inside the compiler."""
        return any(self._at(depth) is self._mode for depth in range(self._size()))

    def turn(self, on: bool) -> None:
        modes = [self._pop(None) for _ in range(self._size())]
        others = [mode for mode in reversed(modes) if mode is not self._mode]
        for mode in [self._mode, *others] if on else others:
            self._push(mode)

    def refresh(self) -> None:
        """Have the thread's dispatch keys say again whether it has any mode."""
        is_on = self.is_on()
        self.turn(True)
        self.turn(is_on)

    @contextmanager
    def off(self) -> Iterator[None]:
        self.turn(False)
        try:
            yield
        finally:
            self.turn(True)


@part("see each operation")
def _mode_class(torch: Any) -> Callable[[Handler], Any]:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Tracing(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # PyTorch's way to do that imports Dynamo, and is slow at each call.

        def __torch_dispatch__(
            self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
        ) -> Any:
            return self.handler(operator, types, arguments, keywords or {})

    hide_from_dynamo()(Tracing.__torch_dispatch__)
    require(hasattr(TorchDispatchMode, "ignore_compile_internals"))
    return Tracing


@part("see each operation")
def _stack(torch: Any) -> tuple[Callable[..., Any], ...]:
    c = torch._C
    size = c._len_torch_dispatch_stack
    require(isinstance(size(), int))
    return (
        size,
        c._get_dispatch_stack_at,
        c._push_on_torch_dispatch_stack,
        c._pop_torch_dispatch_stack,
    )


@part("tell a run from a compiler's trace of it")
def is_rehearsal(torch: Any) -> Callable[[], bool]:
    """Gives whether the code is only being run to export, script or compile it."""
    c = torch._C
    keys = c._TorchDispatchModeKey.FAKE, c._TorchDispatchModeKey.PROXY

    def check() -> bool:
        has_modes = c._len_torch_dispatch_stack() and any(map(c._get_dispatch_mode, keys))
        return bool(has_modes or c._is_tracing())

    require(isinstance(check(), bool))
    return check


class Autograd(NamedTuple):
    task: Callable[[], int]  # the backward pass that this thread is in, or -1
    running: Callable[[], int | None]  # the number of the node that it is running
    newest: Callable[[], int]  # the number of the last node that this thread made


@part("match a backward operation with its forward one")
def autograd(torch: Any) -> Autograd:
    def running() -> int | None:
        node = torch._C._current_autograd_node()
        return None if node is None else int(node._sequence_nr())

    next_number = torch._C._autograd._get_sequence_nr
    found = Autograd(torch._C._current_graph_task_id, running, lambda: next_number() - 1)
    require((found.task() == -1) == (running() is None) and isinstance(found.newest(), int))
    return found


class Parameter(NamedTuple):
    name: str
    is_written: bool
    is_keyword: bool


class Schema(NamedTuple):
    namespace: str
    name: str
    parameters: list[Parameter]
    is_view: bool  # It changes or gives only a tensor's shape.
    is_seeded: bool


def schema_of(operator: Any) -> Schema:
    if not (schema := getattr(operator, "_schema", None)):  # It takes functions, as `cond` does.
        return Schema(operator.namespace, operator.name(), [], False, False)
    tags = {tag.name for tag in operator.tags}
    parameters = [
        Parameter(each.name, bool(each.alias_info and each.alias_info.is_write), each.kwarg_only)
        for each in schema.arguments
    ]
    namespace, _, name = schema.name.partition("::")
    is_view = operator.is_view or "inplace_view" in tags
    return Schema(namespace, name, parameters, is_view, "nondeterministic_seeded" in tags)


@part("keep an operation from noticing the trace")
def intercept(torch: Any) -> Callable[[ExitStack, str, Callable[..., Any]], None]:
    """Gives a function that has `around(operator, whole, ...)` run in a composite's place.

    `whole` is the composite itself, which would otherwise be taken apart before any mode saw it.
    """
    composite = torch._C.DispatchKey.CompositeImplicitAutograd

    def register(undo: ExitStack, name: str, around: Callable[..., Any]) -> None:
        operator = getattr(torch.ops.aten, name).default

        def whole(*arguments: Any, **keywords: Any) -> Any:
            if torch._C._dispatch_tls_is_dispatch_key_included(
                torch._C.DispatchKey.PythonDispatcher
            ):
                return operator.decompose(*arguments, **keywords)  # The compiler has its own.
            return operator._op_dk(composite, *arguments, **keywords)

        def kernel(*arguments: Any, **keywords: Any) -> Any:
            return around(operator, whole, *arguments, **keywords)

        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        for key in "AutogradCPU", "AutogradCUDA":
            library.impl(operator, kernel, key)
        hide_from_dynamo()(kernel)

    require(torch.ops.aten.matmul.default.has_kernel_for_dispatch_key(composite))
    return register
