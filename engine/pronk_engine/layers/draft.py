"""A multi-token prediction (MTP) layer, which guesses on from the model's output and the token after it."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pronk_engine.errors import StartupError
from pronk_engine.layers.mlp import Moe
from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_kernels.drafting import join_normed
from pronk_kernels.gemm.dense import linear
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed
from pronk_kernels.norm import add_rms_norm


class Attention(Protocol):
    """A sparse attention sublayer, in parts."""

    def remember(self, x: Normed, layout: Layout, share: Share) -> object:
        """Caches the batch's rows."""

    def select(self, x: Normed, layout: Layout, share: Share) -> tuple[Normed, Tensor]:
        """Caches them too. Returns the queries, and what they attend to."""

    def query(self, x: Normed) -> Normed: ...

    def attend(self, q: Normed, pools: Tensor, layout: Layout, share: Share) -> Tensor: ...


def check_draft_layer(weights: Weights, projection: str) -> None:
    if weights.source.header(piece := weights.piece(f"{projection}.weight", ())) is None:
        raise StartupError(
            f"The checkpoint has no draft (MTP) layer: {piece.name} is missing. Leave out --speculative-config."
        )


class Draft:
    def __init__(self, weights: Weights, vocabulary: Vocabulary, attention: Attention, mlp: Moe, eps: float) -> None:
        self.width = hidden = vocabulary.embedding.shape[1]
        self.vocabulary, self.attention, self.mlp, self.eps = vocabulary, attention, mlp, eps
        self.gains = torch.cat([weights.vector(f"{name}.weight", hidden) for name in ("enorm", "hnorm")])
        piece = weights.columns("eh_proj", hidden, 2 * hidden)
        self.projection, self.columns = weights.matrix(piece), slice(piece.part[1].start, piece.part[1].stop)
        names = "input_layernorm", "post_attention_layernorm", "shared_head.norm"
        self.norms = [weights.vector(f"{name}.weight", hidden) for name in names]

    def remember(self, hidden: Tensor, following: Tensor, layout: Layout, share: Share) -> None:
        """Caches the batch's positions, given the token `following` each. That needs no attention and no experts."""
        self.attention.remember(self._open(hidden, following, share)[1], layout, share)

    def __call__(
        self, hidden: Tensor, tokens: Tensor, layout: Layout, count: int, draw: Callable[[Tensor, int], Tensor]
    ) -> None:
        """All guesses attend to the rows that the first selected, so the others cache nothing."""
        share, pools = Share(self.vocabulary.group, layout, may_split=False), None
        if not count:
            self.remember(hidden, tokens, layout, share)
        for depth in range(count):
            residual, x = self._open(hidden, tokens, share)
            q, pools = self.attention.select(x, layout, share) if pools is None else (self.attention.query(x), pools)
            y = self.attention.attend(q, pools, layout, share)
            y = self.mlp(Normed(add_rms_norm(y, residual, self.norms[1], self.eps, 1.0, share.exchange)), layout, share)
            hidden = add_rms_norm(y, residual, self.norms[2], self.eps, 1.0, share.exchange)
            tokens = draw(self.vocabulary.logits(hidden), depth)

    def _open(self, hidden: Tensor, tokens: Tensor, share: Share) -> tuple[Tensor, Normed]:
        """The share's residual, and attention's input."""
        residual = hidden.new_zeros(share.count, hidden.shape[1])
        joined = join_normed(hidden, tokens, self.vocabulary.embedding, self.gains, self.eps)
        y = share.reduce(linear(joined[:, self.columns], self.projection))
        return residual, Normed(add_rms_norm(y, residual, self.norms[0], self.eps, 1.0, share.exchange))
