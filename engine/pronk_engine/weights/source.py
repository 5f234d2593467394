"""Where tensors come from: a folder of safetensors files, or a random generator."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pronk_engine.errors import StartupError
from pronk_kernels.gemm.mx import GROUP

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

    def fill(self, piece: Piece, out: Tensor) -> None:
        """Converts numbers to the type of `out`, unless that is uint8, which takes the stored bytes."""


class Checkpoint:
    """A release's files. Opening one reads only the headers, and checks that each file is as long as they say."""

    def __init__(self, folder: Path) -> None:
        self.files, self.shards = {}, _shards(folder)
        for path in self.shards:
            if not path.is_file():
                raise StartupError(f"The shard {path} is missing. Download the model again.")
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"The shard {path} is cut off or damaged ({error}). Download it again.") from error
            self.files.update(dict.fromkeys(file.keys(), file))

    @property
    def names(self) -> Collection[str]:
        return self.files.keys()

    def header(self, piece: Piece) -> Header | None:
        if piece.name not in self.files:
            return None
        stored = self.files[piece.name].get_slice(piece.name)
        return Header(tuple(stored.get_shape()), stored.get_dtype())

    def fill(self, piece: Piece, out: Tensor) -> None:
        index = tuple(slice(axis.start, axis.stop) for axis in piece.part)
        stored = self.files[piece.name].get_slice(piece.name)[index]
        out.copy_(stored.view(torch.uint8) if out.dtype == torch.uint8 else stored)

    def sample_hash(self) -> str:
        """Of the last 64 KiB of each shard. That tells one release from another, without reading either."""
        digest = hashlib.sha256()
        for path in self.shards:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 2**16))
                digest.update(file.read())
        return digest.hexdigest()[:12]


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return sorted(folder.glob("*.safetensors"))
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is not a JSON object with a weight_map ({error}).") from error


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

    def fill(self, piece: Piece, out: Tensor) -> None:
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
