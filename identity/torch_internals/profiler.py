"""Whether PyTorch's profiler has CUPTI.

It takes CUPTI as its warm-up begins, but PyTorch calls it enabled only while it records, and only
on the thread that started it. Nothing lists the profilers, so the garbage collector finds them.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from identity.patching import wrap
from identity.torch_internals import profiler_enabled
from identity.torch_internals.parts import part, require


def is_in_use() -> bool:
    """Whether a profiler is warming up or recording. One that waits or has finished is not."""
    session, scheduled = _classes()
    return (
        profiler_enabled()()
        or any(map(_is_open, _instances(session)))
        or any(map(_is_warming_up_again, _instances(scheduled)))
    )


def hook_start(undo: ExitStack, starting: Callable[[], None]) -> None:
    """Call `starting()` just before a profiler takes CUPTI, perhaps twice."""

    def prepare(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        starting()
        return original(*arguments, **keywords)

    session, scheduled = _classes()
    wrap(undo, session, "_prepare_trace", prepare)
    # With its own CUPTI back end, PyTorch 2.16 takes CUPTI before it prepares a session.
    wrap(undo, scheduled, "prepare_trace", prepare)


@part("tell whether a profiler is warming up")
def _classes(torch: Any) -> tuple[type, type]:
    """The class of one session of profiling, and that which opens such sessions on a schedule."""
    session = torch.autograd.profiler.profile
    sample = session()  # It does nothing until it is entered.
    require(callable(sample._prepare_trace) and sample.kineto_results is None)
    require(sample.entered is False)
    require(sample.profiling_start_time_ns == sample.profiling_end_time_ns == 0)
    return session, torch.profiler.profile


def _instances(cls: type) -> list[Any]:
    """Every object refers to its class, and asking for those is quicker than listing all."""
    classes = [cls]
    for known in classes:
        classes += known.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), cls)]


def _is_open(session: Any) -> bool:
    # A disabled session has no such attributes. Both times are 0 during the first warm-up.
    is_entered = getattr(session, "entered", False)
    return is_entered and session.profiling_end_time_ns <= session.profiling_start_time_ns


def _is_warming_up_again(scheduled: Any) -> bool:
    """With `acc_events`, a later cycle reuses the first one's session, which looks finished."""
    action = getattr(scheduled, "current_action", None)
    if getattr(action, "name", None) != "WARMUP" or not scheduled.acc_events:
        return False
    # A profiler that was stopped during a warm-up keeps that action too. But stopping it there
    # records an empty cycle, so its last results have no step and no launch in them.
    results = getattr(scheduled.profiler, "kineto_results", None)
    names = (event.name() for event in results.events()) if results else ()
    return any(name.startswith("ProfilerStep#") or "Launch" in name for name in names)
