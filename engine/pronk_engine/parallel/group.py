"""One rank's view of the tensor-parallel group."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from pronk_engine.errors import StartupError

# The link model: NVLink's usable rate for one GPU in one direction, and the fixed cost of a collective.
LINK_BYTES_PER_SECOND = 370e9
LINK_LATENCY_SECONDS = 6e-6


class Group:
    """A rank with no peers to talk to. Alone, that is exact; as one of several, it is a simulation.

    A simulated collective keeps its output's shape, and adds the time that it would take to `modelled_seconds`.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.modelled_seconds = 0.0

    def share(self, total: int, what: str) -> range:
        """This rank's equal part of `total` things."""
        if total % self.size:
            raise StartupError(
                f"The model's {total} {what} do not divide among {self.size} ranks. "
                "Choose another --tensor-parallel-size."
            )
        part = total // self.size
        return range(self.rank * part, (self.rank + 1) * part)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks. May overwrite `x`."""
        self._model(2 * x.nbytes * (self.size - 1) / self.size)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's [rows, width], side by side."""
        self._model(x.nbytes * (self.size - 1))
        return x.repeat(1, self.size) if self.size > 1 else x

    def minimum(self, value: int) -> int:
        """The least of the ranks' values. Waits for the device."""
        return value

    def _model(self, sent: float) -> None:
        if self.size > 1:
            self.modelled_seconds += LINK_LATENCY_SECONDS + sent / LINK_BYTES_PER_SECOND


class DistributedGroup(Group):
    """Real ranks on one machine, a process each: NCCL on GPUs and gloo on CPUs."""

    def __init__(self, rank: int, size: int, rendezvous: str, device: torch.device) -> None:
        super().__init__(rank, size)
        self.device = device
        # Otherwise both listen on the machine's outward address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=size)

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(parts), x)
        return parts.transpose(0, 1).flatten(1)

    def minimum(self, value: int) -> int:
        least = torch.tensor(value, device=self.device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)
