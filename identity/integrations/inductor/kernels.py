"""The block sizes of Inductor's kernels, from timing, coordinate descent or its own cache.

A kernel is compiled, often in a worker, and then tuned by its first launch. A pinned config is
compiled in place of the candidates. Only the first launch passes our code.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from identity.cache.choices import pin
from identity.choices import Choice, Tuner, Value
from identity.integrations.inductor import compiles
from identity.integrations.loads import variant_of
from identity.patching import wrap
from identity.runtime import registry

# These attributes travel with a kernel, from its worker and through the FX graph cache. They hold
# nothing of ours, so that any process can unpickle them.
_CANDIDATES, _PINNED = "identity_candidates", "identity_pinned"
FINDINGS = "identity_findings"  # A worker's. They are taken off before the kernel is cached.
_NEVER_DESCENDED = ("TEMPLATE", "USER_AUTOTUNE", "FIXED")


def attach(heuristics: Any, undo: ExitStack) -> None:
    wrap(undo, heuristics, "cached_autotune", _note_candidates, "size_hints", "configs")
    kernels = heuristics.CachingAutotuner
    wrap(undo, kernels, "precompile", _precompile, "self", "warm_cache_only", "reload_kernel")
    wrap(undo, kernels, "recheck_autotune_cache", _recheck, "self")
    wrap(undo, kernels, "_dynamic_scale_rblock", _add_candidates, "self")


def is_reusable(kernel: Any) -> bool:
    """One that was compiled under a pin lacks the other candidates."""
    pinned = getattr(kernel, _PINNED, None)
    return pinned is None or [pinned] == pin.values(_question(kernel))[:1]


def _note_candidates(
    original: Callable[..., Any], size_hints: Any, configs: Any, *rest: Any, **keywords: Any
) -> Any:
    """After a hit in its own cache, Inductor keeps only the winner."""
    decorate = original(size_hints, configs, *rest, **keywords)

    def noting(function: Any) -> Any:
        kernel = decorate(function)
        # Inductor 2.16 decorates a kernel again in its graph's module, and gives the first result.
        if not hasattr(kernel, _CANDIDATES):
            setattr(kernel, _CANDIDATES, list({repr(_value(c)): c for c in configs}.values()))
        return kernel

    return noting


def _recheck(original: Callable[..., None], kernel: Any, *rest: Any, **keywords: Any) -> None:
    if not pin.values(_question(kernel)):
        _select_ptxas()
        original(kernel, *rest, **keywords)


def _add_candidates(original: Callable[[Any], None], kernel: Any) -> None:
    if getattr(kernel, _PINNED, None) is None:
        original(kernel)


def _precompile(
    original: Callable[..., None],
    kernel: Any,
    warm_cache_only: bool = False,
    reload_kernel: Callable[[], Any] | None = None,
    *rest: Any,
    **keywords: Any,
) -> None:
    precompile = partial(original, kernel, warm_cache_only, reload_kernel, *rest, **keywords)
    _select_ptxas()
    is_waiting = vars(kernel).pop("run", None)  # Inductor pickles the kernel in here.
    is_new = not kernel.launchers
    for finding in vars(kernel).pop(FINDINGS, ()):
        registry.add_finding(finding)
    kernel._reload_kernel = reload_kernel or vars(kernel).get("_reload_kernel")
    before = kernel.compile_results
    if is_new and not compiles.is_trial():
        for value in pin.values(_question(kernel))[:1]:
            if result := _compiled(kernel, value):
                kernel.compile_results = [result]
                setattr(kernel, _PINNED, dict(value))
    try:
        precompile()
    except RuntimeError:  # The pinned config may need more of the GPU than there is.
        if vars(kernel).pop(_PINNED, None) is None:
            raise
        _load_source(kernel)
        kernel.compile_results = [] if kernel.configs else before
        precompile()
    if not warm_cache_only and (is_waiting or (is_new and _has_choice(kernel))):
        kernel.run = partial(_first_run, kernel)


def _select_ptxas() -> None:
    """Inductor switches to PyTorch's ptxas in a worker, and here only if no worker is ready yet.

    Which ptxas compiled a config would then be a matter of timing too.
    """
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()


def _has_choice(kernel: Any) -> bool:
    has_many = max(len(kernel.launchers), len(getattr(kernel, _CANDIDATES, ()))) > 1
    is_cached = (kernel.autotune_cache_info or {}).get("autotune_cache_state") == "hit"
    return has_many or is_cached or hasattr(kernel, _PINNED) or _is_searched(kernel)


def _is_searched(kernel: Any) -> bool:
    meta = kernel.inductor_meta
    searches = meta.get("coordinate_descent_tuning") or meta.get("combo_tuning_groups")
    return bool(searches) and kernel.heuristic_type.name not in _NEVER_DESCENDED


def _first_run(kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
    launch = partial(type(kernel).run, kernel, *arguments, **keywords)
    results = []

    def tune() -> Value:
        results.append(launch())
        if len(kernel.launchers) > 1:
            compiles.unreadable(f"the config of {_question(kernel).name}")
        return _value(kernel.launchers[0].config)

    is_settled = getattr(kernel.launchers[0].config, "found_by_coordesc", False)
    will_time = len(kernel.launchers) > 1 or (_is_searched(kernel) and not is_settled)
    compiles.choose(_question(kernel), tune, partial(_use, kernel), will_time=will_time)
    vars(kernel).pop("run", None)
    return results[0] if results else launch()


def _use(kernel: Any, value: Value) -> Value | None:
    if not (result := _compiled(kernel, value)):
        return None
    before = kernel.compile_results, kernel.launchers
    kernel.compile_results = [result]
    kernel.launchers = [each for each in kernel.launchers if each.config is result.config]
    try:
        kernel._make_launchers()
    except RuntimeError:
        kernel.compile_results, kernel.launchers = before
        return None
    config = kernel.launchers[0].config
    config.found_by_coordesc = config.found_by_combo_autotune = True  # No search starts from it.
    return _value(config)


def _compiled(kernel: Any, value: Value) -> Any:
    """The kernel, compiled with this config; None if it cannot be."""
    for result in kernel.compile_results:
        if _value(result.config) == value:
            return result
    if not (config := _config(kernel, value)):
        return None
    from triton.runtime.errors import OutOfResources, PTXASError

    _load_source(kernel)
    with suppress(OutOfResources, PTXASError):
        return kernel._precompile_config(config)
    return None


def _config(kernel: Any, value: Value) -> Any:
    """A search goes beyond the candidates, but a program's own kernel has no other configs."""
    candidates = getattr(kernel, _CANDIDATES, ())
    if kernel.custom_kernel:
        return next((config for config in candidates if _value(config) == value), None)
    config = copy.deepcopy((kernel.configs or [kernel.compile_results[0].config])[0])
    for name, text in value.items():
        if text.isdecimal() and name in config.kwargs:
            config.kwargs[name] = int(text)
        elif text.isdecimal() and hasattr(config, name):
            setattr(config, name, int(text))
    return config if _value(config) == value else None


def _load_source(kernel: Any) -> None:
    """A kernel loses its function when it is pickled."""
    if kernel.fn.fn is None:
        kernel.fn = kernel._reload_kernel().fn


def _value(config: Any) -> Value:
    """Inductor's cache restores no other fields of a config."""
    fields = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return {name: str(value) for name, value in fields.items()}


def _question(kernel: Any) -> Choice:
    """Many graphs have a kernel of one name, so its code is a part of the case too."""
    meta, device = kernel.triton_meta, kernel.device_props
    code = variant_of(kernel.fn.src, meta["signature"], meta["constants"], meta["configs"])[:32]
    sizes = [f"{axis} {size}" for axis, size in (kernel.size_hints or {}).items()]
    name = kernel.inductor_meta.get("kernel_name") or kernel.fn.__name__
    arch = f"sm_{device.cc}" if device.type == "cuda" else f"{device.type} {device.cc}"
    candidates = list(map(_value, getattr(kernel, _CANDIDATES, ())))
    among = variant_of(candidates, _is_searched(kernel), kernel.deterministic_mode)[:32]
    case = ", ".join([*sizes, f"code {code:.8}"])
    return Choice(Tuner.INDUCTOR, name, case, code, arch, {}, among)
