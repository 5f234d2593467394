"""A sequence's latest rows, which its slot keeps by position modulo the ring's length.

With n rows more than its readers look back, a ring lets the next batch begin again at any of the last n + 1 tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout, Span, span_of
from pronk_kernels.op import follow, jit, op


def with_earlier(x: Tensor, ring: Tensor, span: Span, count: int) -> Tensor:
    """A span's rows `x` after the `count` before them. Those before position 0 may be anything. For references."""
    return torch.cat([ring[span.slot, torch.arange(span.start - count, span.start) % ring.shape[1]], x])


def keep_rows_reference(x: Tensor, ring: Tensor, layout: Layout) -> None:
    length = ring.shape[1]
    for tokens, span in layout.sequences():
        rows, end = with_earlier(x[tokens], ring, span, length), span.start + span.count
        ring[span.slot] = rows[-length:].roll(end, 0)
        if span.snapshot_slot and span.start < span.snapshot_at <= end:
            ring[span.snapshot_slot] = rows[span.snapshot_at - span.start :][:length].roll(span.snapshot_at, 0)


@op(reference=keep_rows_reference)
def keep_rows(x: Tensor, ring: Tensor, layout: Layout) -> None:
    """Enters x [tokens, width] in `ring` [slots, length, width], and in a snapshot's as far as that goes.

    It overwrites rows that the batch's first tokens look back to, so call it after they have.
    """
    _, length, width = ring.shape
    block = min(512, triton.next_power_of_2(width))
    _keep_rows[(layout.seqs, triton.cdiv(length, 8), triton.cdiv(width, block))](
        *(x, x.stride(0), ring, ring.stride(0), layout.starts, layout.lengths, layout.slots),
        *(layout.snapshot_at, layout.snapshot_slots, length, width, 8, block),
        launch_pdl=True,
    )


@jit()
def _keep_rows(
    x: tl.tensor,
    x_stride: tl.tensor,
    ring: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    snapshot_at: tl.tensor,
    snapshot_slots: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    seq = tl.program_id(0)
    start, end, shift = span_of(seq, starts, lengths)
    place, column = (
        tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.program_id(2) * BLOCK + tl.arange(0, BLOCK),
    )
    inside, cell = (place < LENGTH) & (column < WIDTH), place * WIDTH + column
    own = ring + tl.load(slots + seq).to(tl.int64) * slot_stride + cell
    snapshot, boundary = tl.load(snapshot_slots + seq).to(tl.int64), tl.load(snapshot_at + seq)
    if (snapshot > 0) & (start < boundary) & (boundary <= end):
        last = _last_before(boundary, place, LENGTH)
        source = tl.where(last >= start, x + (last + shift) * x_stride + column, own)
        tl.store(ring + snapshot * slot_stride + cell, tl.load(source, inside), inside)
        tl.debug_barrier()
    position = _last_before(end, place, LENGTH)
    fresh = inside & (position >= start)
    tl.store(own, tl.load(x + (position + shift) * x_stride + column, fresh), fresh)


@jit()
def _last_before(end: tl.tensor, place: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return end - 1 - (end - 1 - place + LENGTH) % LENGTH


@jit()
def looking_back(
    back: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    token_slots: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    ring: tl.tensor,
    slot_stride: tl.tensor,
    row_stride: tl.tensor,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """Pointers to the rows so far `back` from int64 `token`: in the batch's `x` if there, or else in its ring."""
    slot = tl.load(token_slots + token)
    in_batch = tl.load(token_slots + token - back, token >= back, -1) == slot
    kept = ring + slot.to(tl.int64) * slot_stride + (position - back) % LENGTH * row_stride
    return tl.where(in_batch, x + (token - back) * x_stride, kept)
