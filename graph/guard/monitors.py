"""The parts of a guard that are not about memory or `watch`: context, stream, code and policies."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from identity.cuda import device
from identity.cuda.demangling import prototype
from identity.cuda.driver import api, call
from identity.errors import DriverError, PolicyError
from identity.graph.guard.changes import Cause, Change, Monitor
from identity.graph.launches import LaunchSet
from identity.policies import declared
from identity.policies.routes import Candidate
from identity.records import diff
from identity.runtime import modules


def context(selects_device: bool) -> Monitor:
    """`selects_device`: a replay makes the graph's own device current, as PyTorch's does."""
    handle = call("cuCtxGetCurrent")
    number, ordinal = int(call("cuCtxGetId", handle)), device.current_ordinal()
    # Not through `call`, which would treble its cost. The null context means the current one.
    read = partial(api().cuCtxGetId, api().CUcontext(0))

    def changes() -> Iterator[Change]:
        try:
            here, now = call("cuCtxGetCurrent"), device.current_ordinal()
            # A thread that has no context yet gets the captured one with its first launch.
            if not int(here) or (selects_device and now != ordinal):
                here, now = handle, ordinal
            if int(call("cuCtxGetId", here)) == number:
                return
        except DriverError:
            yield Change(Cause.CONTEXT, "the context", "was destroyed")
            return
        if now != ordinal:
            yield Change(Cause.CONTEXT, "the current device", f"{ordinal} -> {now}")
        else:
            yield Change(Cause.CONTEXT, "the context", "is not the one that was captured in")

    return Monitor([read], changes)


def stream(captured: int, current: Callable[[], int]) -> Monitor:
    def changes() -> Iterator[Change]:
        if (now := current()) != captured:
            yield Change(Cause.STREAM, "the stream", f"{captured:#x} -> {now:#x}")

    return Monitor([current], changes)


def code(kernels: Mapping[tuple[modules.Module, str], int]) -> Monitor:
    """`kernels` are those from our artifacts, each with its number of launches."""
    # Several versions may have been loaded before the capture, and it was free to use any.
    latest = {kernel: modules.current(*kernel) for kernel in kernels}

    def changes() -> Iterator[Change]:
        for (module, symbol), count in kernels.items():
            now, name = modules.current(module, symbol), prototype(symbol).name
            if not module.loaded:
                what = "was unloaded"
            elif now and now not in (module, latest[module, symbol]):
                if now.artifact.digest == module.artifact.digest:
                    continue  # an edit, such as of a comment, that left the code as it was
                what = (
                    f"was loaded anew: {module.artifact.digest[:12]} -> {now.artifact.digest[:12]}"
                )
            else:
                continue
            yield Change(Cause.CODE, f"{name} in {module.artifact.name}", what, (name,) * count)

    return Monitor([modules.revision] if kernels else [], changes)


def candidates(launches: LaunchSet) -> Iterator[Candidate]:
    for kernel in launches.kernels:
        yield Candidate("capture", kernel.name, kernel.code, kernel.route)


def policies(
    captured: Sequence[declared.LivePolicy], launches: LaunchSet, ordinal: int | None
) -> Monitor:
    """A policy that was declared after the capture matters only if it would have refused it."""
    readers: list[Callable[[], object]] = [declared.declarations]
    if "torch" in sys.modules and any(policy.name == declared.TORCH for policy in captured):
        from identity.policies import numerics

        readers += numerics.readers()

    def changes() -> Iterator[Change]:
        now = {policy.name: policy for policy in declared.live(ordinal)}
        for before in captured:
            subject, after = f"policy {before.name}", now.get(before.name)
            if after is None:
                yield Change(Cause.POLICY, subject, "was withdrawn")
            elif after.digest != before.digest:
                fields = "; ".join(map(str, diff(before.settings, after.settings)))
                yield Change(Cause.POLICY, subject, fields or "is another kind of record")
        try:
            declared.admit(candidates(launches), ordinal)
        except PolicyError as error:
            yield Change(Cause.POLICY, "a launch", f"is now refused: {error}")

    return Monitor(readers, changes)
