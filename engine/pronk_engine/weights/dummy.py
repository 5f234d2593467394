"""Random weights in a release's formats."""

import math
import re
import zlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from pronk_engine.weights.source import EXPONENTS, FP4, FP8, POWERS, SCALES, SHORT_SCALES, Header, Piece
from pronk_kernels.gemm.mx import GROUP


class Dummy:
    """Random weights, the same on every run and rank. Names that match `fp8` are drawn as FP8: MXFP8 if `mx`.

    With `fp4`, routed experts are drawn as that. A routing table chooses among so many `experts`.

    Sublayers write little into the residual, so it stays close to each token's own embedding. Otherwise all tokens
    drift to one direction and choose the same few experts, and a decode step looks faster than it is.
    """

    names: Collection[str] = ()
    CODE_SPREAD, FP4_SPREAD = 32.0, 2.9

    def __init__(self, fp8: str | None, mx: bool = False, fp4: bool = False, experts: int = 0) -> None:
        self.fp8, self.mx, self.fp4, self.experts = fp8, mx, fp4, experts

    def header(self, piece: Piece) -> Header:
        name, fp4 = piece.name, self.fp4 and ".experts." in piece.name
        if name.endswith((SCALES, SHORT_SCALES)):
            return Header(piece.shape, POWERS if fp4 else EXPONENTS if self.mx else "F32")
        if self.fp8 and name.endswith(".weight") and re.search(self.fp8, name):
            return Header(piece.shape, FP4 if fp4 else FP8)
        return Header(piece.shape, "I64" if name.endswith("tid2eid") else "F32")

    def fill(self, parts: Iterable[tuple[Piece, Tensor]]) -> None:
        for piece, out in parts:
            self._draw(piece, out)

    def _draw(self, piece: Piece, out: Tensor) -> None:
        name, shape, part = piece
        gain = 0.05 if re.search(r"o_proj|wo_b|down_proj|\.w2\.|output_linear", name) else 1.0
        in_bytes = out.dtype == torch.uint8
        if name.endswith((SCALES, SHORT_SCALES)):
            spread = self.FP4_SPREAD if in_bytes and self.fp4 else self.CODE_SPREAD
            scale = gain * (shape[-1] * (GROUP if in_bytes else 128)) ** -0.5 / spread
            out.fill_(127 + round(math.log2(scale)) if in_bytes else scale)
            return
        if len(shape) == 1:
            mean, spread = float(name.endswith(".weight")), 0.002
        else:
            mean, spread = 0.0, 1.0 if "embed" in name else gain * shape[-1] ** -0.5
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(f"{name}{part}".encode()))
        if out.dtype == torch.float8_e4m3fn:
            out.copy_(torch.empty_like(out, dtype=torch.bfloat16).normal_(0, self.CODE_SPREAD, generator=generator))
        elif out.dtype == torch.int32:
            out.copy_(torch.rand(len(out), self.experts, generator=generator, device=out.device).topk(shape[1]).indices)
        elif in_bytes:
            out.random_(generator=generator)
        else:
            out.normal_(mean, spread, generator=generator)
