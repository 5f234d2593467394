"""Attention over the chosen blocks. A few tokens each fetch their blocks; many are sorted by block instead."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pronk_kernels.attention.blocks.by_block import attend_by_block
from pronk_kernels.attention.blocks.by_token import attend_by_token
from pronk_kernels.layout import Layout
from pronk_kernels.op import op

SORTED_TOKENS = 256


def block_attention_reference(
    q: Tensor, kv: Tensor, blocks: Tensor, layout: Layout, block: int, scale: float
) -> Tensor:
    out = q.new_zeros(q.shape)
    for tokens, span in layout.sequences():
        k, v = layout.cached(kv, span).to(q.dtype).transpose(0, 1).chunk(2)
        keys = torch.arange(k.shape[1], device=q.device)
        # One more column takes the -1s.
        chosen = blocks.new_zeros(span.count, len(k), len(keys) // block + 2, dtype=torch.bool)
        chosen.scatter_(2, blocks[tokens].long() % chosen.shape[2], True)
        visible = chosen[..., keys // block] & (keys <= layout.positions[tokens, None, None])
        grouped = q[tokens].unflatten(1, (len(k), -1)).permute(1, 2, 0, 3)
        mask = visible.transpose(0, 1)[:, None]
        attended = F.scaled_dot_product_attention(grouped, k[:, None], v[:, None], mask, scale=scale, enable_gqa=True)
        out[tokens] = attended.flatten(0, 1).transpose(0, 1)
    return out


@op(reference=block_attention_reference)
def block_attention(q: Tensor, kv: Tensor, blocks: Tensor, layout: Layout, block: int, scale: float) -> Tensor:
    """Each token attends to its `blocks`, up to itself. The batch's own keys and values must be in `kv` already.

    q: [tokens, heads, dim], with any token stride. dim is a power of two, from 32 to 128. At most 64 heads share a
        KV head.
    kv: [pages, page size, 2 * kv heads, dim]: a row holds a token's keys, then its values.
    blocks: as `select_blocks` returns them. Returns q's shape, contiguous.
    """
    assert block == layout.page_size
    assert q.shape[1] <= 64 * blocks.shape[1]
    out = q.new_empty(q.shape)
    attend = attend_by_block if layout.tiles and len(q) >= SORTED_TOKENS else attend_by_token
    attend(q, kv, blocks, layout, scale * math.log2(math.e), out)
    return out
