"""A residual of four streams (mHC), with a boundary before each sublayer and one before the head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pronk_engine.models.model import Sublayer
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import STREAMS, Boundary, hyper_connect

MIXES = (2 + STREAMS) * STREAMS


def boundary(config: Any, weights: Weights, name: str, norm: str, fp8: bool = False, last: bool = False) -> Boundary:
    """The `last` has only the mixes that read. The others are zeros."""
    mixes, kinds = (STREAMS, 1) if last else (MIXES, 3)
    return Boundary(
        projection=weights.tensor(weights.piece(f"{name}_fn", (mixes, STREAMS * config.hidden_size)), align=MIXES),
        base=weights.tensor(weights.piece(f"{name}_base", [mixes]), dtype=torch.float32, align=MIXES),
        scale=weights.tensor(weights.piece(f"{name}_scale", [kinds]), dtype=torch.float32, align=3),
        norm=weights.vector(f"{norm}.weight", config.hidden_size),
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        rounds=config.hc_sinkhorn_iters,
        fp8=fp8,
    )


class Streams:
    def __init__(self, y: Tensor, first: Boundary, values: Tensor | None = None, exchange: Exchange | None = None):
        """Each stream starts as `y`, plus its own of `values` [tokens, 4, hidden], which are then mutated."""
        self.values = y.new_zeros(len(y), STREAMS, y.shape[1]) if values is None else values
        self._mix = y.new_ones(len(y), 1 + STREAMS, STREAMS, dtype=torch.float32)
        if values is not None:
            self._mix[:, 1:] = torch.eye(STREAMS, device=y.device)
        self.read = hyper_connect(self.values, y, self._mix, first, exchange)

    def through(
        self, sublayers: Sequence[Sublayer], boundaries: Sequence[Boundary], layout: Layout, share: Share, whole: bool
    ) -> Tensor:
        """Runs each sublayer and the boundary after it. Unless `whole`, only the `wanted` results are right."""
        for sublayer, after in zip(sublayers, boundaries, strict=True):
            # No token sees another from here on, so most need no experts.
            if sublayer is sublayers[-1] and not whole:
                share.live = layout.wanted[share.tokens]
            self.read = hyper_connect(self.values, sublayer(self.read, layout, share), self._mix, after, share.exchange)
        return self.read.plain
