"""The part of the softmax that lies in the sliding window, and its join with the rest."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.gathered.launch import Splits
from pronk_kernels.layout import Layout
from pronk_kernels.op import follow, jit, op
from pronk_kernels.ring import looking_back, with_earlier
from pronk_kernels.rope import turn_pairs, turned_pairs

HEADS = 16  # for each program


class Window(NamedTuple):
    size: int  # in tokens, a token's own included
    sinks: Tensor  # [heads], float32: a logit that carries no value
    scale: float
    table: Tensor  # as in `rope`


def attend_window_reference(
    q: Tensor, rows: Tensor, ring: Tensor, far: Splits | None, window: Window, layout: Layout
) -> Tensor:
    out = torch.zeros_like(q)
    for tokens, span in layout.sequences():
        held, positions = min(span.start, window.size - 1), layout.positions[tokens]
        near = with_earlier(rows[tokens], ring, span, held).float()
        back = positions[:, None, None] - torch.arange(span.start - held, span.start + span.count, device=q.device)
        scores = (q[tokens].float() @ near.T * window.scale).masked_fill((back < 0) | (back >= window.size), -torch.inf)
        logits = [scores, window.sinks[:, None].expand(span.count, -1, -1)]
        if far:
            logits.append(far.log_masses[tokens].mT * math.log(2))
        weights = torch.cat(logits, 2).softmax(2)
        total = weights[..., : len(near)] @ near
        if far:
            total += torch.einsum("ths,tshd->thd", weights[..., len(near) + 1 :], far.values[tokens].float())
        out[tokens] = turned_pairs(total, window.table, positions, -1)
    return out


@op(reference=attend_window_reference)
def attend_window(q: Tensor, rows: Tensor, ring: Tensor, far: Splits | None, window: Window, layout: Layout) -> Tensor:
    """Attention over each token's window, its sink and what lies `far`. The result is turned back by its position.

    q: [tokens, heads, dim], contiguous; `dim` is a power of two. rows: [tokens, dim], with any row stride.
    ring: the earlier rows, from `keep_rows`.
    """
    tokens, heads, dim = q.shape
    out = torch.empty_like(q)
    _attend_window[(tokens, triton.cdiv(heads, HEADS))](
        *(q, rows, rows.stride(0), ring, ring.stride(0), *(far or (None, None)), far.values.shape[1] if far else 0),
        *(window.sinks, window.scale * math.log2(math.e), window.table, out, layout.positions, layout.token_slots),
        *(window.size, ring.shape[1], heads, dim, window.table.shape[1], HEADS, 32),
        num_stages=2,
        launch_pdl=True,
    )
    return out


@jit("splits")
def _attend_window(
    q: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    ring: tl.tensor,
    slot_stride: tl.tensor,
    far: tl.tensor,
    log_masses: tl.tensor,
    splits: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    SIZE: tl.constexpr,
    LENGTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    token = tl.program_id(0).to(tl.int64)
    position, channel = tl.load(positions + token), tl.arange(0, DIM)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    real, own = head < HEADS, (token * HEADS + head)[:, None] * DIM + channel
    query = tl.load(q + own, real[:, None], 0.0)
    top = tl.load(sinks + head, real, 0.0) * 1.4426950408889634  # all logits are to base 2
    mass, total = tl.full((HEAD_BLOCK,), 1.0, tl.float32), tl.zeros((HEAD_BLOCK, DIM), tl.float32)
    count = tl.minimum(position + 1, SIZE)
    for first in range(0, count, BLOCK):
        back = first + tl.arange(0, BLOCK)
        row = looking_back(back, token, position, token_slots, rows, row_stride, ring, slot_stride, DIM, LENGTH)
        near = tl.load(row[:, None] + channel, (back < count)[:, None], 0.0)
        scores = tl.where((back < count)[None, :], tl.dot(query, near.T) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(near.dtype), near, total * fade[:, None])
    if far is not None:
        for split in range(splits):
            index = (token * splits + split) * HEADS + head
            log_mass = tl.load(log_masses + index, real, 0.0)
            part = tl.load(far + index[:, None] * DIM + channel, real[:, None], 0.0).to(tl.float32)
            new_top = tl.maximum(top, log_mass)
            fade, weight = tl.exp2(top - new_top), tl.exp2(log_mass - new_top)
            top, mass, total = new_top, mass * fade + weight, total * fade[:, None] + part * weight[:, None]
    tl.store(out + own, turn_pairs(total / mass[:, None], table, position, -1.0, ROTARY), real[:, None])
