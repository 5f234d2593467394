"""One rank's view of the tensor-parallel group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pronk_engine.errors import StartupError
from pronk_engine.parallel.custom import Custom
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.moe.mega import Mailbox
from pronk_kernels.repeat import repeat_rows

# The link model: NVLink's usable rate for one GPU in one direction, and the fixed cost of a collective.
LINK_BYTES_PER_SECOND = 370e9
LINK_LATENCY_SECONDS = 6e-6

# Torch 2.13 renames these two, and warns of the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Group:
    """A rank with no peers to talk to. Alone, that is exact; as one of several, it is a simulation.

    A simulated collective keeps its output's shape, and adds the time that it would take to `modelled_seconds`.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.token_rank = size - 1  # whose share of a batch it takes. The last is the slowest, unless it is padding
        self.modelled_seconds = 0.0
        self.symmetric_bytes = 0  # which torch 2.11 does not count as reserved
        self.fused_reduce: Custom[Exchange] | None = None
        self.mega_moe: Custom[Mailbox] | None = None

    @property
    def customs(self) -> list[Custom[Any]]:
        return [custom for custom in (self.fused_reduce, self.mega_moe) if custom]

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

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's equal part of the rows of the sum over ranks."""
        self._model(x.nbytes * (self.size - 1) / self.size)
        return x.chunk(self.size)[self.rank]

    def gather_rows(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """For each contiguous part, every rank's rows end to end. One collective carries all the parts."""
        self._model(sum(part.nbytes for part in parts) * (self.size - 1))
        return repeat_rows(*parts, times=self.size)

    def minimum(self, value: int) -> int:
        """The least of the ranks' values. Waits for the device."""
        return value

    def _model(self, sent: float) -> None:
        if self.size > 1:
            self.modelled_seconds += LINK_LATENCY_SECONDS + sent / LINK_BYTES_PER_SECOND


class DistributedGroup(Group):
    """Real ranks, a process each, in the process group that `join_group` has formed."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        super().__init__(rank, size)
        self.device, self.token_rank = device, rank

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(parts), x)
        return parts.transpose(0, 1).flatten(1)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(out, x)
        return out

    def gather_rows(self, parts: Sequence[Tensor]) -> list[Tensor]:
        outs = [part.new_empty(self.size * len(part), *part.shape[1:]) for part in parts]
        # NCCL runs a group of collectives as one kernel. Bytes, because a group has one type and gloo has no FP8.
        with dist.distributed_c10d._coalescing_manager():
            for out, part in zip(outs, parts, strict=True):
                _all_gather(out.view(-1).view(torch.uint8), part.view(-1).view(torch.uint8))
        return outs

    def minimum(self, value: int) -> int:
        least = torch.tensor(int(value), device=self.device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)
