"""The facts of tensors, modules and optimizers: a fingerprint for each tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from identity.audit.ranks import members
from identity.audit.ranks.fields import flatten
from identity.audit.ranks.members import Member
from identity.audit.ranks.model import Fact, Named, fact_of
from identity.audit.ranks.shards import WHOLE, Share, Shares, is_dtensor, layout_of
from identity.errors import InputError, warn
from identity.records import replace
from identity.text import some
from identity.trace.fingerprints.tensors import form_of, of_all

_NAMES_SHOWN = 3
_NUMBERS = torch.float32, torch.float64, torch.int64  # the types of step counts and learning rates


def facts_of(
    given: Iterable[tuple[str, Any]], ranks: Sequence[int], is_wanted: Callable[[str], bool]
) -> Named:
    """What is not wanted is not read. Raises InputError for a tensor that cannot be read."""
    shares = Shares(ranks)
    found = _members([Member(*pair) for pair in given], shares)
    return _of_members([member for member in found if is_wanted(member.name)], shares)


def _members(given: Sequence[Member], shares: Shares) -> Iterator[Member]:
    """Each one's value is a tensor or a fact. Optimizers come last, since modules name for them."""
    known: dict[int, Member] = {}
    for name, value, _ in given:
        if isinstance(value, torch.nn.Module):
            for member in members.of_module(name, value, shares):
                known.setdefault(id(member.value), member)
                yield member
    for member in given:
        if isinstance(member.value, torch.Tensor):
            yield member._replace(share=known.get(id(member.value), member).share)
    for name, value, _ in given:
        if isinstance(value, torch.optim.Optimizer):
            for member in (
                *members.options_of(name, value),
                *members.state_of(name, value, known, shares),
            ):
                yield from _leaves(member)


def _leaves(member: Member) -> list[Member]:
    """An optimizer may keep anything, and its user cannot change that, so nothing is refused."""
    unknown = Share("own part", False, "it holds something that has no digest")
    try:
        leaves = flatten(member.name, member.value)
    except InputError:
        return [member._replace(share=unknown)]
    return [
        Member(name, leaf, member.share if isinstance(leaf, Fact | torch.Tensor) else unknown)
        for name, leaf in leaves
    ]


def _of_members(wanted: Sequence[Member], shares: Shares) -> Named:
    compared: list[Member] = []
    left_out = defaultdict(list)
    for name, value, share in wanted:
        if torch.is_tensor(value):
            _require_elements(name, value)
            share = shares.of_tensor(value, share)
        if share.is_compared:
            compared.append(Member(name, value, share))
        elif share.reason:
            left_out[share.reason].append(name)
        if is_dtensor(value) and share.part:
            compared.append(Member(name, _of_layout(value)))
    for reason, names in left_out.items():
        warn(
            f"agree() cannot compare {some(names, _NAMES_SHOWN)}: {reason}", once=(reason, names[0])
        )

    fingerprints = iter(_fingerprints([each for each in compared if torch.is_tensor(each.value)]))
    for name, value, share in compared:
        fact = value if isinstance(value, Fact) else _of_tensor(value, next(fingerprints))
        part = f" ({share.part})" if share.part else ""
        # An unknown value must stay in sight, since a bundle's digest would pass it as equal.
        bundle = f"tensors{part}" if fact.value else ""
        yield name + part, replace(fact, optional=fact.optional or share != WHOLE, bundle=bundle)


def _require_elements(name: str, tensor: Any) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"{name} is not initialised yet; run its lazy module once first")
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device; load its values first, or ignore it")


def _fingerprints(tensors: Sequence[Member]) -> list[int]:
    try:
        return of_all([tensor.value for tensor in tensors])
    except InputError:
        for name, tensor, _ in tensors:  # The error does not say which of them it was.
            try:
                of_all([tensor])
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        raise


def _of_layout(dtensor: Any) -> Fact:
    text = f"{form_of(dtensor)} as {layout_of(dtensor)}"
    return fact_of(text, text)


def _of_tensor(tensor: Any, fingerprint: int) -> Fact:
    form = form_of(tensor)
    is_number = type(tensor) is torch.Tensor and tensor.dtype in _NUMBERS and not tensor.dim()
    shown = tensor.item() if is_number else f"{fingerprint:016x}"
    return fact_of(("tensor", form, fingerprint), f"{form} {shown}")
