"""SwiGLU MLPs, dense and with routed experts. Each rank holds a slice of the inner width, or some experts whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pronk_engine.errors import StartupError
from pronk_engine.parallel.experts import Placement
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_engine.weights.source import Piece
from pronk_kernels.activation import Swiglu, swiglu
from pronk_kernels.gemm.dense import linear
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed
from pronk_kernels.moe.experts import experts
from pronk_kernels.moe.mega import can_fuse, mega_experts
from pronk_kernels.moe.routing import Router, Routes, route, router_logits

PLAIN = Swiglu()
USUAL = ("gate_proj", "up_proj", "down_proj")  # the names that most releases use


class MlpPieces(NamedTuple):
    gate: Piece
    up: Piece
    down: Piece

    @classmethod
    def named(cls, weights: Weights, hidden: int, width: int, names: tuple[str, str, str] = USUAL) -> "MlpPieces":
        gate, up = (weights.rows(name, width, hidden) for name in names[:2])
        return cls(gate, up, weights.columns(names[2], hidden, width))


class Mlp:
    def __init__(
        self, weights: Weights, hidden: int, width: int, form: Swiglu = PLAIN, names: tuple[str, str, str] = USUAL
    ) -> None:
        gate, up, down = MlpPieces.named(weights, hidden, width, names)
        self.gate_up, self.down = weights.matrix(gate, up), weights.matrix(down)
        self.form = form
        self.takes_fp8 = self.gate_up.block_fp8

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        return share.reduce(self.term(share.gather_matrix(x.narrowest)[0]))

    def term(self, rows: Matrix) -> Tensor:
        """This rank's term of the output."""
        return linear(swiglu(linear(rows, self.gate_up), self.form, self.down.block_fp8), self.down)


class Apart(NamedTuple):
    """A shared expert that runs as a dense MLP."""

    mlp: Mlp
    weight: float  # of this rank's term: under 1 if other ranks hold the same slice


def _terms(weights: Weights, piece: Piece, count: int) -> Tensor:
    """A float32 weight as `count` narrower ones that sum to it, stacked. Each rounds what the others left."""
    rest, terms = weights.tensor(piece, dtype=torch.float32), []
    for _ in range(count):
        terms.append(rest.to(weights.dtype))
        rest = rest - terms[-1]
    return torch.cat(terms)


class Moe:
    def __init__(
        self,
        weights: Weights,
        gate: Piece,
        router: Router,
        mlps: Sequence[MlpPieces],
        form: Swiglu = PLAIN,
        apart: Apart | None = None,
    ) -> None:
        """`gate` scores the `mlps`, which `weights.of_experts` has named. A shared one is last, or `apart`."""

        def stack(pieces: list[Piece]) -> Matrix:
            values, scales = weights.matrix(*pieces, takes_fp4=True)
            shape = (len(mlps), -1, values.shape[-1])
            return Matrix(values.view(shape), None if scales is None else scales.unflatten(0, shape[:2]))

        self.placement = None
        if weights.expert_parallel and weights.group.size > 1:
            self.placement = Placement(weights.group, len(mlps) - router.shared, router.shared, weights.device)
            weights.leave(piece for mlp in mlps for piece in mlp)
            mlps = [mlps[expert] for expert in self.placement.held]
        self.gate = weights.tensor(gate) if router.terms == 1 else _terms(weights, gate, router.terms)
        self.router = router
        self.gate_up = stack([piece for mlp in mlps for piece in (mlp.gate, mlp.up)])
        self.down = stack([mlp.down for mlp in mlps])
        if (self.gate_up.mx, self.gate_up.fp4) != (self.down.mx, self.down.fp4):
            kind = "MXFP8" if self.gate_up.mx or self.down.mx else "FP4"
            raise StartupError(f"Only some of the experts' matrices in {weights.prefix[:-1]} are {kind}. All must be.")
        self.form, self.apart = form, apart
        self.takes_fp8 = self.gate_up.block_fp8 and (not apart or apart.mlp.takes_fp8)
        self.fusable = not apart and can_fuse(self.gate_up, self.down)

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        routes = route(router_logits(x.plain, self.gate), self.router, share.live, share.ids)
        if share.mailbox:
            return mega_experts(
                x.plain, routes, self.gate_up, self.down, self.form, share.mailbox, share.rows, self.router.shared
            )
        rows, (chosen, weights) = share.gather_matrix(x.narrowest, *routes)
        routes = Routes(self.placement.own(chosen) if self.placement else chosen, weights)
        y = experts(rows.values, routes, self.gate_up, self.down, self.form, rows.scales)
        return share.reduce(y.add_(self.apart.mlp.term(rows), alpha=self.apart.weight) if self.apart else y)
