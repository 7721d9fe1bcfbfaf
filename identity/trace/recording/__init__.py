"""Tracing a program that knows nothing of it. No fault in here may stop that program."""

from contextlib import ExitStack
from typing import Any

from identity.integrations.imports import ImportHook
from identity.trace import marks
from identity.trace.plan import Plan
from identity.trace.recording.writer import Writer


def start(plan: Plan, role: str, undo: ExitStack) -> Writer:
    """The trace begins when the program has imported PyTorch."""
    writer = Writer(plan, role)

    def attach(torch: Any) -> None:
        with writer.excusing():
            from identity.trace.recording import hooks

            hooks.attach(plan, writer, undo)

    hook = ImportHook({"torch": attach})
    hook.start()
    undo.callback(hook.stop)
    undo.callback(setattr, marks, "listener", None)
    undo.callback(writer.abandon)
    return writer
