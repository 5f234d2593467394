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
from triton.tools.tensor_descriptor import TensorDescriptor

from pronk_kernels.kda.inputs import KdaInputs, KdaWeights, convolve, gated_norm, keep_tail, log2_decay, unit
from pronk_kernels.layout import TILE, Layout, span_of
from pronk_kernels.op import jit

# 1 / G is taken over 16 tokens at most, and exp(16 x 5) still fits float32 and bf16.
LOWEST_BOUND = -5.0


def chunked_kda(
    states: Tensor, tails: Tensor, inputs: KdaInputs, weights: KdaWeights, layout: Layout, out: Tensor
) -> None:
    heads, dim = states.shape[1:3]
    qkv, forget, beta, gate = ((x, x.stride(0)) for x in inputs)
    rows = out.new_empty(layout.tiles, heads, 4, TILE, dim)  # Q, K and V; then Q G, K G, V and K G_last / G
    squares = out.new_empty(layout.tiles, heads, 2, TILE, TILE)  # the inverse times beta, and Q against K
    decays = out.new_empty(layout.tiles, heads, dim, dtype=torch.float32)  # G_last
    seqs, tiles = (layout.starts, layout.lengths), (layout.tile_seqs, layout.tile_positions)
    snapshots, sizes = (layout.snapshot_at, layout.snapshot_slots), (heads, dim, TILE)

    history = (*qkv, tails, tails.stride(0), layout.slots, *seqs)
    _convolve[(4 * 3 * heads, layout.tiles)](rows, weights.conv, *history, *tiles, *sizes, len(weights.conv))
    _keep_tails[(heads, layout.seqs)](*history, *snapshots, heads, dim, len(weights.conv), num_warps=1)
    gates = (*forget, *beta, weights.log_rate, weights.forget_bias, weights.lower_bound)
    _prepare[(heads, layout.tiles)](rows, squares, decays, *gates, *seqs, *tiles, *sizes, min(dim, 32), num_stages=2)
    values = min(dim, 64)
    readers = [
        TensorDescriptor.from_tensor(tensor.flatten(0, 3), [TILE, width])
        for tensor, width in ((rows, dim), (rows, values), (squares, TILE))
    ]
    where = (states, states.stride(0), layout.slots, *seqs, *snapshots, layout.first_tiles)
    _scan[(dim // values, heads, layout.seqs)](*readers, decays, out, *where, *sizes, values, num_stages=3)
    _finish[(heads, layout.tiles)](out, *gate, weights.norm, weights.eps, *seqs, *tiles, *sizes, num_warps=8)


@jit()
def _convolve(
    rows: tl.tensor,
    conv: tl.tensor,
    qkv: tl.tensor,
    stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """A quarter of a tile, for one head of Q, K or V. Rows outside the batch are zero, so they write nothing."""
    tile, quarter, vector = tl.program_id(1), tl.program_id(0) % 4, tl.program_id(0) // 4
    first, seq = tl.load(tile_positions + tile), tl.load(tile_seqs + tile)
    if first < 0:
        return
    start, end, shift = span_of(seq, starts, lengths)
    row, lane = quarter * (TILE // 4) + tl.arange(0, TILE // 4)[:, None], tl.arange(0, DIM)[None, :]
    position, channel = first + row, vector * DIM + lane
    live, near = (position >= start) & (position < end), first < start + TAPS - 1
    tail = tails + tl.load(slots + seq).to(tl.int64) * tail_stride
    x = convolve(qkv + shift * stride, stride, tail, conv, position, start, live, near, channel, 3 * HEADS * DIM, TAPS)
    part = vector // HEADS
    if part < 2:
        x = unit(x) * tl.where(part == 0, DIM**-0.5, 1.0)
    tl.store(rows + (((tile.to(tl.int64) * HEADS + vector % HEADS) * 4 + part) * TILE + row) * DIM + lane, x)


@jit()
def _keep_tails(
    qkv: tl.tensor,
    stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    snapshot_at: tl.tensor,
    snapshot_slots: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    seq, channel = tl.program_id(1), tl.program_id(0) * DIM + tl.arange(0, DIM)
    start, end, shift = span_of(seq, starts, lengths)
    if end - start < 2:
        return
    qkv += shift * stride
    tail, snapshot = tails + tl.load(slots + seq).to(tl.int64) * tail_stride, tl.load(snapshot_slots + seq)
    if snapshot > 0:
        target = tails + snapshot.to(tl.int64) * tail_stride
        keep_tail(qkv, stride, tail, target, start, tl.load(snapshot_at + seq), channel, 3 * HEADS * DIM, TAPS)
    keep_tail(qkv, stride, tail, tail, start, end, channel, 3 * HEADS * DIM, TAPS)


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
    forget: tl.tensor,
    forget_stride: tl.tensor,
    beta: tl.tensor,
    beta_stride: tl.tensor,
    log_rate: tl.tensor,
    forget_bias: tl.tensor,
    lower_bound: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head, tile = tl.program_id(0), tl.program_id(1)
    first = tl.load(tile_positions + tile)
    if first < 0:
        return
    start, end, shift = span_of(tl.load(tile_seqs + tile), starts, lengths)
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    live, token = (first + row >= start) & (first + row < end), first + row + shift
    index = tile.to(tl.int64) * HEADS + head
    narrow = rows.dtype.element_ty
    rate = tl.exp(tl.load(log_rate + head))
    scores, overlaps = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for offset in range(0, DIM, STEP):
        lane = offset + tl.arange(0, STEP)[None, :]
        place = rows + (index * 4 * TILE + row) * DIM + lane
        q, k = tl.load(place).to(tl.float32), tl.load(place + TILE * DIM).to(tl.float32)
        raw = tl.load(forget + token * forget_stride + head * DIM + lane, live, 0.0)
        decay = tl.cumsum(tl.where(live, log2_decay(raw, forget_bias + head * DIM + lane, rate, lower_bound), 0.0), 0)
        # Each half of the tile measures decay from its own middle, which keeps both factors of a product in range.
        upper, lower, last = _row(decay, TILE // 4 - 1), _row(decay, 3 * TILE // 4 - 1), _row(decay, TILE - 1)
        since_start, top = tl.exp2(decay), row < TILE // 2
        tl.store(place, q * since_start)
        tl.store(place + TILE * DIM, k * since_start)
        tl.store(place + 3 * TILE * DIM, k * tl.exp2(last - decay))
        tl.store(decays + index * DIM + lane, tl.exp2(last))
        since_middle = tl.exp2(decay - tl.where(top, upper, lower))
        q_left, k_left = q * since_middle, k * since_middle
        k_upper = tl.where(top, k * tl.exp2(upper - decay), 0.0).to(narrow).T
        k_lower = (k * tl.exp2(lower - decay)).to(narrow).T
        scores = tl.dot(tl.where(top, q_left, 0.0).to(narrow), k_upper, scores)
        scores = tl.dot(tl.where(top, 0.0, q_left).to(narrow), k_lower, scores)
        overlaps = tl.dot(tl.where(top, k_left, 0.0).to(narrow), k_upper, overlaps)
        overlaps = tl.dot(tl.where(top, 0.0, k_left).to(narrow), k_lower, overlaps)

    # Entries above the diagonal may have overflowed. They are replaced, never multiplied by zero.
    squares += (index * 2 * TILE + row) * TILE + column
    tl.store(squares + TILE * TILE, tl.where(row >= column, scores, 0.0))
    strength = tl.sigmoid(tl.load(beta + token * beta_stride + head, live, 0.0).to(tl.float32))
    tl.store(squares, _invert(tl.where(row > column, overlaps * strength, 0.0), TILE) * strength.T)


@jit()
def _row(x: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0])[:, None] == ROW, x, 0.0), 0)[None, :]


@jit()
def _scan(
    rows: tl.tensor_descriptor,
    value_rows: tl.tensor_descriptor,
    squares: tl.tensor_descriptor,
    decays: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    snapshot_at: tl.tensor,
    snapshot_slots: tl.tensor,
    first_tiles: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Carries VALUES rows of one head's state through a sequence. Transposed, so that they stay in registers."""
    first_value, head, seq = tl.program_id(0) * VALUES, tl.program_id(1), tl.program_id(2)
    start, end, shift = span_of(seq, starts, lengths)
    if end - start < 2:
        return
    slot, snapshot = tl.load(slots + seq).to(tl.int64), tl.load(snapshot_slots + seq).to(tl.int64)
    value, key, place = tl.arange(0, VALUES)[:, None], tl.arange(0, DIM), tl.arange(0, TILE)[None, :]
    states += (head * DIM + first_value) * DIM
    out += (shift * HEADS + head) * DIM + first_value
    state = tl.load(states + slot * state_stride + value * DIM + key[None, :])
    tile_shift = tl.load(first_tiles + seq) - start // TILE
    narrow = out.dtype.element_ty

    # Two legs, the first empty unless there is a snapshot: a branch in the loop would stop its loads running ahead.
    bounds = (start // TILE, tl.where(snapshot > 0, tl.load(snapshot_at + seq), start) // TILE, tl.cdiv(end, TILE))
    for leg in tl.static_range(2):
        for tile in range(bounds[leg], bounds[leg + 1]):
            index = (tile + tile_shift) * HEADS + head
            planes, pair = index * 4 * TILE, index * 2 * TILE
            decay = tl.load(decays + index * DIM + key)
            before = state.to(narrow)
            v = value_rows.load([planes + 2 * TILE, first_value]).T.to(tl.float32)
            missing = v - tl.dot(before, rows.load([planes + TILE, 0]).T)
            written = tl.dot(missing.to(narrow), squares.load([pair, 0]).T).to(narrow)
            result = tl.dot(written, squares.load([pair + TILE, 0]).T, tl.dot(before, rows.load([planes, 0]).T))
            live = (place >= start - tile * TILE) & (place < end - tile * TILE)
            tl.store(out + tl.cast(tile, tl.int64) * TILE * HEADS * DIM + (place * HEADS * DIM + value), result, live)
            state = tl.dot(written, rows.load([planes + 3 * TILE, 0]), state * decay[None, :])
        target = snapshot if leg == 0 else slot
        tl.store(states + target * state_stride + value * DIM + key[None, :], state, target > 0)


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
    tile, lane = tl.program_id(1), tl.arange(0, DIM)[None, :]
    start, end, shift = span_of(tl.load(tile_seqs + tile), starts, lengths)
    position = tl.load(tile_positions + tile) + tl.arange(0, TILE)[:, None]
    live, channel = (position >= start) & (position < end), tl.program_id(0) * DIM + lane
    out += (position + shift) * HEADS * DIM + channel
    raw_gate = tl.load(gate + (position + shift) * gate_stride + channel, live, 0.0)
    tl.store(out, gated_norm(tl.load(out, live, 0.0).to(tl.float32), raw_gate, tl.load(norm + lane), eps, DIM), live)
