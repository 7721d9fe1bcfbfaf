"""What a module or an optimizer holds, by the names that agree() gives it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.nn.parallel import DataParallel, DistributedDataParallel

from identity.audit.ranks.shards import WHOLE, Share, Shares, is_dtensor

_UNSYNCHRONISED = Share("own part", False, "DistributedDataParallel was told to ignore them")


class Member(NamedTuple):
    name: str
    value: Any
    share: Share = WHOLE


def of_module(name: str, module: Any, shares: Shares) -> list[Member]:
    """Parameters come first, so that buffers which differ by design cannot crowd them out."""
    parameters: dict[int, Member] = {}
    buffers: dict[int, Member] = {}
    seen, unsynchronised = set[int](), set[int]()

    def visit(path: str, module: Any, share: Share) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        share = shares.of_children(module, share)
        if isinstance(module, DistributedDataParallel):
            named = *module.module.named_parameters(), *module.module.named_buffers()
            unsynchronised.update(id(t) for key, t in named if key in module.parameters_to_ignore)
        for found, own, usual in (
            (parameters, module.named_parameters(recurse=False), share),
            (buffers, module.named_buffers(recurse=False), WHOLE),
        ):
            for key, tensor in own:
                its = _UNSYNCHRONISED if id(tensor) in unsynchronised else usual
                found.setdefault(id(tensor), Member(f"{path}.{key}", tensor, its))
        for key, child in module.named_children():
            visit(path if _is_wrapper(module) else f"{path}.{key}", child, share)

    visit(name, module, WHOLE)
    return [*parameters.values(), *buffers.values()]


def _is_wrapper(module: Any) -> bool:
    if isinstance(module, DistributedDataParallel | DataParallel):
        return True
    # The classes of torch.compile and checkpointing are private. Like FSDP1, each is a class of
    # PyTorch's that keeps its only child under a private name.
    if not type(module).__module__.startswith("torch."):
        return False
    return [key.startswith("_") for key, _ in module.named_children()] == [True]


def options_of(name: str, optimizer: Any) -> Iterator[Member]:
    yield Member(f"{name} class", type(optimizer).__name__)
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            # The parameters' names depend on how the model is wrapped.
            if key not in ("params", "param_names"):
                yield Member(f"{name} {key} (group {number})", value)
        yield Member(f"{name} params (group {number})", len(group["params"]))


def state_of(
    name: str, optimizer: Any, known: Mapping[int, Member], shares: Shares
) -> Iterator[Member]:
    """`known` has the parameters that have a name already, by their id."""
    states = optimizer.state
    if divided := shares.of_state(optimizer):
        # With overlap_with_ddp, the local optimizer is made only after the first steps.
        states = getattr(getattr(optimizer, "optim", None), "state", {})
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            owner = known.get(id(parameter), Member(f"parameter {index} (group {number})", None))
            share = shares.of_tensor(parameter, owner.share)
            if divided:
                share = _within(divided, share)
            for key, value in states.get(parameter, {}).items():
                title = f"{name} {key} of {owner.name.removeprefix('value ')}"
                # The state of a DTensor says itself how it is divided, and all count steps alike.
                speaks_for_itself = is_dtensor(value) or (key == "step" and is_dtensor(parameter))
                is_free = speaks_for_itself and not divided and owner.share is WHOLE
                yield Member(title, value, WHOLE if is_free else share)


def _within(outer: Share, inner: Share) -> Share:
    if not inner.is_compared:
        return inner
    return outer._replace(part=", ".join(filter(None, [outer.part, inner.part])))
