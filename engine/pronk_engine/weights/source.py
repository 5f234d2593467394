"""What a model's weights are read from, and the names of their stored types."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

FP8 = "F8_E4M3"
FP4 = "I8"  # two codes a byte
EXPONENTS = "U8"  # the type of an MXFP8 matrix's scales
POWERS = "F8_E8M0"  # the same bytes, as FP4's scales and some releases' block scales are typed
SCALES = ".weight_scale_inv"  # in place of ".weight"; despite it, a value is its code times the scale
SHORT_SCALES = ".scale"  # as DeepSeek-V4 has it


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class Piece(NamedTuple):
    """A block of one stored tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, by the config
    part: tuple[range, ...]  # along each axis


class Source(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The stored tensors, each of which must be read or knowingly skipped."""

    def header(self, piece: Piece) -> Header | None: ...

    def fill(self, parts: Iterable[tuple[Piece, Tensor]]) -> None:
        """Copies each piece into its tensor. Numbers are converted to that type, but uint8 takes the stored bytes."""
