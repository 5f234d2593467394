"""KDA for sequences with several tokens, a tile of 64 at a time.

With G the decay accumulated since a tile's start, and S [value, key] the state at its start:

    U = (I + beta tril(K G (K / G)^T, -1))^-1 beta (V - K G S^T)     what each token writes
    O = Q G S^T + tril(Q G (K / G)^T) U
    S = S G_last + U^T K G_last / G

All that does not involve S is prepared for every tile at once. Only the scan runs in order.
"""

import torch
import triton.language as tl
from torch import Tensor

from pronk_kernels.kda.inputs import KdaInputs, KdaWeights, convolve, gated_norm, keep_tail, log2_decay, unit
from pronk_kernels.layout import TILE, Layout, span_of
from pronk_kernels.op import jit

# 1 / G is taken over 16 tokens at most, and exp(16 x 5) still fits float32 and bf16.
LOWEST_BOUND = -5.0


def chunked_kda(
    states: Tensor, tails: Tensor, inputs: KdaInputs, weights: KdaWeights, layout: Layout, out: Tensor
) -> None:
    heads, dim = states.shape[1:3]
    qkv, forget, beta, gate = inputs
    rows = qkv.new_empty(layout.tiles, heads, 4, TILE, dim)  # Q G, K G, K G_last / G, V
    squares = qkv.new_empty(layout.tiles, heads, 2, TILE, TILE)  # the inverse times beta, and Q against K
    decays = qkv.new_empty(layout.tiles, heads, dim, dtype=torch.float32)  # G_last
    sizes = (heads, dim, TILE)
    taps = weights.conv.shape[0]
    shared = (rows, squares, decays, qkv, qkv.stride(0), tails, tails.stride(0))
    seqs = (layout.starts, layout.lengths, layout.slots)
    tiles = (layout.tile_seqs, layout.tile_positions)
    gates = (forget, forget.stride(0), beta, beta.stride(0), weights.log_rate, weights.forget_bias, weights.lower_bound)
    _prepare[(layout.tiles, heads)](*shared, *seqs, *tiles, *gates, weights.conv, *sizes, taps, num_warps=8)
    values = min(dim, 64)
    marks = (layout.first_tiles, layout.snapshot_at, layout.snapshot_slots)
    _scan[(dim // values, heads, layout.seqs)](
        *shared, *seqs, *marks, states, states.stride(0), out, *sizes, taps, values, num_warps=4, num_stages=3
    )
    _finish[(layout.tiles, heads)](out, gate, gate.stride(0), weights.norm, weights.eps, *seqs[:2], *tiles, *sizes)


@jit()
def _invert(lower: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1 for a strictly lower triangle, by doubling the diagonal blocks that are done.

    The power series takes no more products, but its terms grow like binomials when keys repeat.
    """
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, TILE.bit_length() - 1):
        link = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, link), inverse)
    return inverse


@jit()
def _prepare(
    rows: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    forget: tl.tensor,
    forget_stride: tl.tensor,
    beta: tl.tensor,
    beta_stride: tl.tensor,
    log_rate: tl.tensor,
    forget_bias: tl.tensor,
    lower_bound: tl.tensor,
    conv: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    tile, head = tl.program_id(0), tl.program_id(1)
    first, seq = tl.load(tile_positions + tile), tl.load(tile_seqs + tile)
    if first < 0:
        return
    start, end, shift = span_of(seq, starts, lengths)
    row, lane = tl.arange(0, TILE)[:, None], tl.arange(0, DIM)[None, :]
    position, channel = first + row, head * DIM + lane
    # Rows outside the batch get zero keys and no decay, so they leave the state as it is.
    live, near = (position >= start) & (position < end), first < start + TAPS - 1
    qkv += shift * qkv_stride
    tail = tails + tl.load(slots + seq).to(tl.int64) * tail_stride
    index = tile.to(tl.int64) * HEADS + head
    rows += (index * 4 * TILE + row) * DIM + lane
    narrow = rows.dtype.element_ty

    v = convolve(qkv, qkv_stride, tail, conv, position, start, live, near, 2 * WIDTH + channel, 3 * WIDTH, TAPS)
    tl.store(rows + 3 * TILE * DIM, v)

    raw = tl.load(forget + (position + shift) * forget_stride + channel, live, 0.0)
    step = tl.where(live, log2_decay(raw, forget_bias + channel, log_rate + head, lower_bound), 0.0)
    # Each half of the tile measures decay from its own middle, which keeps both factors of a product in range.
    upper = tl.sum(tl.where(row < TILE // 4, step, 0.0), 0)[None, :]
    lower = tl.sum(tl.where(row < 3 * TILE // 4, step, 0.0), 0)[None, :]
    last = tl.sum(step, 0)[None, :]
    decay = tl.cumsum(step, 0)
    middle = tl.where(row < TILE // 2, upper, lower)
    tl.store(decays + index * DIM + lane, tl.exp2(last))

    q = convolve(qkv, qkv_stride, tail, conv, position, start, live, near, channel, 3 * WIDTH, TAPS)
    q = unit(q) * DIM**-0.5
    tl.store(rows, q * tl.exp2(decay))
    q_left = (q * tl.exp2(decay - middle)).to(narrow)
    k = unit(convolve(qkv, qkv_stride, tail, conv, position, start, live, near, WIDTH + channel, 3 * WIDTH, TAPS))
    tl.store(rows + TILE * DIM, k * tl.exp2(decay))
    tl.store(rows + 2 * TILE * DIM, k * tl.exp2(last - decay))
    k_left = (k * tl.exp2(decay - middle)).to(narrow)
    k_upper, k_lower = (k * tl.exp2(upper - decay)).to(narrow).T, (k * tl.exp2(lower - decay)).to(narrow).T

    # Entries above the diagonal may overflow. They are replaced, never multiplied by zero.
    column = tl.arange(0, TILE)[None, :]
    squares += (index * 2 * TILE + row) * TILE + column
    scores = tl.where(row < TILE // 2, tl.dot(q_left, k_upper), tl.dot(q_left, k_lower))
    tl.store(squares + TILE * TILE, tl.where(row >= column, scores, 0.0))
    overlaps = tl.where(row < TILE // 2, tl.dot(k_left, k_upper), tl.dot(k_left, k_lower))
    raw_beta = tl.load(beta + (position + shift) * beta_stride + head, live, 0.0)
    strength = tl.sigmoid(raw_beta.to(tl.float32))
    tl.store(squares, _invert(tl.where(row > column, overlaps * strength, 0.0), TILE) * strength.T)


@jit()
def _scan(
    rows: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    first_tiles: tl.tensor,
    snapshot_at: tl.tensor,
    snapshot_slots: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Carries VALUES rows of one head's state through a sequence. Transposed, so that they stay in registers."""
    head, seq = tl.program_id(1), tl.program_id(2)
    start, end, shift = span_of(seq, starts, lengths)
    if end - start < 2:
        return
    slot, snapshot = tl.load(slots + seq).to(tl.int64), tl.load(snapshot_slots + seq).to(tl.int64)
    value, key, place = tl.program_id(0) * VALUES + tl.arange(0, VALUES), tl.arange(0, DIM), tl.arange(0, TILE)
    channel = head * DIM + value
    cell = channel[:, None] * DIM + key[None, :]
    state = tl.load(states + slot * state_stride + cell)
    tile_shift = (tl.load(first_tiles + seq) - start // TILE).to(tl.int64)
    tail = tails + slot * tail_stride
    narrow = rows.dtype.element_ty
    wide, square = place[:, None] * DIM + key[None, :], place[:, None] * TILE + place[None, :]

    # Two legs if there is a snapshot: a branch inside the loop would stop its loads from running ahead.
    done = start // TILE
    for leg in range(tl.where(snapshot > 0, 0, 1), 2):
        length = tl.where(leg == 0, tl.load(snapshot_at + seq), end)
        for tile in range(done, tl.cdiv(length, TILE)):
            index = (tile + tile_shift) * HEADS + head
            planes, pair = rows + index * 4 * TILE * DIM, squares + index * 2 * TILE * TILE
            before = state.to(narrow)
            v = tl.load(planes + 3 * TILE * DIM + place[None, :] * DIM + value[:, None]).to(tl.float32)
            missing = v - tl.dot(before, tl.load(planes + TILE * DIM + wide).T)
            written = tl.dot(missing.to(narrow), tl.load(pair + square).T).to(narrow)
            result = tl.dot(before, tl.load(planes + wide).T)
            result = tl.dot(written, tl.load(pair + TILE * TILE + square).T, result)
            state *= tl.load(decays + index * DIM + key)[None, :]
            state = tl.dot(written, tl.load(planes + 2 * TILE * DIM + wide), state)
            position = (tile * TILE + place)[None, :]
            live = (position >= start) & (position < end)
            tl.store(out + (position + shift) * HEADS * DIM + channel[:, None], result, live)
        done = tl.cdiv(length, TILE)
        target = tl.where(leg == 0, snapshot, slot)
        tl.store(states + target * state_stride + cell, state)
        kept = tails + target * tail_stride
        keep_tail(qkv + shift * qkv_stride, qkv_stride, tail, kept, start, length, channel, 3 * HEADS * DIM, TAPS)


@jit()
def _finish(
    out: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile, lane = tl.program_id(0), tl.arange(0, DIM)[None, :]
    start, end, shift = span_of(tl.load(tile_seqs + tile), starts, lengths)
    position = tl.load(tile_positions + tile) + tl.arange(0, TILE)[:, None]
    live, channel = (position >= start) & (position < end), tl.program_id(1) * DIM + lane
    out += (position + shift) * HEADS * DIM + channel
    raw_gate = tl.load(gate + (position + shift) * gate_stride + channel, live, 0.0)
    tl.store(out, gated_norm(tl.load(out, live, 0.0).to(tl.float32), raw_gate, tl.load(norm + lane), eps, DIM), live)
