"""The choices of `triton.autotune`.

An autotuner that is to cache its results calls `check_disk_cache` when it meets a new key, and at
no other time. So every autotuner is made to call it, and a launch passes no code of ours.
"""

import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from math import inf
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITCallable

from identity import patching
from identity.cache import choices
from identity.choices import Choice, Tuner, Value
from identity.integrations.loads import drain
from identity.integrations.triton.reads import Reads, short_hash, text_of
from identity.patching import wrap
from identity.records import replace
from identity.runtime import registry

_ASKED = "cache_results"  # The program's own wish stays in the instance, under the same name.


class _Winners(dict[Any, Any]):
    """A tuner's cache. Some libraries fill it themselves, from the results of an earlier tuning."""

    tuner: Any = None  # It is None while the tuner itself is choosing.

    def __setitem__(self, key: Any, config: Any) -> None:
        if self.tuner and key not in self and isinstance(config, triton.Config):
            question = _question(self.tuner, key, self.tuner.configs)
            choices.recall(replace(question, value=value_of(config)))
        super().__setitem__(key, config)

    update: Any = MutableMapping.update  # That of dict would not call the method above.

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs save this cache, and must get a plain dict."""
        return dict, (dict(self),)


def attach(_: Any, undo: ExitStack) -> None:
    wrap(undo, Autotuner, "__init__", _watch_cache, "self")
    wrap(undo, Autotuner, "check_disk_cache", _choose, "self", "tuning_key", "configs", "bench_fn")
    always = property(lambda _: True, lambda tuner, wish: vars(tuner).update({_ASKED: wish}))
    setattr(Autotuner, _ASKED, always)
    undo.callback(delattr, Autotuner, _ASKED)


def _watch_cache(original: Callable[..., None], tuner: Any, *rest: Any, **keywords: Any) -> None:
    original(tuner, *rest, **keywords)
    tuner.cache = _Winners()
    tuner.cache.tuner = tuner


def value_of(config: Any) -> Value:
    return {name: text_of(value) for name, value in config.all_kwargs().items()}


def _choose(
    original: Callable[..., bool],
    tuner: Any,
    key: tuple[Any, ...],
    configs: Sequence[Any],
    bench: Callable[[], None],
) -> bool:
    """Returns whether nothing was timed."""
    timed = []

    def time() -> None:
        timed.append(True)
        bench()

    def tune() -> Value:
        tuner.cache.pop(key, None)
        if vars(tuner).get(_ASKED):
            try:
                original(tuner, key, configs, time)
            except (ValueError, KeyError, TypeError):
                if timed:  # Otherwise Triton's file of timings is damaged.
                    raise
        if key not in tuner.cache:
            time()
        return value_of(tuner.cache[key])

    def use(value: Value) -> Value | None:
        chosen = next((config for config in configs if value_of(config) == value), None)
        return value if chosen and _crown(tuner, chosen, bench) else None

    question = _question(tuner, key, configs)
    met = vars(tuner).setdefault("identity_keys", set())
    with ExitStack() as undo:
        if isinstance(tuner.cache, _Winners):
            patching.replace(undo, tuner.cache, "tuner", None)
        if key in met and not choices.pin.values(question):
            # The program has cleared the tuner's cache, so it wants new timings.
            registry.add_choice(replace(question, value=tune()))
        else:
            choices.choose(question, tune, use, drain=drain, may_communicate=True)
    met.add(key)
    return not timed


def _crown(tuner: Any, chosen: Any, bench: Callable[[], None]) -> bool:
    """Run Triton's tuning with made-up timings, so that it resets arguments as it always does."""

    def timing(*arguments: Any, config: Any, **meta: Any) -> list[float]:
        if config is not chosen:
            return [inf] * 3
        # Loading the kernel shows whether it fits. An inner autotuner would time that load.
        if not any(isinstance(layer, Autotuner) for layer in _layers(tuner.fn)):
            keywords = meta | config.all_kwargs()
            if config.pre_hook:
                config.pre_hook(tuner.nargs | keywords)
            if kernel := tuner.fn.run(*arguments, **keywords | {"warmup": True}):
                getattr(kernel, "run", None)
        return [0.0] * 3

    tuner._bench = timing
    try:
        bench()
    except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
        return False
    finally:
        del tuner._bench
    return True


def _question(tuner: Any, key: object, configs: Sequence[Any]) -> Choice:
    arch = "cpu"  # The interpreter needs no driver.
    if not triton.knobs.runtime.interpret:
        with suppress(RuntimeError):
            target = triton.runtime.driver.active.get_current_target()
            arch = f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
    parts = key if isinstance(key, tuple) else [key]
    case = ", ".join(text_of(part).removeprefix("torch.") for part in parts)
    among = short_hash(repr(list(map(value_of, configs))))
    return Choice(Tuner.TRITON, tuner.base_fn.__name__, case, _code(tuner), arch, {}, among)


def _code(tuner: Any) -> str:
    """Triton's own hash changes when a kernel only moves down its file."""
    kernel = next((each for each in _layers(tuner.fn) if isinstance(each, JITCallable)), None)
    if kernel is None:
        with suppress(OSError):
            return short_hash(inspect.getsource(tuner.base_fn).partition("def ")[2])
        return ""
    with suppress(Exception):
        reads = Reads()
        reads.describe(kernel)
        return short_hash(repr(reads.found))
    return short_hash(kernel.src)


def _layers(kernel: Any) -> Iterator[Any]:
    while not inspect.isfunction(kernel):
        yield kernel
        kernel = kernel.fn
