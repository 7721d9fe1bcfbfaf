"""Findings that follow from a report's records alone."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from identity.artifacts import Kind
from identity.audit.checks import installs, remote
from identity.audit.model import Report, Runtime, StoreHealth
from identity.findings import Finding, Severity
from identity.policies.declared import TORCH
from identity.text import count
from identity.toolchain.releases import release

_LOW_SPACE = 64 << 20

_TIMES_KERNELS = "picks kernels by timing them, so two runs can pick differently"
_UNREADABLE = f"{_TIMES_KERNELS}, and its choices can be neither recorded nor pinned"
_VARYING_VARIABLES = {
    "PYTORCH_TUNABLEOP_ENABLED": _UNREADABLE,
    "TORCHINDUCTOR_MAX_AUTOTUNE": _TIMES_KERNELS,
    "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM": _TIMES_KERNELS,
    "TORCHINDUCTOR_MAX_AUTOTUNE_POINTWISE": _TIMES_KERNELS,
    "TORCHINDUCTOR_COORDINATE_DESCENT_TUNING": _TIMES_KERNELS,
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "allows kernels whose results differ from run to run",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "turns TF32 on, whatever the program asks for",
    "CUDA_FORCE_PTX_JIT": "runs code that this machine's driver compiles, not the shipped code",
}


def check(report: Report) -> Iterator[Finding]:
    for runtime in report.runtimes:
        yield from _driver(runtime)
        yield from installs.mixed_libraries(runtime)
        yield from _compilers(report, runtime)
        yield from _settings(runtime)
        yield from _stale_replays(runtime)
        yield from runtime.live.findings if runtime.live else ()
    if report.store:
        yield from _store(report.store)
    if report.remote:
        yield from remote.check(report.remote)
    if report.ledger and (problem := report.ledger.problem):
        yield Finding("ledger-unreadable", problem, remedy="Mend it, or restore it from git.")


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    order = list(Severity)
    return tuple(sorted(dict.fromkeys(findings), key=lambda f: order.index(f.severity)))


def _driver(runtime: Runtime) -> Iterator[Finding]:
    if not (driver := runtime.driver) or not driver.kernel_module:
        return
    path = driver.libcuda_path or ""
    version = os.path.basename(path).removeprefix("libcuda.so.")
    # On Jetson the file is libcuda.so.1.1, whatever the release.
    if not re.match(r"\d{3}\.", version) or version == driver.kernel_module:
        return
    message = f"libcuda is {version}, but the kernel module is {driver.kernel_module}"
    if "compat" in path and runtime.devices:
        remedy = "Nothing, if the forward-compatibility package is meant to be used."
        yield Finding("driver-mismatch", message, path, None, Severity.INFO, remedy)
    else:
        remedy = "Reboot after a driver upgrade, or remove the stray libcuda."
        yield Finding("driver-mismatch", message, path, None, Severity.ERROR, remedy)


def _compilers(report: Report, runtime: Runtime) -> Iterator[Finding]:
    if not (driver := runtime.driver):
        return
    versions = {(compiler.name, compiler.version) for compiler in report.compilers}
    for library in runtime.libraries:
        if library.name in ("libnvrtc", "libnvJitLink") and library.version:
            versions.add((library.name.removeprefix("lib"), library.version))
    # One compiler can be here twice, with and without its patch number.
    releases = {(name, release(version)): version for name, version in sorted(versions)}
    for (name, made), version in releases.items():
        if not made or made <= driver.api:
            continue
        # Machine code runs on any driver of its major release; PTX needs one at least as new.
        nothing_loads = made[0] > driver.api[0]
        needs_jit = any(s.compiler == name and s.kind is Kind.PTX for s in report.built)
        yield Finding(
            "compiler-newer-than-driver",
            "{} {} is newer than the driver, which runs CUDA {}.{}: its {} will not load".format(
                name, version, *driver.api, "output" if nothing_loads else "PTX"
            ),
            severity=Severity.ERROR if nothing_loads or needs_jit else Severity.WARNING,
            remedy="Upgrade the driver, or use the compiler of CUDA {}.{}.".format(*driver.api),
        )


def _settings(runtime: Runtime) -> Iterator[Finding]:
    for name, effect in _VARYING_VARIABLES.items():
        if runtime.environment.get(name) == "1":
            pin = ", or give a report to identity run --pin" if effect == _TIMES_KERNELS else ""
            yield Finding("varying-setting", f"{name}=1 {effect}", remedy=f"Set {name}=0{pin}.")
    if not (live := runtime.live):
        return
    for policy in live.policies:
        if policy.problem:
            yield Finding(
                "policy-unknown",
                policy.problem,
                remedy="Until it is known, no two runs can be called the same.",
            )
        if policy.name == TORCH:
            yield from _torch_settings(policy.settings, live.history or {})


def _torch_settings(
    fields: Mapping[str, Any], history: Mapping[str, tuple[str, ...]]
) -> Iterator[Finding]:
    was_on = "True" in history.get("torch cudnn_benchmark", ())
    if fields.get("cudnn") and (fields.get("cudnn_benchmark") or was_on):
        message = f"torch.backends.cudnn.benchmark {_UNREADABLE}"
        yield Finding("varying-setting", message, remedy="Set it to False.")
    if not fields.get("deterministic"):
        yield Finding(
            "varying-setting",
            "PyTorch may use kernels whose results differ from run to run",
            severity=Severity.INFO,  # This is PyTorch's default, so it is only a note.
            remedy="For the same bits every time, call torch.use_deterministic_algorithms(True).",
        )


def _stale_replays(runtime: Runtime) -> Iterator[Finding]:
    for stale in (runtime.live and runtime.live.stale) or ():
        message = f"a stale graph was replayed {count(stale.count, 'time')}: {stale.cause}"
        remedy = "Do not trust the results. Capture the graph again when that changes."
        yield Finding("stale-replay", message, stale.place, None, Severity.ERROR, remedy)


def _store(store: StoreHealth) -> Iterator[Finding]:
    elsewhere = "or set IDENTITY_CACHE_DIR to a private folder."
    if store.problem:
        message = f"the cache is refused, so nothing is served or saved: {store.problem}"
        yield Finding("store-unsafe", message, None, None, Severity.ERROR, f"Mend it, {elsewhere}")
    elif store.path and (fault := _store_fault(store)):
        yield Finding("store-unwritable", fault, store.path, remedy=f"Mend it, {elsewhere}")


def _store_fault(store: StoreHealth) -> str | None:
    if not store.writable:
        return f"the cache cannot take new kernels: {store.write_problem or 'it is read-only'}"
    if store.free_bytes < _LOW_SPACE:
        return "the cache is nearly out of space, so new kernels may not be saved"
    if store.lock_problem:
        return f"the cache has no locks, so processes repeat compiles: {store.lock_problem}"
    return None
