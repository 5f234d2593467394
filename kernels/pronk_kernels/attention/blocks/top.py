"""An exact top-k of block scores, without a sort.

Cut the blocks into sets by their remainder modulo `stride`: the k best lie in the k sets with the best maxima. Each
round cuts those into FAN, and keeps the best k again by comparing all pairs, until a set is one block.
"""

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.gluon import jit
from pronk_kernels.layout import Layout
from pronk_kernels.op import multiprocessors

FAN = gl.constexpr(4)
LOWEST = gl.constexpr(-(2**31))


def top_blocks(scores: Tensor, layout: Layout, first: int, out: Tensor) -> None:
    """`select_blocks` into `out`, for the tokens from `first` on that have `scores` [tokens, heads, blocks]."""
    count, heads, width = scores.shape
    arguments = scores, width, first, layout.positions, layout.token_slots, out, layout.page_size, out.shape[2]
    # Programs that share an SM must fit in the registers that scoring leaves, or they start only once it has ended.
    warps, registers = (8, None) if count <= multiprocessors(out.device) else (4, 64)
    _top_blocks[(count, heads)](*arguments, num_warps=warps, maxnreg=registers, launch_pdl=True)


@jit()
def _best(scores: gl.tensor, sets: gl.tensor, stride: gl.tensor, count: gl.tensor, PAIRS: gl.constexpr) -> gl.tensor:
    """Each set's best score, as int32s in the same order. Each has room to add 1, and only empty sets get LOWEST."""
    MEMBERS: gl.constexpr = max(16, 4 * PAIRS.threads_per_warp[0])
    blocks = sets[None, :] + gl.arange(0, MEMBERS, gl.SliceLayout(1, PAIRS))[:, None] * stride
    best = gl.full(blocks.shape, -float("inf"), gl.float32, PAIRS)  # against which a NaN loses
    for start in range(0, count, MEMBERS * stride):
        best = gl.maximum(best, gl.load(scores + (start + blocks), start + blocks < count, -float("inf")))
    bits = gl.max(best, 0).to(gl.int32, bitcast=True)
    return gl.where(sets < count, bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST)


@jit("first", "width")
def _top_blocks(
    scores: gl.tensor,
    width: gl.tensor,
    first: gl.tensor,
    positions: gl.tensor,
    token_slots: gl.tensor,
    out: gl.tensor,
    BLOCK: gl.constexpr,
    TOP: gl.constexpr,
) -> None:
    SETS: gl.constexpr = TOP * FAN
    LANES: gl.constexpr = max(1, min(SETS // 4, 32 * gl.num_warps() // SETS))  # that share a set's comparisons
    PAIRS: gl.constexpr = gl.BlockedLayout([4, 1], [LANES, 32 // LANES], [1, gl.num_warps()], [0, 1])
    OTHERS: gl.constexpr = gl.SliceLayout(1, PAIRS)
    bests = gl.allocate_shared_memory(gl.int32, [SETS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    places = gl.allocate_shared_memory(gl.int32, [SETS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    token, head, heads = first + gl.program_id(0), gl.program_id(1), gl.num_programs(1)
    own, live = gl.load(positions + token) // BLOCK, gl.load(token_slots + token) != 0
    scores, out = scores + (gl.program_id(0) * heads + head) * width, out + (token * heads + head) * TOP
    mine, other = gl.arange(0, SETS, gl.SliceLayout(0, PAIRS)), gl.arange(0, SETS, OTHERS)[:, None]
    gdc_wait()
    gdc_launch_dependents()
    if own < TOP:
        all_blocks = gl.where(mine == TOP - 1, gl.where(live, own, -1), gl.where(mine < own, mine, -1))
        gl.store(out + mine, all_blocks, mine < TOP)
        return
    gl.store(out + TOP - 1, own)
    sets, stride = mine, gl.to_tensor(SETS)
    while stride > 0:
        best = _best(scores, sets, stride, own, PAIRS)
        bests.store(best)
        place = gl.sum((bests.load(OTHERS)[:, None] + (other < mine[None, :]) > best[None, :]).to(gl.int32), 0)
        if stride < own:
            places.store(sets * SETS + place)
            placed = places.load(OTHERS)[:, None]
            sets = gl.sum(gl.where(placed & SETS - 1 == mine[None, :] // FAN, placed, 0), 0) // SETS
            sets, stride = sets + mine % FAN * stride, stride * FAN
        else:
            gl.store(out + place, sets, place < TOP - 1)
            stride = 0
