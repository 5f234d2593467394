"""Turns one sequence's selected pools into a bit for each query and key, and lists the tiles that hold any."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import jit

KEYS = tl.constexpr(64)  # in a tile: the bits of a word
QUERIES = tl.constexpr(128)  # in a block


class Masks(NamedTuple):
    bits: Tensor  # [queries up to a whole block, tiles] int64. Defined up to the last tile that the block reaches
    tiles: Tensor  # [blocks, 2 + tiles] int32: how many tiles the block wants, 1 at the least; those; and a 0


def mask_keys(pools: Tensor, places: Tensor, start: int, pool: int, page_size: int) -> Masks:
    """`pools` are from `select_pools`, for the positions from `start` on. `places` are from `read_latents`."""
    count, budget = len(pools), pools.shape[1] - 1
    blocks, width = triton.cdiv(count, QUERIES.value), triton.cdiv(start + count, KEYS.value)
    bits = pools.new_empty(blocks * QUERIES.value, width, dtype=torch.int64)
    tiles = pools.new_empty(blocks, 2 + width)
    sizes = pool, page_size // pool, budget, triton.next_power_of_2(budget)
    _set_bits[(len(bits),)](pools, places, bits, start, count, width, *sizes, num_warps=1)
    _list_tiles[(blocks,)](bits, tiles, start, width, num_warps=8)
    return Masks(bits, tiles)


@jit()
def _reach(block: tl.tensor, start: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cdiv(start + (block + 1) * QUERIES, KEYS), width)


@jit()
def _join(tile: tl.tensor, word: tl.tensor, next_tile: tl.tensor, next_word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return next_tile, tl.where(tile == next_tile, word | next_word, next_word)


@jit()
def _first_keys(
    pools: tl.tensor, places: tl.tensor, live: tl.tensor, POOL: tl.constexpr, PER_PAGE: tl.constexpr
) -> tl.tensor:
    """The position of each pool's first key. Where there is none, more than any."""
    row = tl.load(pools, live, -1)
    place = tl.load(places + row // PER_PAGE, row >= 0)
    return tl.where(row >= 0, (place * PER_PAGE + row % PER_PAGE) * POOL, -POOL).to(tl.uint32)


@jit("pools", "start", "count", "width")
def _set_bits(
    pools: tl.tensor,
    places: tl.tensor,
    bits: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    POOL: tl.constexpr,
    PER_PAGE: tl.constexpr,
    BUDGET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    query = tl.program_id(0)
    pools += query * (BUDGET + 1)
    bits += query * width
    length = tl.where(query < count, start + query + 1, 0)
    # The unfinished pool follows from the position alone.
    whole, one = length // POOL * POOL, tl.full((), 1, tl.int64)
    unfinished = (one << length % POOL) - 1 << whole % KEYS
    reach = _reach(query // QUERIES, start, width)
    for first in range(0, reach, 128):
        cleared = first + tl.arange(0, 128)
        tl.store(bits + cleared, tl.where(cleared == whole // KEYS, unfinished, 0), cleared < reach)
    tl.debug_barrier()

    # Pools come in order, so those of a tile are neighbours. The last of them stores the bits of all.
    entry, listed = tl.arange(0, BLOCK), tl.minimum(length // POOL, BUDGET)
    key = _first_keys(pools + entry, places, entry < listed, POOL, PER_PAGE)
    tile, word = tl.associative_scan((key // KEYS, (one << POOL) - 1 << (key % KEYS).to(tl.int64)), 0, _join)
    last = _first_keys(pools + entry + 1, places, entry + 1 < listed, POOL, PER_PAGE) // KEYS != tile
    word |= tl.where(tile == (whole // KEYS).to(tl.uint32), unfinished, 0)
    tl.store(bits + tile, word, last & (tile < reach.to(tl.uint32)))


@jit("start", "width")
def _list_tiles(bits: tl.tensor, tiles: tl.tensor, start: tl.tensor, width: tl.tensor) -> None:
    block = tl.program_id(0)
    bits += (block * QUERIES + tl.arange(0, QUERIES)[:, None]) * width
    tiles += block * (2 + width)
    count, reach = 0, _reach(block, start, width)
    for first in range(0, reach, 64):
        tile = first + tl.arange(0, 64)
        wanted = tl.max((tl.load(bits + tile, tile < reach, 0) != 0).to(tl.int32), 0)
        tl.store(tiles + count + tl.cumsum(wanted, 0), tile, wanted > 0)
        count += tl.sum(wanted)
    tl.store(tiles, tl.maximum(count, 1))
    tl.store(tiles + count + 1 + tl.arange(0, 2), 0, tl.arange(0, 2) <= (count == 0))
