"""The seam to torch.distributed: every rank gets every rank's bytes."""

from typing import Any

import torch
import torch.distributed as dist

from identity.errors import InputError


class Group:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise InputError("agree() needs a process group; call init_process_group() first")
        if dist.get_rank(group) < 0:
            raise InputError(f"rank {dist.get_rank()} is not in the group that agree() was given")
        self._group = group
        self.numbers: list[int] = dist.get_process_group_ranks(group or dist.group.WORLD)
        on_host = "cpu:" in dist.get_backend_config(group)
        # The GPU that this rank works on, if it has settled on one.
        self.ordinal: int | None = (
            None if on_host and not torch.cuda.is_initialized() else torch.cuda.current_device()
        )
        self._device = torch.device("cpu") if on_host else torch.device("cuda", self.ordinal)

    def gather_equal(self, data: bytes) -> list[bytes]:
        """For data that has the same length on every rank."""
        mine = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device)
        rows = mine.new_empty(len(self.numbers), len(data))
        dist.all_gather(list(rows), mine, group=self._group)
        # We copy through a buffer, because Tensor.numpy needs NumPy.
        joined = bytearray(rows.numel())
        torch.frombuffer(joined, dtype=torch.uint8).copy_(rows.view(-1))
        return [bytes(joined[at : at + len(data)]) for at in range(0, len(joined), len(data))]

    def gather(self, data: bytes) -> list[bytes]:
        sizes = list(map(int.from_bytes, self.gather_equal(len(data).to_bytes(8))))
        padded = self.gather_equal(data.ljust(max(sizes), b"\0"))
        return [row[:size] for row, size in zip(padded, sizes, strict=True)]
