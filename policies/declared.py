"""The policies in force in this process, and the one place where they can refuse a kernel."""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from identity.cuda import device
from identity.errors import InputError, PolicyError, warn
from identity.policies import frameworks, history
from identity.policies.routes import Candidate
from identity.records import (
    added,
    digest,
    incidental,
    is_record,
    label,
    or_unknown,
    record,
    replace,
    to_json,
)
from identity.records.declaration import added_defaults

TORCH = "torch"  # PyTorch's numeric policy is read from PyTorch, and is never declared.


@record("identity.live-policy")
class LivePolicy:
    name: str = label()
    revision: int | str
    digest: str | None = or_unknown()
    fields: Mapping[str, Any]
    per_device: bool = incidental(default=False)
    # The policy's added fields that have their defaults, and so are not among `fields`.
    defaults: Mapping[str, Any] = added(default=attrs.Factory(dict), role=incidental)
    problem: str | None = added(default=None, role=incidental)  # why the digest is unknown

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.fields, **self.defaults}


class _Declared:
    """One declaration, worked out and digested once for each device that asks."""

    def __init__(self, name: str, source: Any) -> None:
        self._name, self._source = name, source
        self._made: dict[int | None, tuple[Any, LivePolicy]] = {}
        self.per_device = callable(source) and not is_record(source)
        if not self.per_device:
            self.on(None)

    def on(self, ordinal: int | None) -> tuple[Any, LivePolicy]:
        if not self.per_device:
            ordinal = None
        elif ordinal is None:
            ordinal = device.current_ordinal()
        if ordinal not in self._made:
            policy = self._source if ordinal is None else self._source(device.describe(ordinal))
            self._made[ordinal] = policy, _identify(self._name, policy, self.per_device)
        return self._made[ordinal]

    def known(self) -> list[LivePolicy]:
        """As it has been worked out so far, in the order of the devices."""
        made = self._made.copy()
        return [made[ordinal][1] for ordinal in sorted(made, key=lambda ordinal: ordinal or 0)]

    def shown(self) -> list[tuple[str, str]]:
        """Its name and its values, as the history of settings has them."""
        return [(f"policy {p.name}", f"revision {p.revision} {p.digest:.12}") for p in self.known()]


# This dict is replaced and never changed, so a guard can tell by one comparison that no policy was
# declared or withdrawn.
_declared: dict[str, _Declared] = {}
_lock = threading.Lock()
history.add(lambda: [pair for entry in _declared.values() for pair in entry.shown()])


def declare(name: str, policy: object | Callable[[device.Device], object]) -> None:
    """Put a policy in force under `name`, in place of any that had that name.

    `policy` is a record with a `revision` field, or a function that makes one from a Device.
    """
    global _declared
    if not isinstance(name, str) or name == TORCH:
        raise InputError(f'a policy needs a name of its own, as in declare("gemm", ...): {name!r}')
    entry = _Declared(name, policy)
    with _lock:
        before, _declared = _declared.get(name), {**_declared, name: entry}
    if before:
        history.note(before.shown())


def withdraw(name: str) -> None:
    global _declared
    with _lock:
        before = _entry(name)
        _declared = {other: entry for other, entry in _declared.items() if other != name}
    history.note(before.shown())


def get(name: str, ordinal: int | None = None) -> Any:
    """The policy that is in force under `name`, for that device or else the current one."""
    return _entry(name).on(ordinal)[0]


def declarations() -> object:
    """Equal to what it was before only if nothing has been declared or withdrawn since."""
    return _declared


def declared(ordinal: int | None = None) -> tuple[LivePolicy, ...]:
    """The users' policies, by name. Without a GPU, those that depend on one are left out."""
    return tuple(
        entry.on(ordinal)[1]
        for _, entry in sorted(_declared.items())
        if not entry.per_device or ordinal is not None or device.devices()
    )


def live(ordinal: int | None = None) -> tuple[LivePolicy, ...]:
    """Every policy in force: those declared, then PyTorch's if it has been imported."""
    if "torch" not in sys.modules:
        return declared(ordinal)
    of_torch = _of_torch(passive=False)
    if of_torch.problem:
        warn(f"a numeric setting is unknown: {of_torch.problem}", once=of_torch.problem)
    return (*declared(ordinal), of_torch)


def known() -> tuple[LivePolicy, ...]:
    """As `live`, for any thread at any time: it never warns, or calls the driver or the program.

    A policy that depends on the device is given for the first device that has asked for it.
    """
    found = [policy for _, entry in sorted(_declared.items()) for policy in entry.known()[:1]]
    return (*found, _of_torch(passive=True)) if frameworks.imported("torch") else tuple(found)


def _of_torch(*, passive: bool) -> LivePolicy:
    from identity.policies import numerics  # Only a program that uses PyTorch pays for this.

    policy = _identify(TORCH, numerics.TorchNumerics.current(passive=passive))
    problem = numerics.problem()
    return replace(policy, digest=None, problem=problem) if problem else policy


def admit(candidates: Iterable[Candidate], ordinal: int | None = None) -> None:
    """Raises PolicyError if a policy with a `refusal(candidate)` method returns a reason."""
    policies = {name: entry.on(ordinal)[0] for name, entry in _declared.items()}
    judges = {name: p.refusal for name, p in policies.items() if hasattr(p, "refusal")}
    for candidate in candidates if judges else ():
        for name, refusal in judges.items():
            if reason := refusal(candidate):
                raise PolicyError(
                    f"the policy {name!r} refuses to {candidate.stage} {candidate.name}: {reason}"
                )


def _entry(name: str) -> _Declared:
    if name not in _declared:
        raise InputError(f"no policy is named {name!r}; declared are {sorted(_declared)}")
    return _declared[name]


def _identify(name: str, policy: Any, per_device: bool = False) -> LivePolicy:
    if not is_record(policy) or not isinstance(getattr(policy, "revision", None), int | str):
        raise InputError(
            f"the policy {name!r} is a {type(policy).__name__}; declare its class with "
            "@identity.record(domain), and give it a field `revision`"
        )
    sha256, fields, defaults = digest(policy), to_json(policy), added_defaults(type(policy))
    omitted = {field: to_json(value) for field, value in defaults.items() if field not in fields}
    return LivePolicy(name, policy.revision, sha256, fields, per_device, omitted)
