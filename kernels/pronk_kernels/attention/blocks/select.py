"""Chooses each token's blocks: its own, and the earlier ones that score best."""

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from pronk_kernels.attention.blocks.score import score_blocks
from pronk_kernels.attention.blocks.top import top_blocks
from pronk_kernels.gemm.fp8 import narrowed
from pronk_kernels.layout import Layout
from pronk_kernels.op import op

SCRATCH = 1 << 27  # scores held at once, however long the context: 512 MiB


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
    batch's own included. The kernel before this one may write only the blocks that hold those: older ones load early.
    `top` is a power of two, up to 64.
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
        top_blocks(scores[:count], layout, first, out)
    return out
