"""What a draft layer needs on the device between a step's samples and its own weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout
from pronk_kernels.norm import rms_norm_reference
from pronk_kernels.op import follow, jit, op
from pronk_kernels.sampling.state import SamplingState


def skip_accepted_reference(
    hidden: Tensor, sources: Tensor, tokens: Tensor, state: SamplingState, layout: Layout, out: Tensor
) -> None:
    slots, positions, sampled = layout.token_slots, layout.positions, tokens < 0
    accepted = state.accepted[slots] * sampled
    tokens.copy_(tokens.where(~sampled, state.tokens[slots, 0]))
    out.copy_(hidden[sources + accepted])
    positions += accepted
    layout.lengths.add_(accepted)
    pages = layout.page_table[slots, positions // layout.page_size]
    layout.rows.copy_(pages * layout.page_size + positions % layout.page_size)


@op(reference=skip_accepted_reference)
def skip_accepted(
    hidden: Tensor, sources: Tensor, tokens: Tensor, state: SamplingState, layout: Layout, out: Tensor
) -> None:
    """Moves each sequence of `layout`, which has one token, on by the drafts that its slot has just accepted.

    Only those move whose entry of `tokens` is negative, which becomes the slot's last sample. `sources` has their rows
    of `hidden` before the move, and `out` gets those after it. Both are contiguous.
    """
    _skip_accepted[(len(tokens),)](
        *(hidden, sources, tokens, state.accepted, state.tokens, state.tokens.stride(0), out),
        *(layout.token_slots, layout.positions, layout.lengths, layout.rows),
        *(layout.page_table, layout.page_table.stride(0), layout.page_size),
        *(hidden.shape[1], triton.next_power_of_2(hidden.shape[1])),
    )


@jit("sources", "tokens", "table_stride")
def _skip_accepted(
    hidden: tl.tensor,
    sources: tl.tensor,
    tokens: tl.tensor,
    accepted: tl.tensor,
    samples: tl.tensor,
    sample_stride: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    seq, column = tl.program_id(0), tl.arange(0, BLOCK)
    slot, token, position = tl.load(slots + seq), tl.load(tokens + seq), tl.load(positions + seq)
    ahead = tl.load(accepted + slot, token < 0, 0)
    row = tl.load(hidden + (tl.load(sources + seq) + ahead).to(tl.int64) * WIDTH + column, column < WIDTH)
    tl.store(out + seq * WIDTH + column, row, column < WIDTH)
    tl.debug_barrier()  # every thread has read what one now overwrites
    if token < 0:
        position += ahead
        page = tl.load(table + slot * table_stride + position // PAGE_SIZE)
        tl.store(tokens + seq, tl.load(samples + slot * sample_stride))
        tl.store(positions + seq, position)
        tl.store(lengths + seq, position + 1)
        tl.store(rows + seq, page * PAGE_SIZE + position % PAGE_SIZE)


def join_normed_reference(hidden: Tensor, tokens: Tensor, embedding: Tensor, gains: Tensor, eps: float) -> Tensor:
    parts = zip((embedding[tokens], hidden), gains.chunk(2), strict=True)
    return torch.cat([rms_norm_reference(part, gain, eps) for part, gain in parts], 1)


@op(reference=join_normed_reference)
def join_normed(hidden: Tensor, tokens: Tensor, embedding: Tensor, gains: Tensor, eps: float) -> Tensor:
    """[rows, 2 * width]: each token's embedding and then its row of `hidden`, each under an RMSNorm of its own.

    gains: [2 * width]. All are contiguous.
    """
    rows, width = hidden.shape
    out = hidden.new_empty(rows, 2 * width)
    block = triton.next_power_of_2(width)
    _join_normed[(rows, 2)](hidden, tokens, embedding, gains, out, eps, width, block, num_warps=8, launch_pdl=True)
    return out


@jit("tokens")
def _join_normed(
    hidden: tl.tensor,
    tokens: tl.tensor,
    embedding: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, half, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    gain = tl.load(gains + half * WIDTH + column, column < WIDTH)
    follow()
    source = embedding + tl.load(tokens + row).to(tl.int64) * WIDTH if half == 0 else hidden + row * WIDTH
    x = tl.load(source + column, column < WIDTH, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out + (2 * row + half) * WIDTH + column, x * gain.to(tl.float32), column < WIDTH)
