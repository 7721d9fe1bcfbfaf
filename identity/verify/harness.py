"""`check`: claims about GPU code, checked by running it."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from identity.cuda import contexts, device
from identity.cuda.images import Dim
from identity.errors import DriverError, InputError
from identity.policies.ledger import file as ledger_file
from identity.policies.ledger.entries import DEFAULT_CLAIMS, Claim, Ledger, claims_of
from identity.runtime.kernels import Kernel
from identity.verify.batch import layout
from identity.verify.frameworks import FRAMEWORKS
from identity.verify.probes import DTYPES, Probes, dtype_name
from identity.verify.trial import Plan, Trial
from identity.verify.verdict import Result, Verdict

Code = Callable[..., Any]
Tolerance = float | Mapping[Any, float] | None

# These are the defaults of torch.testing.assert_close, which people already know.
_RTOL = {"float32": 1.3e-6, "float64": 1e-7, "float16": 1e-3, "bfloat16": 1.6e-2}
_ATOL = {"float32": 1e-5, "float64": 1e-7, "float16": 1e-5, "bfloat16": 1e-5}


def check(
    code: Code | Mapping[Any, Code],
    probes: Probes,
    *,
    reference: Code | None = None,
    reference_probes: Probes | None = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    dtypes: Iterable[object] | None = None,
    claims: Iterable[str] = DEFAULT_CLAIMS,
    arrays: str | None = None,
    grid: Dim | None = None,
    block: Dim | None = None,
    cluster: Dim | None = None,
    shared_memory: int = 0,
    seed: int = 0,
    name: str | None = None,
    ledger: str | os.PathLike[str] | None = None,
    force: bool = False,
    batched: int | Iterable[int] | Mapping[int, int] | None = None,
    on_cpu: bool = False,
) -> Verdict:
    """Check each claim in each dtype. An exception from the code is a fail, and is not raised.

    Args:
        code: A loaded kernel or a callable, or a dict with one for each dtype.
        probes: Given a Probe, returns the arguments of `code`.
        reference: Given those arguments, less the pure outputs and with floats as float64,
            returns the right outputs.
        reference_probes: Makes the reference's arguments instead, from an equally seeded Probe.
        rtol, atol: The bound: a number, or a dict with one for each dtype.
        dtypes: By default the keys of `code`, or else float32.
        claims: Some of "bit-stable", "within-bound" and "graph-replay", which are the default,
            and "batch-invariant".
        arrays: What `code` and `reference` take: "torch", "cupy", or "plain" for bare device
            arrays and NumPy. A kernel defaults to "plain"; a plain callable also gets `stream=`.
        grid, block, cluster, shared_memory: How to launch a kernel.
        name: What the ledger calls the code; by default its own name.
        ledger: The file in which results are kept, and from which earlier passes are taken.
        force: Check even what has passed before.
        batched: For "batch-invariant", the positions of the arguments that have a row for each
            member of the batch, or that count the rows. A dict gives each one's dimension. By
            default the batch is dimension 0 of the first input, and the rest is inferred.
        on_cpu: Check "batch-invariant" on CPU tensors, even if there is a GPU.

    Raises:
        InputError: An argument is wrong, or the ledger is damaged or cannot be written.
        DriverError: There is no GPU. Only "batch-invariant" with arrays="torch" needs none, and
            is then checked on CPU tensors.
        PolicyError: A policy in force refuses the code.
    """
    wanted, plans = claims_of(claims), []
    launch = _launch(grid=grid, block=block, cluster=cluster, shared_memory=shared_memory or None)
    if not callable(probes):
        raise InputError("probes is a function, as in lambda probe: [probe.normal(1024)]")
    if reference is None and any(given is not None for given in (reference_probes, rtol, atol)):
        raise InputError("rtol, atol and reference_probes need a reference")
    if batched is not None and Claim.BATCH_INVARIANT not in wanted:
        raise InputError('batched is for a claim that is not asked for: add "batch-invariant"')
    named = None if batched is None else layout.parse(batched)
    for dtype in _dtypes(code, dtypes):
        chosen = _for(dtype, code, "code")
        plans.append(
            Plan(
                name=str(name or _name(chosen)),
                code=chosen,
                arrays=_arrays(chosen, arrays, launch),
                launch=launch,
                probes=probes,
                dtype=dtype,
                seed=seed,
                reference=reference,
                reference_probes=reference_probes or probes,
                rtol=_tolerance(dtype, _RTOL if rtol is None else rtol, "rtol"),
                atol=_tolerance(dtype, _ATOL if atol is None else atol, "atol"),
                batched=named,
            )
        )
    known = Ledger() if ledger is None else ledger_file.read(ledger)
    if force:  # The ledger is read even so, to refuse a damaged one before anything runs.
        known = Ledger()
    on_cpu = _runs_on_cpu(wanted, plans, asked=on_cpu)
    if not on_cpu:
        contexts.enter()
    results: list[Result] = []
    for plan in plans:
        trial = Trial(plan, identified=ledger is not None, on_cpu=on_cpu)
        for claim in wanted:
            result, entry = trial.check(claim, known)
            results.append(result)
            # At once, since the next claim may hang the GPU and have the process killed.
            if ledger is not None and entry and known.is_news(entry):
                ledger_file.add(ledger, entry)
    return Verdict(", ".join(dict.fromkeys(plan.name for plan in plans)), tuple(results))


def _runs_on_cpu(wanted: Sequence[Claim], plans: Sequence[Plan], *, asked: bool) -> bool:
    """Raises InputError or DriverError if the check needs a GPU that it is not to have."""
    if not asked and device.devices():
        return False
    takes_tensors = all(p.arrays == "torch" and not isinstance(p.code, Kernel) for p in plans)
    if takes_tensors and set(wanted) == {Claim.BATCH_INVARIANT}:
        return True
    only = 'only claims=["batch-invariant"] of a callable with arrays="torch" can run on the CPU'
    if asked:
        raise InputError(f"on_cpu is set, but {only}")
    hint = f"; {only}" if Claim.BATCH_INVARIANT in wanted else ""
    raise DriverError(f"verifying needs a GPU, and the NVIDIA driver finds none{hint}")


def _dtypes(code: object, given: Any) -> list[str]:
    if given is None:
        given = code if isinstance(code, Mapping) else DTYPES[0]
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(map(dtype_name, given if several else [given]))
    if not names or not set(names) <= set(DTYPES):
        raise InputError(f"dtypes are one or more of {', '.join(DTYPES)}, not {names}")
    return list(dict.fromkeys(names))


def _for(dtype: str, value: Any, what: str) -> Any:
    if not isinstance(value, Mapping):
        return value
    by_name = {dtype_name(key): item for key, item in value.items()}
    if dtype not in by_name:
        raise InputError(f"{what} has nothing for {dtype}")
    return by_name[dtype]


def _tolerance(dtype: str, given: Tolerance, what: str) -> float:
    value = _for(dtype, given, what)
    if not hasattr(value, "__float__") or not 0 <= value < math.inf:
        raise InputError(f"{what} is a finite number that is not negative, not {value!r}")
    return float(value)


def _launch(**given: Dim | None) -> dict[str, tuple[int, ...]]:
    try:
        return {
            name: tuple(map(operator.index, value if isinstance(value, Sequence) else [value]))
            for name, value in given.items()
            if value is not None
        }
    except TypeError as error:
        raise InputError(f"a launch is given in whole numbers: {error}") from None


def _name(code: Code) -> str:
    if isinstance(code, Kernel):
        return code.name
    code = getattr(code, "func", code)  # A functools.partial has its name on `func`.
    return getattr(code, "__name__", type(code).__name__)


def _arrays(code: object, arrays: str | None, launch: Mapping[str, object]) -> str:
    if isinstance(code, Kernel):
        if not launch.keys() >= {"grid", "block"}:
            raise InputError(f"{code.name} is a kernel, so it needs grid= and block=")
        arrays = arrays or "plain"
    elif not callable(code):
        raise InputError(
            f"code is a {type(code).__name__}; give a callable, or artifact.load()[name]"
        )
    elif launch:
        raise InputError(f"{', '.join(launch)} is for a kernel; a callable makes its own launches")
    if arrays is None or arrays not in FRAMEWORKS:
        raise InputError(
            f'say what the code takes: arrays="torch", "cupy" or "plain", not {arrays!r}'
        )
    if arrays != "plain" and not find_spec(arrays):
        raise InputError(f"arrays is {arrays!r}, which is not installed")
    return arrays
