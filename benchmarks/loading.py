"""The loader's speed and host memory for one rank, beside a plain read of the same files.

Writes a checkpoint of random bytes with a release's own tensors, at full width but with fewer layers.
Usage: python benchmarks/loading.py FOLDER [--layers 6] [--ranks 4] [--device cuda]
"""

import argparse
import copy
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from pronk_engine.cache import Cache
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import Group
from pronk_engine.presets import PRESETS
from pronk_engine.weights.checkpoint import TYPES, Checkpoint
from pronk_engine.weights.dummy import Dummy
from pronk_engine.weights.reader import Weights
from pronk_engine.weights.source import Header, Piece, Source

SHARD_BYTES = 5 * 10**9


class Table(Dummy):
    """Notes the tensors that a model asks for."""

    def __init__(self, fp8: str) -> None:
        super().__init__(fp8)
        self.headers: dict[str, Header] = {}

    def header(self, piece: Piece) -> Header:
        shape, dtype = header = super().header(piece)
        if shape:
            wide = dtype == "F32" and len(shape) > 1 and piece.name.endswith(".weight")
            self.headers[piece.name] = Header(shape, "BF16" if wide else dtype)
        return header


@torch.inference_mode()
def load(release: Release, source: Source, ranks: int, device: torch.device) -> int:
    """Builds the last rank's model, and returns its bytes."""
    weights = Weights(source, Group(ranks - 1, ranks), device, torch.bfloat16, for_gpu=True)
    release.architecture(release.config, weights, Cache(128, torch.bfloat16, device))
    if device.type == "cuda":
        torch.cuda.synchronize()
    return weights.tally.size


def write(release: Release, folder: Path) -> None:
    load(release, table := Table(release.architecture.FP8), 1, torch.device("meta"))
    noise, shards, total = torch.randint(64, [1 << 12], dtype=torch.uint8), {}, 0
    for name, (shape, dtype) in table.headers.items():
        size = math.prod(shape) * TYPES[dtype].itemsize
        shards.setdefault(total // SHARD_BYTES, {})[name] = size, TYPES[dtype], shape
        total += size
    folder.mkdir(parents=True)
    for index, shard in shards.items():
        tensors = {
            name: noise.repeat(-(-size // len(noise)))[:size].view(dtype).view(shape)
            for name, (size, dtype, shape) in shard.items()
        }
        save_file(tensors, folder / f"model-{index:05}.safetensors")
    os.sync()


def read(paths: list[Path]) -> int:
    buffer = bytearray(16 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return sum(path.stat().st_size for path in paths)


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(name: str, run: Callable[[], int]) -> None:
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    disk, start = process.io_counters().read_bytes, time.perf_counter()
    size = run() / 1e9
    seconds, disk = time.perf_counter() - start, process.io_counters().read_bytes - disk
    done.set()
    figures = size, seconds, size / seconds, disk / 1e9, (max(sizes) - sizes[0]) / 1e9
    print("|", name, "|", *(f"{figure:.2f} |" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="written unless it exists")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    raw = copy.deepcopy(PRESETS["glm-5.3-flash"])
    raw["text_config"]["num_hidden_layers"] = args.layers
    release = Release.parse(raw, {})
    if not args.folder.exists():
        write(release, args.folder)
    checkpoint = Checkpoint(args.folder)
    load(release, release.dummy(), args.ranks, args.device)  # so that the device's first use is not timed
    print(len(checkpoint.names), "tensors")
    print("| | GB | Seconds | GB/s | GB from the disk | Growth of resident memory, GB |")
    for name, run in {
        "Plain read": lambda: read(checkpoint.shards),
        "One rank": lambda: load(release, Checkpoint(args.folder), args.ranks, args.device),
    }.items():
        evict(checkpoint.shards)
        measure(f"{name}, cold", run)
        measure(f"{name}, warm", run)


if __name__ == "__main__":
    main()
