"""Launches that pass no dispatcher: Inductor's kernels, and the program's own in Triton."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from identity import torch_internals
from identity.integrations.imports import ImportHook
from identity.patching import wrap
from identity.torch_internals import compiled
from identity.torch_internals.compiled import Launch
from identity.torch_internals.dispatch import Mode
from identity.trace.recording.operations import calls
from identity.trace.recording.operations.recorder import Recorder
from identity.trace.recording.writer import Writer


def attach(recorder: Recorder, mode: Mode, writer: Writer, undo: ExitStack) -> None:
    def when_imported(hook: Callable[..., None], what: str, *rest: Any) -> Callable[[Any], None]:
        def attach_to(module: Any) -> None:
            try:
                hook(module, undo, *rest)
            except Exception as error:
                writer.gap(f"{what} could not be seen, in this release: {error!r}.")

        return attach_to

    around = partial(_compiled, recorder, mode, writer)
    hook = ImportHook(
        {
            compiled.DYNAMO: when_imported(
                compiled.hook_graphs, "The lines of compiled code", recorder.places.add_graph
            ),
            compiled.TRITON_KERNELS: when_imported(
                compiled.hook_triton_kernels, "Inductor's kernels", around
            ),
            compiled.CPP_KERNELS: when_imported(
                compiled.hook_cpp_kernels, "Inductor's kernels for the CPU", around
            ),
            "triton": when_imported(_hook_triton, "Triton's launches", recorder, mode, writer),
        }
    )
    hook.start()
    undo.callback(hook.stop)


def _compiled(recorder: Recorder, mode: Mode, writer: Writer, launch: Launch) -> Any:
    if recorder.is_on and mode.is_on():
        call = None
        with mode.off():
            with writer.excusing():
                place = recorder.places.here()
                call = calls.of_compiled_kernel(launch, launch.name or recorder.places.called)
            if call:
                return recorder.record(call, place)
    return launch.run()


def _hook_triton(
    triton: Any, undo: ExitStack, recorder: Recorder, mode: Mode, writer: Writer
) -> None:
    def run(original: Any, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("warmup") or not (recorder.is_on and mode.is_on()):
            return original(kernel, *arguments, **keywords)
        ran = []

        def launch() -> Any:
            ran.append(original(kernel, *arguments, **keywords))
            return ran[-1]

        call = None
        with mode.off():
            with writer.excusing():
                name, constants = _name_and_constants(kernel)
                given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
                fixed = {key: given.pop(key) for key in list(given) if key in constants}
                for option in set(given) - set(kernel.arg_names):
                    del given[option]
                call = calls.of_triton_kernel(
                    name, launch, given, partial(_code, kernel, fixed, ran)
                )
            return recorder.record(call) if call else launch()

    # An autotuner's trials are inside its own run, where our mode is off.
    for cls in triton.runtime.Autotuner, triton.runtime.JITFunction:
        wrap(undo, cls, "run", run)
        torch_internals.hide_from_dynamo()(cls.run)


def _name_and_constants(kernel: Any) -> tuple[str, set[str]]:
    while hasattr(kernel, "fn") and not hasattr(kernel, "params"):  # The interpreter's has none.
        kernel = kernel.fn
    parameters = getattr(kernel, "params", ())
    return kernel.__name__, {each.name for each in parameters if each.is_constexpr}


def _code(kernel: Any, constants: dict[str, Any], ran: list[Any]) -> str:
    """The hash is of the source and the options, wherever the file is."""
    chosen = {**constants, **getattr(getattr(kernel, "best_config", None), "kwargs", {})}
    plain = (f"{k}={v}" for k, v in chosen.items() if isinstance(v, int | float | str))
    return " ".join([*plain, str(getattr(ran[-1], "hash", ""))[:12]])
