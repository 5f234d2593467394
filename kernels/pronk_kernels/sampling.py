"""Picks each sequence's next token, exactly and without sorting the vocabulary.

The vocabulary is folded into a square. A draw picks a column by its total weight, then a token in that column, each
by a race of exponential clocks. That needs noise for one side of the square alone, and unlike a search of the
cumulative distribution it seldom changes its answer when rounding moves the logits.

Top-p is by rejection. A token is in the nucleus if the tokens strictly above it weigh less than `top_p`. If the drawn
one is not, then neither is any below it, so the next attempt draws among those above.

Noise is Philox 4x32, keyed by the seed and counted by (lane, attempt, position), in the reference as in the kernel.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pronk_kernels.op import jit, op

BLOCK = 2048  # tokens that one program scores
SWEEP = 16384  # tokens that the drawing program reads at a time
LOG2_E = tl.constexpr(math.log2(math.e))

# A token's marks: two flags, and above them its count in the reply.
IN_PROMPT, STOPS, IN_REPLY = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)


class SamplingState(NamedTuple):
    """What sampling knows of each slot. All are contiguous.

    A temperature is 0, for greedy, or within 1e-30 to 1e30, as is a repetition penalty. A top-k of 0 keeps all.
    Tokens marked `STOPS` are not drawn before the first stop position. A slot that is not adjusted takes no bias,
    penalty or stop position, and its rows of `bias` and `marks` may hold anything.
    """

    floats: Tensor  # [slots, 6] float32: temperature, min-p, top-p, and repetition, frequency and presence penalties
    integers: Tensor  # [slots, 4] int64: seed, top-k, whether it is adjusted, first stop position
    bias: Tensor  # [slots, vocab] float32
    marks: Tensor  # [slots, vocab] int32
    last_tokens: Tensor  # [slots] int32


def _side(vocab: int) -> int:
    """The side of the square that holds the vocabulary."""
    return max(1 << math.isqrt(vocab - 1).bit_length(), 16)


def sample_reference(logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
    tokens = []
    rows = logits, slots.tolist(), positions.tolist(), state.floats[slots].tolist(), state.integers[slots].tolist()
    for scores, slot, position, floats, (seed, top_k, adjusted, first_stop) in zip(*rows, strict=True):
        temperature, min_p, top_p, *penalties = floats
        if adjusted:
            scores = _adjust_reference(scores + state.bias[slot], state.marks[slot], position < first_stop, *penalties)
        # On one row, numpy finds a maximum or a k-th value many times faster than torch.
        row = scores.cpu().numpy()
        token = int(row.argmax())  # the first NaN, if there is one
        if not math.isfinite(row[token]):
            token = -1
        elif temperature:
            weights = (scores - scores[token]).mul_(LOG2_E.value / temperature).exp2_().cpu().numpy()
            if min_p:
                weights *= weights >= min_p
            if 0 < top_k < len(row):
                weights *= row >= np.partition(row, -top_k)[-top_k]
            token = _draw_reference(row, weights, top_p, seed, position)
        if adjusted and token >= 0:
            state.marks[slot, token] += IN_REPLY.value
        tokens.append(token)
    drawn = slots.new_tensor(tokens)
    state.last_tokens[slots] = drawn.clamp(min=0)
    return drawn


def _adjust_reference(
    scores: Tensor, marks: Tensor, too_early: bool, repetition: float, frequency: float, presence: float
) -> Tensor:
    """Applies a row's stop position and penalties to `scores`, in place."""
    marked = marks.nonzero()[:, 0]
    values, marks = scores[marked], marks[marked]
    if too_early:
        values += torch.where(marks & STOPS.value != 0, -torch.inf, 0.0)
    repeated = torch.where(values > 0, values / repetition, values * repetition)
    counts = marks // IN_REPLY.value
    scores[marked] = values.where(marks == STOPS.value, repeated) - frequency * counts - presence * (counts > 0)
    return scores


def _draw_reference(
    scores: NDArray[np.float32], weights: NDArray[np.float32], top_p: float, seed: int, position: int
) -> int:
    side = _side(len(scores))
    square = np.zeros((-(-len(scores) // side), side), np.float32)
    live = square.reshape(-1)[: len(scores)]
    live[:] = weights
    columns = square.sum(0)
    nucleus = top_p * columns.sum()
    for attempt in itertools.count():
        across, down = -np.log(((_philox(seed, side, attempt, position) >> 9).astype(np.float32) + 0.5) / 2**23)
        column = (columns / across).argmax()
        token = int((square[:, column] / down[: len(square)]).argmax() * side + column)
        if top_p >= 1:
            break
        live *= scores > scores[token]
        columns = square.sum(0)
        if columns.sum() < nucleus or not columns.any():
            break
    return token


def _philox(seed: int, lanes: int, attempt: int, position: int) -> NDArray[np.integer]:
    """The first two words of `tl.philox` for each lane. numpy has only the 64-bit variant."""
    word = 2**32 - 1
    c0: NDArray[np.integer] = np.arange(lanes, dtype=np.uint64)
    c1, c2, c3 = (np.full_like(c0, count) for count in (attempt, position, 0))
    for turn in range(10):
        k0, k1 = (seed + turn * 0x9E3779B9) & word, ((seed >> 32) + turn * 0xBB67AE85) & word
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & word, (a >> 32) ^ c3 ^ k1, a & word
    return np.stack([c0, c1])


@op(reference=sample_reference)
def sample(logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
    """Applies bias, the stop position, penalties, temperature, min-p, top-k and top-p, in that order, and draws.

    Greedy takes the lowest id among equals. Top-k and top-p keep every token that ties with one they keep.

    logits: [rows, vocab], float32, with any row stride. slots, positions: [rows], int32, of the token being drawn.
    Returns [rows], int32: -1 where a logit is NaN or +inf, or no token can be drawn. Writes the token, or 0 for -1,
    to `state.last_tokens`, and counts it in `state.marks`.
    """
    rows, vocab = logits.shape
    blocks, side = triton.cdiv(vocab, BLOCK), _side(vocab)
    scores = logits.new_empty(rows, triton.cdiv(vocab, 16) * 16)  # aligned rows, for wide loads
    peaks, leaders, tokens = logits.new_empty(rows, blocks), slots.new_empty(rows, blocks), slots.new_empty(rows)
    floats, integers, bias, marks, last_tokens = state
    _score[rows, blocks](
        logits, slots, positions, floats, integers, bias, marks, scores, peaks, leaders, logits.stride(0),
        vocab, scores.shape[1], BLOCK,
    )  # fmt: skip
    _pick[(rows,)](
        scores, peaks, leaders, slots, positions, floats, integers, marks, last_tokens, tokens,
        vocab, scores.shape[1], blocks, triton.next_power_of_2(blocks), side, min(SWEEP // side, side), num_warps=16,
    )  # fmt: skip
    return tokens


@jit("slots", "positions")
def _score(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    bias: tl.tensor,
    marks: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    leaders: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adjusts one block of a row's logits, and finds its best token. A NaN becomes +inf, which no maximum loses."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    floats += slot * 6
    integers += slot * 4
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + tokens, tokens < VOCAB, -float("inf"))
    if tl.load(integers + 2) != 0:
        values += tl.load(bias + slot * VOCAB + tokens, tokens < VOCAB, 0.0)
        mark = tl.load(marks + slot * VOCAB + tokens, tokens < VOCAB, 0)
        too_early = tl.load(positions + row) < tl.load(integers + 3)
        values += tl.where(too_early & ((mark & STOPS) != 0), -float("inf"), 0.0)
        counts = mark // IN_REPLY
        repetition = tl.where(((mark & IN_PROMPT) != 0) | (counts > 0), tl.load(floats + 3), 1.0)
        values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values = values - tl.load(floats + 4) * counts - tl.where(counts > 0, tl.load(floats + 5), 0.0)
    values = tl.where(values < float("inf"), values, float("inf"))
    if tl.load(floats) != 0:
        tl.store(scores + row * WIDTH + tokens, values, tokens < WIDTH)
    peak = tl.max(values)
    tl.store(peaks + row * tl.num_programs(1) + block, peak)
    tl.store(leaders + row * tl.num_programs(1) + block, tl.min(tl.where(values == peak, tokens, VOCAB)))


@jit("slots", "positions")
def _pick(
    scores: tl.tensor,
    peaks: tl.tensor,
    leaders: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    marks: tl.tensor,
    last_tokens: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    SIDE: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Picks one row's token. A greedy row needs only its blocks' peaks."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    floats += slot * 6
    integers += slot * 4
    scores += row * WIDTH
    blocks = tl.arange(0, MAX_BLOCKS)
    block_peaks = tl.load(peaks + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
    peak = tl.max(block_peaks)
    token = tl.load(leaders + row * BLOCKS + tl.min(tl.where(block_peaks == peak, blocks, BLOCKS)))
    temperature = tl.load(floats)
    if tl.abs(peak) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature != 0:
        top_k = tl.load(integers + 1)
        floor = tl.full((), -float("inf"), tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            floor = _top_k_floor(scores, peak, top_k, WIDTH, SIDE * LINES)
        slope, min_p, top_p = LOG2_E / temperature, tl.load(floats + 1), tl.load(floats + 2)
        seed, position = tl.load(integers), tl.load(positions + row)
        token = _draw(scores, peak, slope, min_p, floor, top_p, seed, position, WIDTH, SIDE, LINES)
    tl.store(tokens + row, token)
    tl.store(last_tokens + slot, tl.maximum(token, 0))
    if (token >= 0) & (tl.load(integers + 2) != 0):
        tl.atomic_add(marks + slot * VOCAB + token, IN_REPLY, sem="relaxed")


@jit()
def _top_k_floor(
    scores: tl.tensor, peak: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr, SWEEP: tl.constexpr
) -> tl.tensor:
    """A value that the best `k` scores and their ties are above, and no others are.

    Bisects a range that holds the k-th best, moving its ends to actual scores so that empty stretches cost nothing.
    """
    floor = tl.full((), -float("inf"), tl.float32)
    low, high = floor, peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, low)  # however it rounds, the range shrinks
        count = tl.zeros((), tl.int32)
        under, over = tl.full((), -float("inf"), tl.float32), peak
        for first in range(0, WIDTH, SWEEP):
            tokens = first + tl.arange(0, SWEEP)
            values = tl.load(scores + tokens, tokens < WIDTH, -float("inf"))
            above = values > middle
            count += tl.sum(above.to(tl.int32))
            under = tl.maximum(under, tl.max(tl.where(above, -float("inf"), values)))
            over = tl.minimum(over, tl.min(tl.where(above, values, peak)))
        floor = tl.where(count >= k, middle, floor)
        low = tl.where(count >= k, over, low)
        high = tl.where(count <= k, under, high)
    return floor


@jit()
def _weights(
    scores: tl.tensor,
    tokens: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    min_p: tl.tensor,
    floor: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Probabilities relative to the best token's; 0 under min-p, and for scores that are not above `floor`."""
    values = tl.load(scores + tokens, tokens < WIDTH, -float("inf"))
    weights = tl.exp2((values - peak) * slope)
    return tl.where((values > floor) & (weights >= min_p), weights, 0.0)


@jit()
def _column_weights(
    scores: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    min_p: tl.tensor,
    floor: tl.tensor,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    LINES: tl.constexpr,
) -> tl.tensor:
    tokens = tl.arange(0, LINES)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((LINES, SIDE), tl.float32)
    for first in range(0, WIDTH, LINES * SIDE):
        total += _weights(scores, first + tokens, peak, slope, min_p, floor, WIDTH)
    return tl.sum(total, 0)


@jit()
def _race(weights: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """An index, with probability in proportion to its weight."""
    # 23 bits and a half are exact in float32, so the uniform is never 0 or 1.
    clocks = -tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608)
    return tl.argmax(weights / clocks, 0)


@jit()
def _draw(
    scores: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    min_p: tl.tensor,
    floor: tl.tensor,
    top_p: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    LINES: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, SIDE)
    columns = _column_weights(scores, peak, slope, min_p, floor, WIDTH, SIDE, LINES)
    nucleus = top_p * tl.sum(columns)
    zero = tl.zeros((SIDE,), tl.int32)
    token, attempt, rejected = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.full((), 1, tl.int1)
    while rejected:
        across, down, _, _ = tl.philox(seed, lanes, zero + attempt, zero + position, zero)
        column = _race(columns, across)
        token = _race(_weights(scores, lanes * SIDE + column, peak, slope, min_p, floor, WIDTH), down) * SIDE + column
        attempt += 1
        rejected = top_p < 1
        if rejected:
            floor = tl.load(scores + token)
            columns = _column_weights(scores, peak, slope, min_p, floor, WIDTH, SIDE, LINES)
            above = tl.sum(columns)
            rejected = (above >= nucleus) & (above > 0)
    return token
