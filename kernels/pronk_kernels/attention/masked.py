"""Attention over one sequence's expanded keys and values, under a bit for each query and key.

A block takes 128 queries of one head through the tiles that any of them wants. Two warps load keys and values by TMA.
Two warpgroups take 64 queries each, and run a tile's softmax while the last tile's values are multiplied.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pronk_kernels.attention.masks import KEYS, QUERIES, Masks
from pronk_kernels.gluon import arrive, barriers, bit_set, jit, now

DIM = 256
SHARE = gl.constexpr(QUERIES.value // 2)  # of a block's queries, for each warpgroup
HALF = gl.constexpr(DIM // 2)
TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS.value, 16]))
TOTALS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM // 2, 16]))
STAGES = gl.constexpr(2)


def masked_attention(q: Tensor, kv: Tensor, masks: Masks, scale: float, out: Tensor) -> None:
    """q, out: [queries, heads, 256]. kv: [keys, heads, 512], a key and then a value. All are contiguous bf16."""
    heads, blocks = q.shape[1], len(masks.tiles)
    boxes = (TensorDescriptor.from_tensor(x.flatten(1), [64, HALF.value], TILE.value) for x in (q, kv, out))
    band = math.gcd(heads, 4)
    grid = band, blocks, heads // band
    _attend[grid](*boxes, masks.bits, masks.tiles, masks.bits.shape[1], scale * math.log2(math.e), maxnreg=168)


class Ring(NamedTuple):
    tiles: gl.shared_memory_descriptor  # two to a stage, side by side
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Job(NamedTuple):
    q: gl.tensor
    kv: gl.tensor
    out: gl.tensor
    bits: gl.tensor
    width: gl.tensor  # of `bits`
    scale: gl.tensor
    head: gl.tensor
    block: gl.tensor
    tiles: gl.tensor  # this block's
    count: gl.tensor  # of them
    k: Ring
    v: Ring


@jit("width")
def _attend(
    q: gl.tensor,
    kv: gl.tensor,
    out: gl.tensor,
    bits: gl.tensor,
    tiles: gl.tensor,
    width: gl.tensor,
    scale: gl.tensor,
) -> None:
    # Blocks start in order: a few heads at a time, whose keys and values then stay in L2, and the longest first.
    head, block = gl.program_id(2) * gl.num_programs(0) + gl.program_id(0), gl.num_programs(1) - 1 - gl.program_id(1)
    tiles += block * (width + 2)
    # A reduction leaves its result in a register that the whole warp shares, which the consumers have more of.
    count = gl.max(gl.load(tiles + gl.zeros([32], gl.int32, gl.BlockedLayout([1], [32], [4], [0]))), 0)
    keys, values = _ring(), _ring()
    job = Job(q, kv, out, bits, width, scale, head, block, tiles + 1, count, keys, values)
    fence_async_shared()
    gl.warp_specialize(
        [(_consume, (job, 0)), (_consume, (job, 1)), (_load, (job, keys, 0)), (_load, (job, values, 1))],
        [4, 1, 1],
        [240, 24, 24],
    )


@jit()
def _ring() -> Ring:
    tiles = gl.allocate_shared_memory(gl.bfloat16, [STAGES * 2, KEYS, HALF], TILE)
    return Ring(tiles, barriers(STAGES, 1), barriers(STAGES, 2))


@jit()
def _place(turn: gl.tensor) -> Any:
    """A turn's stage and phase."""
    turn = gl.to_tensor(turn).to(gl.uint32)
    return (turn % STAGES).to(gl.int32), (turn // STAGES & 1).to(gl.int32)


@jit()
def _load(job: Job, ring: Ring, VALUES: gl.constexpr) -> None:
    for turn in range(job.count):
        first = gl.load(job.tiles + turn) * KEYS
        stage, phase = _place(turn)
        mbarrier.wait(ring.empty.index(stage), phase ^ 1)
        mbarrier.expect(ring.full.index(stage), KEYS * HALF * 4)
        for half in gl.static_range(2):
            corner = [first, (job.head * 4 + VALUES * 2 + half) * HALF]
            tma.async_copy_global_to_shared(job.kv, corner, ring.full.index(stage), ring.tiles.index(stage * 2 + half))


@jit()
def _take(ring: Ring, turn: gl.tensor, due: gl.tensor = True) -> gl.tensor:
    """Waits for a turn's two tiles, and returns the first one's number."""
    stage, phase = _place(turn)
    mbarrier.wait(ring.full.index(stage), phase, due)
    return stage * 2


@jit()
def _give_back(ring: Ring, turn: gl.tensor) -> None:
    arrive(ring.empty.index(_place(turn)[0]))


@jit()
def _start_scores(query: gl.tuple, keys: Ring, tile: gl.tensor) -> gl.tensor:
    scores = gl.zeros((SHARE, KEYS), gl.float32, SCORES)
    for half in gl.static_range(2):
        key = keys.tiles.index(tile + half).permute((1, 0))
        scores = warpgroup_mma(query[half], key, scores, use_acc=half > 0, is_async=True)
    return scores


@jit()
def _softmax(scores: gl.tensor, word: gl.tensor, top: gl.tensor, mass: gl.tensor, scale: gl.tensor) -> Any:
    column = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
    scores = gl.where(bit_set(word[:, None], column), scores, -float("inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    weights, fade = gl.exp2(scores * scale - new_top[:, None]), gl.exp2(top - new_top)
    return now(weights), _by_total(fade), new_top, mass * fade + gl.sum(weights, 1)


@jit()
def _by_total(by_query: gl.tensor) -> gl.tensor:
    return gl.convert_layout(by_query, gl.SliceLayout(1, TOTALS), assert_trivial=True)[:, None]


@jit()
def _operand(weights: gl.tensor) -> gl.tensor:
    return gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, TOTALS, 2), assert_trivial=True)


@jit()
def _consume(job: Job, ME: gl.constexpr) -> None:
    first = job.block * QUERIES + ME * SHARE
    own, loaded = gl.allocate_shared_memory(gl.bfloat16, [2, SHARE, HALF], TILE), barriers(1, 1).index(0)
    fence_async_shared()
    mbarrier.expect(loaded, SHARE * HALF * 4)
    for half in gl.static_range(2):
        tma.async_copy_global_to_shared(job.q, [first, (job.head * 2 + half) * HALF], loaded, own.index(half))
    row = (first + gl.arange(0, SHARE, gl.SliceLayout(1, SCORES))) * job.width
    word, tile = gl.load(job.bits + (row + gl.load(job.tiles))), gl.load(job.tiles + 1)
    gl.thread_barrier()
    mbarrier.wait(loaded, 0)
    # Half of the query fits in registers, and spares shared memory that much of its traffic.
    query = own.index(0).load(gl.DotOperandLayout(0, SCORES, 2)), own.index(1)
    scores = warpgroup_mma_wait(0, (_start_scores(query, job.k, _take(job.k, 0)),))
    _give_back(job.k, 0)
    top = gl.full((SHARE,), -1e30, gl.float32, gl.SliceLayout(1, SCORES))  # finite, in case a query wants no key here
    weights, fade, top, mass = _softmax(scores, word, top, gl.zeros_like(top), job.scale)
    narrow = _operand(weights)
    left, right = gl.zeros((SHARE, HALF), gl.float32, TOTALS), gl.zeros((SHARE, HALF), gl.float32, TOTALS)
    keys = _take(job.k, 1, job.count > 1)
    for turn in range(1, job.count):
        word, tile = gl.load(job.bits + (row + tile)), gl.load(job.tiles + turn + 1)
        running = _start_scores(query, job.k, keys)
        left, right = now(left * fade), now(right * fade)
        values = _take(job.v, turn - 1)
        left = warpgroup_mma(narrow, job.v.tiles.index(values), left, is_async=True)
        right = warpgroup_mma(narrow, job.v.tiles.index(values + 1), right, is_async=True)
        scores = warpgroup_mma_wait(2, (running,))
        _give_back(job.k, turn)
        weights, fade, top, mass = _softmax(scores, word, top, mass, job.scale)
        # This wait is a loop. Without one here, ptxas moves the next line's wait ahead of the softmax.
        keys = _take(job.k, turn + 1, turn + 1 < job.count)
        left, right, narrow = warpgroup_mma_wait(0, (left, right, narrow))
        _give_back(job.v, turn - 1)
        narrow = _operand(weights)
    values, inverse = _take(job.v, job.count - 1), _by_total(1 / gl.maximum(mass, 0.5))  # a wanted key weighs 1
    totals = left * fade, right * fade
    for half in gl.static_range(2):
        total = warpgroup_mma(narrow, job.v.tiles.index(values + half), totals[half])
        own.index(half).store((total * inverse).to(gl.bfloat16))
    fence_async_shared()
    gl.thread_barrier()
    for half in gl.static_range(2):
        tma.async_copy_shared_to_global(job.out, [first, (job.head * 2 + half) * HALF], own.index(half))
    tma.store_wait(0)
