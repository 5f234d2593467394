"""Buffers that all ranks of one machine can address, from torch's symmetric memory."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor

from pronk_engine.parallel.group import Group
from pronk_kernels.collectives.peers import Peers

T = TypeVar("T")


class UnavailableError(Exception):
    """Raised on every rank, if any has no such buffer."""


def connect(group: Group, patience: Tensor, size: int) -> Peers:
    """A `Connect`, given its first two arguments. Every rank must call it."""

    def together(step: Callable[[], T]) -> T:
        try:
            result = step()
        except RuntimeError as error:
            group.minimum(0)
            raise UnavailableError(str(error).partition("\n")[0]) from error
        if not group.minimum(1):
            raise UnavailableError("another rank has no symmetric memory")
        return result

    def map_all() -> list[Tensor]:
        handle = symmetric.rendezvous(own, dist.distributed_c10d._get_default_group())
        return [
            own if rank == group.rank else handle.get_remote_tensor(rank, [size], own.dtype)
            for rank in range(group.size)
        ]

    # Agreeing waits for the device, so all buffers are zero before any rank writes to one.
    own: Tensor = together(lambda: symmetric.empty(size, dtype=torch.uint8, device=patience.device).zero_())
    group.symmetric_bytes += size
    return Peers(together(map_all), group.rank, patience)
