"""What a step depends on besides its tensors: random generators, settings and options."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import torch

from identity import torch_internals
from identity.policies import frameworks, numerics
from identity.trace.fingerprints.values import MASK, of_bytes


class Generators:
    """The default random generators. Each starts at random, so an untouched one is left out."""

    def __init__(self) -> None:
        self._untouched = dict(self._of_host())

    def states(self) -> dict[str, int]:
        found = {name: state for name, state in self._of_host() if state != self._untouched[name]}
        for ordinal, generator in enumerate(torch.cuda.default_generators):
            if generator.get_offset():
                # Ranks, and runs, may be given different devices.
                is_current = ordinal == torch.cuda.current_device()
                name = "PyTorch on the GPU" if is_current else f"PyTorch on GPU {ordinal}"
                found[name] = state_of(generator)
        return found

    def _of_host(self) -> Iterator[tuple[str, int]]:
        yield "PyTorch", state_of(torch.default_generator)
        yield "Python", hash(random.getstate()[1]) & MASK  # Integers hash alike in every process.
        parts = np.random.get_state(legacy=False)["state"].values()
        data = (part.tobytes() if isinstance(part, np.ndarray) else b"%d" % part for part in parts)
        yield "NumPy", of_bytes(b" ".join(data))


def state_of(generator: Any) -> int:
    """A hash of its state. Call this only where no mode of PyTorch's is watching."""
    if generator.device.type == "cuda":
        return of_bytes(b"%d %d" % (generator.initial_seed(), generator.get_offset()))
    state = generator.get_state()
    return of_bytes(state.numpy().tobytes())


def generators_with(generator: Any) -> list[Any]:
    """The generators that an operation may draw from, since a custom one may not declare that."""
    found = [torch.default_generator, *filter(None, [generator])]
    if torch.cuda.is_initialized():
        found.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return found


@cache
def cpu_kernels() -> str:
    """PyTorch has each of its kernels for several instruction sets."""
    return f"CPU, {torch.backends.cpu.get_cpu_capability()}"


class Settings:
    """PyTorch's settings. They are read again only after one of their setters has been called."""

    def __init__(self, undo: ExitStack) -> None:
        self._all = {**numerics.changeable(), **frameworks.of_torch(torch)}
        self._now: Mapping[str, str] | None = None
        self._in_step: list[Mapping[str, str]] = []
        self._last: tuple[object, Mapping[str, str]] = None, {}  # Most steps are like the last.
        setters = {setter for setting in self._all.values() for setter in setting.setters}
        torch_internals.hook_setters(torch, undo, dict.fromkeys(setters, self._set))

    def _set(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._now = None
        return original(*arguments, **keywords)

    def now(self) -> Mapping[str, str]:
        if self._now is None:
            self._now = {
                name.removeprefix("torch "): value for name, value in frameworks.read(self._all)
            }
        return self._now

    def observe(self, settings: Mapping[str, str]) -> None:
        """Some of this step's work has been done under these."""
        if settings not in self._in_step:
            self._in_step.append(settings)

    def of_step(self) -> Mapping[str, str]:
        seen, self._in_step = self._in_step or [self.now()], []
        if seen != self._last[0]:
            names = dict.fromkeys(name for each in seen for name in each)
            values = (dict.fromkeys(each[name] for each in seen if name in each) for name in names)
            self._last = seen, dict(zip(names, map(", ".join, values), strict=True))
        return self._last[1]


def of_call(settings: Mapping[str, str]) -> Mapping[str, str]:
    enabled = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    types = " ".join(str(torch.get_autocast_dtype(on)).removeprefix("torch.") for on in enabled)
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    return {**settings, "autocast": types or "off", "device": device}


def options_of(optimizer: Any) -> dict[str, str]:
    groups = optimizer.param_groups
    return {
        f"the optimizer's {name}" + (f" in group {number}" if len(groups) > 1 else ""): str(value)
        for number, group in enumerate(groups)
        for name, value in group.items()
        if _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float)


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return None
