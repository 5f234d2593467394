"""All of the chunked delta rule that does not involve the state, for every tile at once.

With G the decay accumulated since a tile's start, and S [value, key] the state at its start:

    T = (I + beta tril(K G (K / G)^T, -1))^-1 beta
    U = T V - T K G S^T                                 what each token writes
    O = Q G S^T + tril(Q G (K / G)^T) U
    S = S G_last + U^T K G_last / G

A tile is held as a tuple of ROWS tensors: the first row of every group of ROWS tokens, the second, and so on. A thread
then has neighbouring tokens in its own registers, and the convolution and the running decay need no exchange.

Q and K keep their lengths, which are known only after the last channel. K's go into T, and Q's into the norm's epsilon.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pronk_kernels.kda.inputs import KdaInputs, KdaWeights, log2_decay, sigmoid
from pronk_kernels.layout import TILE, Layout, span_of
from pronk_kernels.op import follow, jit, prefetch

# 1 / G is taken over 16 tokens at most, and exp(16 x 5) still fits float32 and bf16.
LOWEST_BOUND = -5.0


class Prepared(NamedTuple):
    """Each is [tiles, heads, ...]. Tokens outside the batch write nothing."""

    rows: Tensor  # [4, TILE, dim]: Q G, T K G, T V and K G_last / G
    scores: Tensor  # [TILE, TILE]: tril(Q G (K / G)^T)
    decays: Tensor  # [dim] float32: G_last
    epsilons: Tensor  # [TILE] float32: for the norm, which gets the output of an unscaled Q


def prepare(tails: Tensor, inputs: KdaInputs, weights: KdaWeights, layout: Layout) -> Prepared:
    heads, dim, empty = len(weights.log_rate), len(weights.norm), inputs.qkv.new_empty
    quarters = empty(layout.tiles, heads, 4, dim, dtype=torch.float32)
    prepared = Prepared(
        empty(layout.tiles, heads, 4, TILE, dim),
        empty(layout.tiles, heads, TILE, TILE),
        empty(layout.tiles, heads, dim, dtype=torch.float32),
        empty(layout.tiles, heads, TILE, dtype=torch.float32),
    )
    _prepare[(heads, layout.tiles)](
        *prepared,
        quarters,
        *(x for tensor in (inputs.qkv, inputs.forget, inputs.beta, tails) for x in (tensor, tensor.stride(0))),
        *(weights.conv, weights.log_rate, weights.forget_bias, weights.lower_bound, weights.eps),
        *(layout.slots, layout.starts, layout.lengths, layout.tile_seqs, layout.tile_positions),
        *(heads, dim, TILE, len(weights.conv)),
        STEP=min(dim, 64),
        ROWS=8,
        num_stages=1,
        launch_pdl=True,
    )
    return prepared


@jit()
def _prepare(
    rows: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    epsilons: tl.tensor,
    quarters: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    forget: tl.tensor,
    forget_stride: tl.constexpr,
    beta: tl.tensor,
    beta_stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    conv: tl.tensor,
    log_rate: tl.tensor,
    forget_bias: tl.tensor,
    lower_bound: tl.tensor,
    eps: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    follow()
    WIDTH: tl.constexpr = HEADS * DIM
    PLANE: tl.constexpr = TILE * DIM
    head, tile = tl.program_id(0), tl.program_id(1)
    first, seq = tl.load(tile_positions + tile), tl.load(tile_seqs + tile)
    if first < 0:
        return
    start, end, shift = span_of(seq, starts, lengths)
    start, end, shift = start - first, end - first, shift + first  # from here on, in rows of the tile
    index = tile.to(tl.int64) * HEADS + head
    narrow = rows.dtype.element_ty
    rows += index * 4 * PLANE
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]

    # Registers leave room for few loads in flight, and for few other blocks to run while this one waits.
    token, line = shift + tl.minimum(tl.maximum(row, start), end - 1), head * DIM + tl.arange(0, DIM // STEP) * STEP
    prefetch(forget + token * forget_stride + line)
    for part in tl.static_range(3):
        prefetch(qkv + token * qkv_stride + part * WIDTH + line)
    prefetch(beta + token * beta_stride + head)

    # Even a vector is loaded once for each group, so that everything shares one layout.
    group, lane = tl.broadcast(tl.arange(0, TILE // ROWS)[:, None] * ROWS, tl.arange(0, STEP)[None, :])
    channel = head * DIM + lane
    tail = tails + tl.load(slots + seq).to(tl.int64) * tail_stride
    sources: tl.tuple = ()
    for i in tl.static_range(1 - TAPS, ROWS):
        # Tokens outside the batch need only be finite, so they repeat the nearest.
        source = tl.minimum(tl.arange(0, TILE // ROWS)[:, None] * ROWS + i, end - 1)
        kept = tail + tl.maximum(source - start + TAPS - 1, 0) * (3 * WIDTH)
        sources += (tl.where(source < start, kept, qkv + shift * qkv_stride + source * qkv_stride) + channel,)
    forget += shift * forget_stride + group * forget_stride + channel
    rate = tl.exp(tl.load(log_rate + head))

    qk, kk = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    q_squares = tl.zeros((TILE, STEP // 4), tl.float32)
    # This loop fills the registers: after any change, look for spills.
    for offset in range(0, DIM, STEP):
        place = rows + group * DIM + lane + offset
        bias = tl.load(forget_bias + channel + offset)
        steps: tl.tuple = ()
        total = tl.zeros(group.shape, tl.float32)
        for i in tl.static_range(ROWS):
            raw = tl.load(forget + i * forget_stride + offset, (group >= start - i) & (group < end - i), -float("inf"))
            step = log2_decay(raw, bias, rate, lower_bound)
            steps += (tl.exp2(step),)
            total += step
        after = tl.cumsum(total, 0)
        before, top = after - total, group < TILE // 2
        # Every group needs the sums at the quarters. Through memory they cost one barrier; as reductions, a dozen.
        marks = quarters + index * 4 * DIM + offset + lane
        tl.store(marks + group // (TILE // 4) * DIM, after, (group + ROWS) % (TILE // 4) == 0)
        v = _convolve(_load(sources, 2 * WIDTH), conv + 2 * WIDTH + channel + offset, 3 * WIDTH, TAPS)
        _store(place + 2 * PLANE, v, 1.0, DIM)
        raw_k = _load(sources, WIDTH)
        tl.debug_barrier()
        # Each half of the tile measures decay from its own middle, which keeps both factors of a product in range.
        # The 4 gives them equal room.
        upper, lower, last = tl.load(marks) - 4, tl.load(marks + 2 * DIM) - 4, tl.load(marks + 3 * DIM)
        tl.store(decays + index * DIM + offset + lane, tl.exp2(last), group == 0)

        k = _convolve(raw_k, conv + WIDTH + channel + offset, 3 * WIDTH, TAPS)
        k_right = _decay_to_end(k, steps)
        _store(place + 3 * PLANE, k_right, tl.exp2(last - after), DIM)
        tl.debug_barrier()  # or the compiler puts these stores off until the product
        right = _halves(k_right, tl.where(top, tl.exp2(upper - after), 0.0), tl.exp2(lower - after), narrow).T
        since_start, since_middle = tl.exp2(before), tl.exp2(before - tl.where(top, upper, lower))
        since_upper, since_lower = tl.where(top, since_middle, 0.0), tl.where(top, 0.0, since_middle)
        k_left = _decay_from_start(k, steps)
        kk = tl.dot(_halves(k_left, since_upper, since_lower, narrow), right, kk)
        _store(place + PLANE, k_left, since_start, DIM)

        q = _convolve(_load(sources, 0), conv + channel + offset, 3 * WIDTH, TAPS)
        q_squares += tl.sum(_stack([x * x for x in q]).reshape(TILE, STEP // 4, 4), 2)
        q_left = _decay_from_start(q, steps)
        qk = tl.dot(_halves(q_left, since_upper, since_lower, narrow), right, qk)
        _store(place, q_left, since_start, DIM)
        sources = [pointers + STEP for pointers in sources]

    raw_beta = tl.load(beta + (shift + row) * beta_stride + head, (row >= start) & (row < end), -float("inf"))
    # Entries above the diagonal may have overflowed. They are replaced, never multiplied by zero.
    tl.store(scores + (index * TILE + row) * TILE + column, tl.where(row >= column, qk, 0.0))
    tl.store(epsilons + index * TILE + tl.arange(0, TILE), (tl.sum(q_squares, 1) + 1e-6) * (eps * DIM))
    tl.debug_barrier()  # K G and V come back from memory, to other threads than wrote them
    rows += row * DIM + tl.arange(0, DIM)[None, :]
    keys, values = tl.load(rows + PLANE), tl.load(rows + 2 * PLANE)
    shrink = tl.rsqrt(tl.sum(tl.where(row == column, kk, 0.0), 1) + 1e-6)[:, None]
    strength = sigmoid(raw_beta.to(tl.float32))
    inverse = _invert(tl.where(row > column, kk * (-strength * shrink) * shrink.T, 0.0), TILE)
    solve = inverse * shrink * strength.T
    tl.store(rows + PLANE, tl.dot((solve * shrink.T).to(narrow), keys))
    tl.store(rows + 2 * PLANE, tl.dot(solve.to(narrow), values))


@jit()
def _load(sources: tl.tuple, offset: tl.tensor) -> tl.tuple:
    return [tl.load(source + offset) for source in sources]


@jit()
def _convolve(window: tl.tuple, conv: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr) -> tl.tuple:
    """SiLU of the convolution, as h + h tanh(h) for half of it: that takes one special function instead of two."""
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(conv + tap * CHANNELS).to(tl.float32) * 0.5,)
    window = [x.to(tl.float32) for x in window]
    result: tl.tuple = ()
    for i in tl.static_range(len(window) - TAPS + 1):
        half = window[i] * taps[0]
        for tap in tl.static_range(1, TAPS):
            half += window[i + tap] * taps[tap]
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
        result += (half + half * tanh,)
    return result


@jit()
def _decay_from_start(xs: tl.tuple, steps: tl.tuple) -> tl.tuple:
    """Each token times the decay of its group up to it, its own included."""
    decay = steps[0]
    result: tl.tuple = (xs[0] * decay,)
    for i in tl.static_range(1, len(xs)):
        decay *= steps[i]
        result += (xs[i] * decay,)
    return result


@jit()
def _decay_to_end(xs: tl.tuple, steps: tl.tuple) -> tl.tuple:
    """Each token times the decay of its group after it."""
    decay = steps[len(xs) - 1]
    result: tl.tuple = (xs[len(xs) - 1],)
    for i in tl.static_range(len(xs) - 2, -1, -1):
        result = (xs[i] * decay,) + result  # noqa: RUF005  # Triton cannot unpack into a tuple
        decay *= steps[i]
    return result


@jit()
def _halves(xs: tl.tuple, upper: tl.tensor, lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[TILE, 2 * channels]: each channel times both factors. One product then serves both halves of the tile."""
    pairs = tl.join(_stack([x * upper for x in xs]), _stack([x * lower for x in xs]))
    return pairs.reshape(pairs.shape[0], 2 * pairs.shape[1]).to(DTYPE)


@jit()
def _store(place: tl.tensor, xs: tl.tuple, factor: tl.tensor, DIM: tl.constexpr) -> None:
    for i in tl.static_range(len(xs)):
        tl.store(place + i * DIM, xs[i] * factor)


@jit()
def _stack(xs: tl.tuple) -> tl.tensor:
    """The tuple as one tensor [TILE, channels]. No value leaves its thread."""
    ROWS: tl.constexpr = len(xs)
    GROUPS: tl.constexpr = xs[0].shape[0]
    STEP: tl.constexpr = xs[0].shape[1]
    for _ in tl.static_range(ROWS.bit_length() - 1):
        pairs: tl.tuple = ()
        for i in tl.static_range(len(xs) // 2):
            pairs += (tl.join(xs[i], xs[i + len(xs) // 2]),)
        xs = pairs
    return xs[0].reshape(GROUPS, STEP, ROWS).permute(0, 2, 1).reshape(GROUPS * ROWS, STEP)


@jit()
def _invert(lower: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(I - lower)^-1 for a strictly lower triangle, by doubling the diagonal blocks that are done.

    The power series takes no more products, but its terms grow like binomials when keys repeat. Here all entries stay
    near 1 or below, which suits float16.
    """
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, lower, 0.0))
    links = lower.to(tl.float16)
    for level in tl.static_range(1, TILE.bit_length() - 1):
        blocks = inverse.to(tl.float16)
        joined = tl.dot(tl.dot(blocks, links).to(tl.float16), blocks)
        inverse = tl.where((row >> level) ^ 1 == column >> level, joined, inverse)
    return inverse
