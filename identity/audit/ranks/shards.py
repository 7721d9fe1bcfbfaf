"""Which part of a tensor this rank holds, and whether another rank should hold the same bits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from identity.audit.ranks.objects import is_instance


class Share(NamedTuple):
    """By default the whole tensor, which every rank must have."""

    part: str = ""  # Ranks are compared with those that give the same text, such as "shard 1 of 4".
    is_compared: bool = True
    reason: str = ""  # why it is not compared, if the user should be warned of that


WHOLE = Share()
UNCOMPARED = Share("own part", False)


def is_a(value: object, package: str, name: str) -> bool:
    return is_instance(value, f"torch.distributed.{package}", name)


def is_dtensor(value: object) -> bool:
    return is_a(value, "tensor", "DTensor")


def layout_of(dtensor: Any) -> str:
    """How it is divided, which is the same on every rank. Such as "Shard(dim=0) x 4"."""
    kinds = ("Partial" if each.is_partial() else repr(each) for each in dtensor.placements)
    sizes = dtensor.device_mesh.shape
    return ", ".join(f"{kind} x {size}" for kind, size in zip(kinds, sizes, strict=True))


class Shares:
    """This rank's shares, when it is compared with the ranks that have these numbers."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = set(ranks)
        self._known: dict[tuple[Any, Any], Share] = {}

    def of_tensor(self, tensor: Any, usual: Share) -> Share:
        """`usual` is what its owner implies, for a tensor that does not say how it is divided."""
        if is_dtensor(tensor):
            if (key := (tensor.device_mesh, tuple(tensor.placements))) not in self._known:
                self._known[key] = self._of_mesh(*key)
            return self._known[key] if usual is WHOLE else usual
        if hasattr(type(tensor), "local_shards"):
            return Share("own part", False, "a ShardedTensor does not say where its replicas are")
        if usual is WHOLE and is_a(tensor, "fsdp", "FlatParameter"):
            return Share(
                "own part", False, "the FSDP module that owns them is not among the values"
            )
        return usual

    def of_children(self, module: Any, usual: Share) -> Share:
        """That of the parameters inside a module. FSDP1 keeps its shards in plain tensors."""
        if not is_a(module, "fsdp", "FullyShardedDataParallel"):
            return usual
        if module.sharding_strategy.name == "NO_SHARD":
            return WHOLE
        # Only a hybrid strategy makes replicas. Otherwise the ranks outside its group may hold
        # other weights, as under tensor parallelism.
        is_hybrid = "HYBRID" in module.sharding_strategy.name
        return self._of_group(module.process_group, "FSDP", may_have_replicas=is_hybrid)

    def of_state(self, optimizer: Any) -> Share | None:
        """That of an optimizer which divides its state among ranks, and otherwise None."""
        if not is_a(optimizer, "optim", "ZeroRedundancyOptimizer"):
            return None
        return self._of_group(optimizer.process_group, "ZeroRedundancyOptimizer")

    def _of_group(self, group: Any, divider: str, *, may_have_replicas: bool = True) -> Share:
        members = dist.get_process_group_ranks(group)
        part = f"shard {dist.get_rank(group)} of {len(members)}"
        if self._ranks <= set(members) or not may_have_replicas:
            return Share(part, False, f"{divider} gives no other rank the same shard")
        return Share(part)

    def _of_mesh(self, mesh: Any, placements: Sequence[Any]) -> Share:
        place = mesh.get_coordinate()
        # Only the sum of a Partial tensor's parts is defined, so even its replicas may differ.
        if place is None or any(placement.is_partial() for placement in placements):
            return UNCOMPARED
        split = [d for d, p in enumerate(placements) if not p.is_replicate() and mesh.size(d) > 1]
        # A rank outside the mesh may have a mesh of its own, as with data parallelism around it.
        has_outsiders = not self._ranks <= set(mesh.mesh.flatten().tolist())
        if not split:
            return Share("replica") if has_outsiders else WHOLE
        replicas = mesh.mesh[tuple(at if d in split else slice(None) for d, at in enumerate(place))]
        number = 0
        for dimension in split:
            number = number * mesh.size(dimension) + place[dimension]
        return Share(
            f"shard {number} of {math.prod(map(mesh.size, split))}",
            has_outsiders or len(self._ranks.intersection(replicas.flatten().tolist())) > 1,
        )
