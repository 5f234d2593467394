"""A folder of safetensors files, read a few megabytes at a time by several threads."""

import hashlib
import json
import math
import mmap
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pronk_engine.errors import StartupError
from pronk_engine.weights.source import EXPONENTS, FP4, FP8, POWERS, Header, Piece

THREADS = 8
BLOCK_BYTES = 16 << 20  # of a file, which a thread holds at once
TYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I32": torch.int32,
    FP8: torch.float8_e4m3fn,
    POWERS: torch.float8_e8m0fnu,
    FP4: torch.int8,
    EXPONENTS: torch.uint8,
}


class Stored(NamedTuple):
    header: Header
    path: Path
    offset: int


class Block(NamedTuple):
    """Some rows of a piece."""

    stored: Stored  # those rows, whole
    rest: tuple[slice, ...]  # the piece's part of the other axes
    out: Tensor


class Checkpoint:
    """Opening one reads only the headers, and checks that each file is as long as they say."""

    def __init__(self, folder: Path) -> None:
        self.shards = _shards(folder)
        self.tensors = {name: stored for path in self.shards for name, stored in _contents(path)}

    @property
    def names(self) -> Collection[str]:
        return self.tensors.keys()

    def header(self, piece: Piece) -> Header | None:
        stored = self.tensors.get(piece.name)
        return stored and stored.header

    def fill(self, parts: Iterable[tuple[Piece, Tensor]]) -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(_copy, (block for piece, out in parts for block in self._blocks(piece, out))))

    def sample_hash(self) -> str:
        """Of the last 64 KiB of each shard. That tells one release from another, without reading either."""
        digest = hashlib.sha256()
        for path in self.shards:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 2**16))
                digest.update(file.read())
        return digest.hexdigest()[:12]

    def _blocks(self, piece: Piece, out: Tensor) -> Iterator[Block]:
        ((_, *widths), dtype), path, offset = self.tensors[piece.name]
        row_bytes = math.prod(widths) * TYPES[dtype].itemsize
        step, rest = max(1, BLOCK_BYTES // row_bytes), tuple(slice(axis.start, axis.stop) for axis in piece.part[1:])
        for row in range(0, len(out), step):
            rows, start = out[row : row + step], offset + (piece.part[0].start + row) * row_bytes
            yield Block(Stored(Header((len(rows), *widths), dtype), path, start), rest, rows)


@torch.inference_mode()
def _copy(block: Block) -> None:
    ((shape, dtype), path, offset), rest, out = block
    kind, skip = TYPES[dtype], offset % mmap.ALLOCATIONGRANULARITY
    size = skip + math.prod(shape) * kind.itemsize
    with path.open("rb") as file:
        window = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset - skip)
    stored = torch.frombuffer(window, dtype=kind, offset=skip).view(shape)[:, *rest]
    out.copy_(stored.view(torch.uint8) if out.dtype == torch.uint8 else stored)


def _contents(path: Path) -> Iterator[tuple[str, Stored]]:
    if not path.is_file():
        raise StartupError(f"The shard {path} is missing. Download the model again.")
    try:
        safe_open(path, "numpy")  # checks the header, but does not tell where tensors lie
    except (SafetensorError, OSError) as error:
        raise StartupError(f"The shard {path} is cut off or damaged ({error}). Download it again.") from error
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    for name, entry in entries.items():
        if name != "__metadata__":
            yield name, Stored(Header(tuple(entry["shape"]), entry["dtype"]), path, start + entry["data_offsets"][0])


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return sorted(folder.glob("*.safetensors"))
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is not a JSON object with a weight_map ({error}).") from error
