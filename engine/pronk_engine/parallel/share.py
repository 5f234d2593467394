"""Sequence parallelism: between sublayers, each rank keeps only its own tokens of a large batch."""

import torch
from torch import Tensor

from pronk_engine.parallel.group import Group
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.layout import Layout

SPLIT_TOKENS = 512  # below this, a second collective for each sublayer costs more than the shared work saves


class Share:
    """The tokens of one batch that this rank keeps: a contiguous part if the batch is `split`, and otherwise all.

    A sublayer takes the share's rows, gathers what it needs of the other ranks', and reduces its output back to the
    share's. If the tokens do not divide, the last share is short and each collective pays for a padded copy.
    """

    def __init__(self, group: Group, layout: Layout, may_split: bool) -> None:
        self.group, self.total = group, len(layout.positions)
        self.rows = -(-self.total // group.size)  # of a full share
        none_is_empty = 0 < self.rows * (group.size - 1) < self.total
        self.split = may_split and layout.tiles > 0 and self.total >= SPLIT_TOKENS and none_is_empty
        first = group.token_rank * self.rows if self.split else 0
        self.tokens = slice(first, min(first + self.rows, self.total) if self.split else self.total)
        self.count = self.tokens.stop - first
        # A simulated rank stands in the last place, which may be all padding. So its values come from the first.
        self._source = group.rank * self.rows if self.split else 0
        self.live = self.take(layout.token_slots)  # 0 for the rows whose results nothing needs
        self.ids: Tensor | None = None  # of its tokens, if the model routes by them
        self.exchange = group.fused_reduce.at(self.total) if group.fused_reduce and not self.split else None
        # Unsplit, every rank has every token already, and so there is nothing to dispatch.
        self.mailbox = group.mega_moe.at(self.total) if group.mega_moe and self.split else None

    def take(self, x: Tensor) -> Tensor:
        """The share's rows of activations that every rank has in full."""
        return x.narrow(0, self._source, self.count)

    def gather(self, x: Tensor) -> Tensor:
        """The whole batch's rows, from each rank's own."""
        return self.gather_all(x)[0]

    def gather_all(self, *parts: Tensor) -> list[Tensor]:
        """`gather` for several tensors of any types, in one collective."""
        if not self.split:
            return list(parts)
        gathered = self.group.gather_rows([_padded(part, self.rows) for part in parts])
        return [part[: self.total] for part in gathered]

    def gather_matrix(self, x: Matrix, *more: Tensor) -> tuple[Matrix, list[Tensor]]:
        """`gather_all` for values with their scales, if they have any, and for `more`."""
        parts = [part for part in x if part is not None]
        gathered = self.gather_all(*parts, *more)
        return Matrix(*gathered[: len(parts)]), gathered[len(parts) :]

    def reduce(self, x: Tensor) -> Tensor:
        """The share's rows of the sum over ranks. May overwrite `x`. With an `exchange`, the next boundary sums."""
        if not self.split:
            return x if self.exchange else self.group.all_reduce(x)
        return self.group.reduce_scatter(_padded(x, self.rows * self.group.size))[: self.count]


def _padded(x: Tensor, rows: int) -> Tensor:
    return x.contiguous() if len(x) == rows else torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])
