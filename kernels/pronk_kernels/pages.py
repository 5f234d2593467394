"""Keeps the page table on the device up to date, with no copy from the host."""

import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout
from pronk_kernels.op import jit, op


def list_pages_reference(table: Tensor, layout: Layout) -> None:
    table[layout.token_slots, layout.positions // layout.page_size] = layout.rows // layout.page_size


@op(reference=list_pages_reference)
def list_pages(table: Tensor, layout: Layout) -> None:
    """Enters in `table` [slots, pages a sequence] the pages that the batch's tokens lie in."""
    tokens = len(layout.positions)
    where = layout.token_slots, layout.positions, layout.rows
    _list_pages[(triton.cdiv(tokens, 256),)](table, table.stride(0), *where, tokens, layout.page_size, 256)


@jit("stride", "tokens")
def _list_pages(
    table: tl.tensor,
    stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tokens - 1)
    place = tl.load(slots + token) * stride + tl.load(positions + token) // PAGE_SIZE
    tl.store(table + place, tl.load(rows + token) // PAGE_SIZE)
