"""Gives a layer's constructor its slices of the weights, by the release's own tensor names."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pronk_engine.errors import StartupError
from pronk_engine.parallel.group import Group
from pronk_engine.weights.source import EXPONENTS, FP4, FP8, POWERS, SCALES, Piece, Source
from pronk_kernels.gemm import fp4, mx
from pronk_kernels.gemm.fp8 import BLOCK, Matrix, dequantize

PLAIN = ("BF16", "F16", "F32")
MXFP8 = "MXFP8"  # FP8 codes too: only the type of its scales tells it from block FP8
ROW_ALIGN = 64  # pads merged projections, so that every row of their output starts on a 128-byte line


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
    for_gpu: bool  # even on the meta device. The CPU has no FP8 arithmetic, so its weights are widened
    tally: Tally = field(default_factory=Tally)
    prefix: str = ""
    expert_parallel: bool = False
    scales: str = SCALES

    def __getitem__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def of_experts(self) -> "Weights":
        """For naming an expert's pieces. Expert parallelism leaves them whole."""
        return replace(self, group=Group()) if self.expert_parallel else self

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
        plain = []
        for piece, place in zip(pieces, places, strict=True):
            if (form := self._format(piece)) in PLAIN:
                plain.append((piece, place))
                continue
            codes, scales = replace(self, tally=Tally(names=self.tally.names))._quantised([piece], form)
            if not out.is_meta:
                expand = {MXFP8: mx.expand, FP4: fp4.expand}.get(form)
                out[place] = expand(codes, scales) if expand else dequantize(Matrix(codes, scales))
        self._fill(plain, out)
        return out

    def matrix(self, *pieces: Piece, takes_fp4: bool = False) -> Matrix:
        """The same for a product's weight, which stays quantised if it is stored so and made of whole blocks."""
        whole_blocks = all(len(axis) % BLOCK == 0 for piece in pieces for axis in piece.part)
        forms = {self._format(piece) for piece in pieces} if self.for_gpu and whole_blocks else None
        if forms == {FP8}:
            return Matrix(*self._quantised(pieces, FP8))
        if forms == {MXFP8}:
            codes, exponents = self._quantised(pieces, MXFP8)
            _check_exponents(pieces, exponents)
            return Matrix(codes, mx.pack_exponents(exponents))
        if forms == {FP4} and takes_fp4:
            return Matrix(*fp4.pack(*self._quantised(pieces, FP4)))
        return Matrix(self.tensor(*pieces))

    def is_fp4(self, piece: Piece) -> bool:
        return self._format(piece) == FP4

    def choices(self, piece: Piece, count: int) -> Tensor:
        """An int32 table whose rows each choose among `count` things."""
        self._type(piece, ("I64", "I32"))
        out, (place,) = self._allocate([piece], torch.int32)
        self._fill([(piece, place)], out)
        if not out.is_meta and not ((out >= 0) & (out < count)).all():
            raise StartupError(f"{piece.name} must hold numbers from 0 to {count - 1}.")
        return out

    def leave(self, pieces: Iterable[Piece]) -> None:
        """Counts tensors as read without looking at them, since some rank will."""
        self.tally.names.update(name for piece in pieces for name in (piece.name, self._scales_name(piece)))

    def check_all_read(self, skipped: str) -> None:
        """Refuses a checkpoint with tensors that were not read, unless their names match `skipped`."""
        unread = sorted(name for name in self.source.names if name not in self.tally.names)
        if unknown := [name for name in unread if not re.search(skipped, name)]:
            raise StartupError(
                f"The checkpoint has {len(unknown)} tensors that its architecture does not use, such as {unknown[0]}."
            )

    def _quantised(self, pieces: Sequence[Piece], form: str) -> tuple[Tensor, Tensor]:
        """Codes and scales, as they are stored."""

        def read(pieces: Sequence[Piece], dtype: torch.dtype, *types: str) -> Tensor:
            out, places = self._allocate(pieces, dtype)
            for piece in pieces:
                self._type(piece, types)
            self._fill(list(zip(pieces, places, strict=True)), out)
            return out

        def scales(*block: int) -> list[Piece]:
            return [_blocks(piece, *block)._replace(name=self._scales_name(piece)) for piece in pieces]

        if form == FP4:
            exponents = read(scales(1, fp4.GROUP), torch.uint8, POWERS, EXPONENTS)
            return read([_blocks(piece, 1, 2) for piece in pieces], torch.uint8, FP4), exponents
        codes = read(pieces, torch.float8_e4m3fn, FP8)
        if form == MXFP8:
            return codes, read(scales(1, mx.GROUP), torch.uint8, EXPONENTS)
        return codes, read(scales(BLOCK, BLOCK), torch.float32, *PLAIN, POWERS)

    def _scales_name(self, piece: Piece) -> str:
        return piece.name.removesuffix(".weight") + self.scales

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

    def _fill(self, places: Sequence[tuple[Piece, slice]], out: Tensor) -> None:
        self.tally.names.update(piece.name for piece, _ in places)
        if not out.is_meta:
            self.source.fill((piece, out[place]) for piece, place in places)

    def _format(self, piece: Piece) -> str:
        """One of `PLAIN`, `FP8` for block scales, `MXFP8` or `FP4`."""
        header = self.source.header(piece._replace(shape=()))
        # Other integer formats have that type too, but not these scales.
        if header and header.dtype == FP4 and len(piece.shape) == 2 and self._scale_type(piece) in (POWERS, EXPONENTS):
            return FP4
        stored = self._type(piece, (*PLAIN, FP8) if len(piece.shape) == 2 else PLAIN)
        mx_scales = stored == FP8 and self._scale_type(piece) == EXPONENTS
        return MXFP8 if mx_scales and piece.shape[1] % mx.GROUP == 0 else stored

    def _scale_type(self, piece: Piece) -> str | None:
        header = self.source.header(Piece(self._scales_name(piece), (), ()))
        return header and header.dtype

    def _type(self, piece: Piece, allowed: Sequence[str]) -> str:
        """A tensor's stored type, once its header is known to fit the config."""
        header = self.source.header(piece)
        if header is None:
            raise StartupError(f"The checkpoint has no tensor {piece.name}. Is a shard missing?")
        if header.dtype not in allowed:
            raise StartupError(
                f"{piece.name} is stored as {header.dtype}, an unknown weight format. "
                f"Pronk reads {', '.join(PLAIN)}; {FP8} matrices with {BLOCK} x {BLOCK} block scales or with a "
                f"{EXPONENTS} exponent for each {mx.GROUP} inputs; and FP4 ones as {FP4}, with {POWERS} scales."
            )
        if header.shape != piece.shape:
            raise StartupError(
                f"{piece.name} has shape {list(header.shape)}, but the config gives {list(piece.shape)}."
            )
        return header.dtype


def _blocks(piece: Piece, *block: int) -> Piece:
    """The same piece of a tensor that has one element, such as a scale, for each `block` of rows and columns."""
    shape, part = [], []
    for axis, size, step in zip(piece.part, piece.shape, block, strict=True):
        if axis.start % step or (axis.stop % step and axis.stop != size):
            raise StartupError(
                f"A share of {len(axis)} out of {size} would cut through the {step}-wide FP8 scale blocks of "
                f"{piece.name}. Choose a smaller --tensor-parallel-size."
            )
        shape.append(-(-size // step))
        part.append(range(axis.start // step, -(-axis.stop // step)))
    return Piece(piece.name, tuple(shape), tuple(part))


def _check_exponents(pieces: Sequence[Piece], exponents: Tensor) -> None:
    """Waits for the device once, however many experts the pieces are."""
    if exponents.is_meta or (largest := int(exponents.max())) <= mx.LARGEST_EXPONENT:
        return
    parts = exponents.split([len(piece.part[0]) for piece in pieces])
    name = next(piece.name for piece, part in zip(pieces, parts, strict=True) if part.max() == largest)
    raise StartupError(
        f"{name.removesuffix('.weight')}{SCALES} holds a scale of 2^{largest - 127}. "
        f"The GPU's MXFP8 kernels take scales up to 2^{mx.LARGEST_EXPONENT - 127}."
    )
