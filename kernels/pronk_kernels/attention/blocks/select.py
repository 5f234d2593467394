"""Chooses each token's blocks: its own, and the earlier ones that score best."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.blocks.score import score_blocks
from pronk_kernels.gemm.fp8 import narrowed
from pronk_kernels.layout import Layout
from pronk_kernels.op import follow, jit, op

SCRATCH = 1 << 27  # scores held at once, however long the context: 512 MiB
LOWEST = tl.constexpr(-(2**31))
CFG = {"fan": 4, "warps": 4}


def select_blocks_reference(q: Tensor, keys: Tensor, layout: Layout, block: int, top: int) -> Tensor:
    out = q.new_full((*q.shape[:2], top), -1, dtype=torch.int32)
    for tokens, span in layout.sequences():
        own = layout.positions[tokens, None, None] // block
        earlier = (span.start + span.count - 1) // block
        rows = layout.cached(keys, span)[: earlier * block].float()
        scores = (narrowed(q[tokens], keys.dtype).float() @ rows.T).unflatten(2, (earlier, block)).amax(3)
        scores.masked_fill_(torch.arange(earlier, device=q.device) >= own, -torch.inf)
        best = scores.argsort(dim=2, descending=True, stable=True)[..., : top - 1]
        out[tokens] = F.pad(best.masked_fill(best >= own, -1), (0, top - best.shape[2]), value=-1)
        out[tokens, :, -1:] = own
    return out


@op(reference=select_blocks_reference)
def select_blocks(q: Tensor, keys: Tensor, layout: Layout, block: int, top: int) -> Tensor:
    """For each token and head, its own block and the `top` - 1 earlier ones that hold the highest q . key.

    q: [tokens, heads, dim], with any token stride; it is rounded to the keys' type. keys: [pages, page size, dim], the
    batch's own included. `top` is a power of two.
    Returns [tokens, heads, top] int32: blocks by their place in the sequence, in any order, and -1 for none.
    """
    assert block == layout.page_size
    (tokens, heads, _), width = q.shape, triton.cdiv(layout.max_length, 16 * block) * 16
    slab = max(1, min(tokens, SCRATCH // (heads * width)))
    scores = q.new_empty(slab, heads, width, dtype=torch.float32)
    out = q.new_empty(tokens, heads, top, dtype=torch.int32)
    for first in range(0, tokens, slab):
        count = min(slab, tokens - first)
        if layout.max_length > top * block:
            score_blocks(q, keys, layout, top, first, scores[:count])
        _select[(count, heads)](
            scores, width, first, layout.positions, layout.token_slots, out, block, top, CFG["fan"], num_warps=CFG["warps"], launch_pdl=True
        )
    return out


@jit()
def _ranks(scores: tl.tensor, block: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Scores as int32s in the same order. Each is above LOWEST, which stands for none, and has room to add 1."""
    bits = tl.load(scores + block, block < count).to(tl.int32, bitcast=True)
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)
    return tl.where(block < count, tl.minimum(tl.maximum(ordered, LOWEST + 1), -2 - LOWEST), LOWEST)


@jit("first", "width")
def _select(
    scores: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    FAN: tl.constexpr,
) -> None:
    """An exact top-k, best first, without a sort.

    Cut the blocks into sets by their remainder modulo `stride`: the k best lie in the k sets with the best maxima.
    Each round cuts those into FAN, and keeps the best k again by comparing all pairs, until a set is one block.
    """
    token, head, heads = first + tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    own, live = tl.load(positions + token) // BLOCK, tl.load(token_slots + token) != 0
    scores += (tl.program_id(0) * heads + head) * width
    entry, part = tl.arange(0, TOP), tl.arange(0, TOP * FAN)
    follow()
    chosen, stride = entry, TOP
    while (stride == TOP) & (own >= TOP) | (stride < own):
        sets = tl.reshape(chosen[:, None] + stride * tl.arange(0, FAN), TOP * FAN)
        stride *= FAN
        best = tl.full((TOP * FAN,), LOWEST, tl.int32)
        for start in range(0, own, 16 * stride):
            members = sets + (start + stride * tl.arange(0, 16))[:, None]
            best = tl.maximum(best, tl.max(_ranks(scores, members, own), 0))
        place = tl.sum((best[:, None] + (part[:, None] < part) > best).to(tl.int32), 0)
        chosen = tl.sum(tl.where(place == entry[:, None], sets, 0), 1)
    chosen = tl.where(entry == TOP - 1, own, tl.where(chosen < own, chosen, -1))
    tl.store(out + (token * heads + head) * TOP + entry, tl.where(live, chosen, -1))
