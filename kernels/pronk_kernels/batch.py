"""Opens a batch on the device, so that neither a page table nor a sampled token need come from the host."""

import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout
from pronk_kernels.op import jit, op


def open_batch_reference(tokens: Tensor, held: Tensor, layout: Layout) -> None:
    layout.page_table[layout.token_slots, layout.positions // layout.page_size] = layout.rows // layout.page_size
    tokens.copy_(tokens.where(tokens >= 0, held[layout.token_slots, (~tokens).clamp(min=0)]))


@op(reference=open_batch_reference)
def open_batch(tokens: Tensor, held: Tensor, layout: Layout) -> None:
    """Enters the batch's pages in its page table, and replaces each token ~i by column i of `held` [slots, any]."""
    count, table = len(tokens), layout.page_table
    where = layout.token_slots, layout.positions, layout.rows, count, layout.page_size
    _open_batch[(triton.cdiv(count, 256),)](tokens, held, held.stride(0), table, table.stride(0), *where, 256)


@jit("held_stride", "stride", "count")
def _open_batch(
    tokens: tl.tensor,
    held: tl.tensor,
    held_stride: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = index < count
    slot, token = tl.load(slots + index, real), tl.load(tokens + index, real, 0)
    place = slot * stride + tl.load(positions + index, real) // PAGE_SIZE
    tl.store(table + place, tl.load(rows + index, real) // PAGE_SIZE, real)
    tl.store(tokens + index, tl.load(held + slot * held_stride + ~token, token < 0), token < 0)
