"""Gives a layer's constructor its shard of the weights, by the release's own tensor names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pronk_engine.errors import StartupError
from pronk_engine.parallel.group import Group
from pronk_engine.weights.source import FP8, SCALES, Piece, Source
from pronk_kernels.gemm.fp8 import BLOCK, Matrix, dequantize

PLAIN = ("BF16", "F16", "F32")


@dataclass
class Tally:
    """What has been read so far."""

    report: Callable[[int], None] = lambda size: None
    names: set[str] = field(default_factory=set)
    size: int = 0  # in bytes, on the device


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix: `weights["mlp"].rows("up_proj", ...)` names a piece, and `matrix` reads it.

    On the meta device nothing is read but headers, so building a model there checks a checkpoint and sizes it.
    """

    source: Source
    group: Group
    device: torch.device
    dtype: torch.dtype
    keep_fp8: bool  # false on the CPU, which has no FP8 arithmetic
    tally: Tally = field(default_factory=Tally)
    prefix: str = ""

    def __getitem__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def piece(self, name: str, shape: Sequence[int], *part: range) -> Piece:
        """`part` of a tensor's leading axes, and the whole of the rest."""
        return Piece(self.prefix + name, tuple(shape), (*part, *map(range, shape[len(part) :])))

    def whole(self, layer: str, outputs: int, inputs: int) -> Piece:
        """A linear layer's weight, the same on every rank."""
        return self.piece(f"{layer}.weight", (outputs, inputs))

    def rows(self, layer: str, outputs: int, inputs: int) -> Piece:
        """This rank's outputs of a linear layer."""
        return self.piece(f"{layer}.weight", (outputs, inputs), self.group.share(outputs, f"{layer} outputs"))

    def columns(self, layer: str, outputs: int, inputs: int) -> Piece:
        """This rank's inputs of a linear layer. The ranks' products must be summed."""
        share = self.group.share(inputs, f"{layer} inputs")
        return self.piece(f"{layer}.weight", (outputs, inputs), range(outputs), share)

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(self.piece(name, [size]), dtype=dtype)

    def tensor(self, *pieces: Piece, dtype: torch.dtype | None = None, align: int = 1) -> Tensor:
        """The pieces, one after another along the first axis, then zeros up to a multiple of `align`."""
        out, places = self._allocate(pieces, dtype or self.dtype, align)
        for piece, place in zip(pieces, places, strict=True):
            if self._format(piece) == FP8:
                scratch = replace(self, tally=Tally(names=self.tally.names))
                stored = scratch._fp8([piece])
                if not out.is_meta:
                    out[place] = dequantize(stored)
            else:
                self._fill(piece, out, place)
        return out

    def matrix(self, *pieces: Piece) -> Matrix:
        """The same for a product's weight, which stays in FP8 if it is stored so and made of whole blocks."""
        whole_blocks = all(len(axis) % BLOCK == 0 for piece in pieces for axis in piece.part)
        if self.keep_fp8 and whole_blocks and all(self._format(piece) == FP8 for piece in pieces):
            return self._fp8(pieces)
        return Matrix(self.tensor(*pieces))

    def check_all_read(self, skipped: str) -> None:
        """Refuses a checkpoint with tensors that were not read, unless their names match `skipped`."""
        unread = sorted(name for name in self.source.names if name not in self.tally.names)
        if unknown := [name for name in unread if not re.search(skipped, name)]:
            raise StartupError(
                f"The checkpoint has {len(unknown)} tensors that its architecture does not use, such as {unknown[0]}."
            )

    def _fp8(self, pieces: Sequence[Piece]) -> Matrix:
        def read(pieces: Sequence[Piece], dtype: torch.dtype) -> Tensor:
            out, places = self._allocate(pieces, dtype)
            for piece, place in zip(pieces, places, strict=True):
                self._format(piece)
                self._fill(piece, out, place)
            return out

        return Matrix(read(pieces, torch.float8_e4m3fn), read([_scales(piece) for piece in pieces], torch.float32))

    def _allocate(self, pieces: Sequence[Piece], dtype: torch.dtype, align: int = 1) -> tuple[Tensor, list[slice]]:
        places, rows = [], 0
        for piece in pieces:
            places.append(slice(rows, rows + len(piece.part[0])))
            rows = places[-1].stop
        out = torch.empty(rows + -rows % align, *map(len, pieces[0].part[1:]), dtype=dtype, device=self.device)
        if rows % align:
            out[rows:] = 0
        self.tally.size += out.nbytes
        self.tally.report(self.tally.size)
        return out, places

    def _fill(self, piece: Piece, out: Tensor, place: slice) -> None:
        self.tally.names.add(piece.name)
        if not out.is_meta:
            self.source.fill(piece, out[place])

    def _format(self, piece: Piece) -> str:
        """A tensor's stored type, once its header is known to fit the config."""
        header = self.source.header(piece)
        if header is None:
            raise StartupError(f"The checkpoint has no tensor {piece.name}. Is a shard missing?")
        if header.dtype not in PLAIN and (header.dtype != FP8 or len(piece.shape) != 2):
            raise StartupError(
                f"{piece.name} is stored as {header.dtype}, an unknown weight format. "
                f"Pronk reads {', '.join(PLAIN)}, and {FP8} matrices with {BLOCK} x {BLOCK} block scales."
            )
        if header.shape != piece.shape:
            raise StartupError(
                f"{piece.name} has shape {list(header.shape)}, but the config gives {list(piece.shape)}."
            )
        return header.dtype


def _scales(piece: Piece) -> Piece:
    """The block scales that go with a piece of an FP8 matrix."""
    for axis, size in zip(piece.part, piece.shape, strict=True):
        if axis.start % BLOCK or (axis.stop % BLOCK and axis.stop != size):
            raise StartupError(
                f"A share of {len(axis)} out of {size} would cut through the {BLOCK}-wide FP8 scale blocks of "
                f"{piece.name}. Choose a smaller --tensor-parallel-size."
            )
    shape = tuple(-(-size // BLOCK) for size in piece.shape)
    return Piece(piece.name + SCALES, shape, tuple(range(a.start // BLOCK, -(-a.stop // BLOCK)) for a in piece.part))
