"""Pools each run of tokens into an entry, once its last token has arrived."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.compressed.entries import store_entries, store_entry
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.layout import Layout
from pronk_kernels.norm import rms_norm_reference
from pronk_kernels.op import follow, jit, op
from pronk_kernels.ring import looking_back, with_earlier
from pronk_kernels.rope import turn_pairs, turned_pairs


class Compressor(NamedTuple):
    """With a width of twice `dim`, an entry pools the first half of the run before, and the second of its own."""

    place_bias: Tensor  # [run, width], float32, added to the gates by place in the run
    gain: Tensor  # [dim], of the RMSNorm on an entry
    eps: float
    table: Tensor  # as in `rope`. An entry turns by the position of its run's first token

    @property
    def members(self) -> int:
        """The tokens that an entry pools."""
        return self.place_bias.numel() // len(self.gain)


def compress_reference(x: Tensor, ring: Tensor, compressor: Compressor, cache: Matrix, layout: Layout) -> None:
    (run, width), dim, members = compressor.place_bias.shape, len(compressor.gain), compressor.members
    member = torch.arange(members, device=x.device)
    for tokens, span in layout.sequences():
        ends = torch.arange(span.count, device=x.device)[-(span.start + 1) % run :: run]
        if not len(ends):
            continue
        rows = with_earlier(x[tokens], ring, span, members - 1).float().unflatten(1, (2, width // dim, dim))
        values, gates = rows[ends[:, None] + member, :, member // run].unbind(2)
        gates = gates + compressor.place_bias.view(run, -1, dim)[member % run, member // run]
        absent = (span.start + ends[:, None] + member < members - 1)[..., None]
        pooled = (gates.masked_fill(absent, -torch.inf).softmax(1) * values.masked_fill(absent, 0)).sum(1)
        normed = rms_norm_reference(pooled, compressor.gain.float(), compressor.eps)
        entries = turned_pairs(normed[:, None], compressor.table, span.start + ends + 1 - run)[:, 0]
        store_entries(
            entries, cache, layout.rows[tokens][ends] // min(run, layout.page_size), compressor.table.shape[1]
        )


@op(reference=compress_reference)
def compress(x: Tensor, ring: Tensor, compressor: Compressor, cache: Matrix, layout: Layout) -> None:
    """Caches each entry that the batch completes: its tokens' values, weighed by a softmax of their gates by channel.

    x: [tokens, 2 * width], values and then gates. ring: its earlier rows, from `keep_rows`. Both may be some columns of
    wider tensors. `run` and `dim` are powers of two.
    """
    run, members = len(compressor.place_bias), compressor.members
    _compress[(len(x),)](
        *(x, x.stride(0), ring, *ring.stride()[:2], compressor, *cache),
        *(layout.positions, layout.token_slots, layout.rows, min(run, layout.page_size), ring.shape[1]),
        *(run, members, min(members, 16), len(compressor.gain), compressor.table.shape[1]),
        num_warps=8 if members > 8 else 4,
        launch_pdl=True,
    )


@jit()
def _compress(
    x: tl.tensor,
    x_stride: tl.tensor,
    ring: tl.tensor,
    slot_stride: tl.tensor,
    row_stride: tl.tensor,
    compressor: Compressor,
    values: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    rows: tl.tensor,
    EVERY: tl.constexpr,
    LENGTH: tl.constexpr,
    RUN: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = MEMBERS // RUN * DIM
    follow()
    token = tl.program_id(0).to(tl.int64)
    position, channel = tl.load(positions + token), tl.arange(0, DIM)
    if (position + 1) % RUN != 0:
        return
    top, mass, total = tl.full((DIM,), -1e30, tl.float32), tl.zeros((DIM,), tl.float32), tl.zeros((DIM,), tl.float32)
    for first in range(0, MEMBERS, BLOCK):
        member = first + tl.arange(0, BLOCK)[:, None]
        back, column = MEMBERS - 1 - member, member // RUN * DIM + channel
        row = looking_back(back, token, position, token_slots, x, x_stride, ring, slot_stride, row_stride, LENGTH)
        value = tl.load(row + column, back <= position, 0.0).to(tl.float32)
        gate = tl.load(row + WIDTH + column, back <= position, -float("inf")).to(tl.float32)
        gate += tl.load(compressor.place_bias + member % RUN * WIDTH + column)
        new_top = tl.maximum(top, tl.max(gate, 0))
        fade, weight = tl.exp(top - new_top), tl.exp(gate - new_top[None, :])
        top, mass, total = new_top, mass * fade + tl.sum(weight, 0), total * fade + tl.sum(weight * value, 0)
    entry = total / mass
    entry *= tl.rsqrt(tl.sum(entry * entry) / DIM + compressor.eps) * tl.load(compressor.gain + channel).to(tl.float32)
    entry = turn_pairs(entry[None, :], compressor.table, position + 1 - RUN, 1.0, ROTARY).reshape(DIM)
    store_entry(entry, values, scales, tl.load(rows + token).to(tl.int64) // EVERY, ROTARY)
