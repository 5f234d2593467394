"""KDA for sequences with one token, and any drafts after it: the whole layer between its projections, in one launch.

A slot keeps the state before its drafts, and what each of them wrote. The next step redoes the writes of those that
were kept, which needs no sum and so hides behind the kernel before it.

The same launch moves on the convolution's tails of the longer sequences.
"""

from typing import Any

import triton
from torch import Tensor
from triton.experimental.gluon import language as gl

from pronk_kernels.gluon import jit
from pronk_kernels.kda.inputs import KdaInputs, KdaSlots, KdaWeights, log2_decay, sigmoid
from pronk_kernels.layout import Layout, span_of
from pronk_kernels.op import follow

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


def recurrent_kda(slots: KdaSlots, inputs: KdaInputs, weights: KdaWeights, layout: Layout, out: Tensor) -> None:
    heads, dim = slots.states.shape[1:3]
    tokens = 1 if slots.writes is None else triton.next_power_of_2(1 + slots.writes.shape[1])
    _step[(layout.seqs, heads)](
        *inputs,
        *(x.stride(0) for x in inputs),
        *weights,
        *slots,
        *(0 if x is None else x.stride(0) for x in slots),
        out,
        *(layout.starts, layout.lengths, layout.slots, layout.snapshot_at, layout.snapshot_slots),
        *(layout.drafts, layout.kept),
        *(heads, dim, len(weights.conv), tokens),
        num_warps=8,
        maxnreg=128 if tokens <= 4 else None,  # so that an SM holds two blocks
        launch_pdl=True,
    )


@jit()
def _step(
    qkv: gl.tensor,
    forget: gl.tensor,
    beta: gl.tensor,
    gate: gl.tensor,
    qkv_stride: gl.tensor,
    forget_stride: gl.tensor,
    beta_stride: gl.tensor,
    gate_stride: gl.tensor,
    conv: gl.tensor,
    log_rate: gl.tensor,
    forget_bias: gl.tensor,
    norm: gl.tensor,
    lower_bound: gl.tensor,
    eps: gl.tensor,
    states: gl.tensor,
    tails: gl.tensor,
    writes: gl.tensor,
    state_stride: gl.tensor,
    tail_stride: gl.tensor,
    write_stride: gl.tensor,
    out: gl.tensor,
    starts: gl.tensor,
    lengths: gl.tensor,
    slots: gl.tensor,
    snapshot_at: gl.tensor,
    snapshot_slots: gl.tensor,
    drafts: gl.tensor,
    kept: gl.tensor,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
    TAPS: gl.constexpr,
    TOKENS: gl.constexpr,
) -> None:
    """First all that does not involve the state, for every token at once. Then the state, token by token."""
    WIDTH: gl.constexpr = HEADS * DIM
    # A sum over keys crosses 8 threads. Across a whole warp, shuffles would take longer than the arithmetic.
    STATE: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    VALUES: gl.constexpr = gl.SliceLayout(1, STATE)
    KEYS: gl.constexpr = gl.SliceLayout(0, STATE)
    seq, head = gl.program_id(0), gl.program_id(1)
    start, end, shift = span_of(seq, starts, lengths)
    slot, snapshot = gl.load(slots + seq).to(gl.int64), gl.load(snapshot_slots + seq).to(gl.int64)
    boundary = gl.where(snapshot > 0, gl.load(snapshot_at + seq) - start, 0)  # in tokens of this batch
    qkv += (start + shift) * qkv_stride + head * DIM
    tail, snapshot_tail = tails + slot * tail_stride + head * DIM, tails + snapshot * tail_stride + head * DIM
    count, redone = 1, 0
    if writes is not None:
        count, redone = 1 + gl.load(drafts + seq), gl.load(kept + seq)
    if end - start != count:
        follow()
        if end > start:
            if snapshot > 0:
                _keep_tail(qkv, qkv_stride, tail, snapshot_tail, boundary, WIDTH, DIM, TAPS)
            _keep_tail(qkv, qkv_stride, tail, tail, end - start, WIDTH, DIM, TAPS)
        return

    value, key = gl.arange(0, DIM, VALUES), gl.arange(0, DIM, KEYS)
    cell = value[:, None] * DIM + key[None, :]
    states += head * DIM * DIM
    state = gl.load(states + slot * state_stride + cell)
    if writes is not None:
        writes += slot * write_stride + head * 3 * DIM
        for draft in range(redone):
            old = writes + draft * 3 * WIDTH
            state *= gl.load(old + 2 * DIM + key)[None, :]
            state = _write(state, gl.load(old + value), gl.load(old + DIM + key))
    index = gl.arange(0, TOKENS * DIM, gl.BlockedLayout([2 if TOKENS > 2 else 1], [32], [gl.num_warps()], [0]))
    row, lane = index // DIM, index % DIM
    taps, earlier = conv + head * DIM + lane, tail + redone * 3 * WIDTH + lane
    held = [_held(taps + part * WIDTH, earlier + part * WIDTH, row, WIDTH, TAPS) for part in (0, 1, 2)]
    bias, rate, gain = gl.load(forget_bias + head * DIM + lane), gl.exp(gl.load(log_rate + head)), gl.load(norm + lane)
    gl.thread_barrier()  # threads overwrite what others have just read
    follow()

    token, live = start + shift + row, row < count
    windows = [_window(qkv + part * WIDTH + lane, qkv_stride, held[part][1], row, live) for part in (0, 1, 2)]
    raw_forget = gl.load(forget + token * forget_stride + head * DIM + lane, live)
    raw_gate = gl.load(gate + token * gate_stride + head * DIM + lane, live)
    raw_beta = gl.load(beta + token * beta_stride + head, live)
    q, k, v = [_convolve(windows[part], held[part][0]) for part in (0, 1, 2)]
    decay = gl.exp2(log2_decay(raw_forget, bias, rate, lower_bound))
    strength, gain = sigmoid(raw_beta.to(gl.float32)), gain.to(gl.float32) * sigmoid(raw_gate.to(gl.float32))
    qs, ks, vs, decays, strengths, gains = (
        _shared(q),
        _shared(k),
        _shared(v),
        _shared(decay),
        _shared(strength),
        _shared(gain),
    )
    results = gl.allocate_shared_memory(gl.float32, [TOKENS * DIM], FLAT)
    for part in gl.static_range(3):
        for tap in gl.static_range(1, TAPS):
            place, x = (tap - 1) * 3 * WIDTH + part * WIDTH + lane, windows[part][tap]
            gl.store(tail + row * 3 * WIDTH + place, x, live if tap == TAPS - 1 else row == 0)
            gl.store(snapshot_tail + place, x, row + 1 == boundary)
    if writes is not None:
        gl.store(writes + (row - 1) * 3 * WIDTH + DIM + lane, k, live & (row > 0))
        gl.store(writes + (row - 1) * 3 * WIDTH + 2 * DIM + lane, decay, live & (row > 0))
    gl.thread_barrier()

    # Keys and queries keep their lengths. A key's goes into what it writes, and a query's into the norm's epsilon.
    for turn in range(count):
        keys = _row(ks, turn, DIM).load(KEYS)
        shrink = gl.rsqrt(gl.sum(keys * keys, 0) + 1e-6)
        state *= _row(decays, turn, DIM).load(KEYS)[None, :]
        missing = _row(vs, turn, DIM).load(VALUES) - gl.sum(state * keys[None, :], 1) * shrink
        written = _row(strengths, turn, DIM).load(VALUES) * shrink * missing
        state = _write(state, written, keys)
        _row(results, turn, DIM).store(gl.sum(state * _row(qs, turn, DIM).load(KEYS)[None, :], 1))
        if writes is not None:
            gl.store(writes + (turn - 1) * 3 * WIDTH + value, written, turn > 0)
        if turn == 0:
            gl.store(states + slot * state_stride + cell, state)
        if turn + 1 == boundary:
            gl.store(states + snapshot * state_stride + cell, state)
    gl.thread_barrier()
    _gated_norm(results, qs, gains, eps, out + (start + shift) * WIDTH + head * DIM, count, WIDTH, DIM)


@jit()
def _gated_norm(
    results: gl.shared_memory_descriptor,
    qs: gl.shared_memory_descriptor,
    gains: gl.shared_memory_descriptor,
    eps: gl.tensor,
    out: gl.tensor,
    count: gl.tensor,
    WIDTH: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    """A token's values lie in one warp."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    SHAPE: gl.constexpr = (results.shape[0] // DIM, DIM)
    x, q = results.load(LAYOUT).reshape(SHAPE), qs.load(LAYOUT).reshape(SHAPE)
    x *= gl.rsqrt(gl.sum(x * x, 1) / DIM + (gl.sum(q * q, 1) + 1e-6) * (eps * DIM))[:, None]
    index = gl.arange(0, results.shape[0], LAYOUT)
    y = gl.convert_layout(x.reshape(results.shape), LAYOUT, assert_trivial=True) * gains.load(LAYOUT)
    gl.store(out + index // DIM * WIDTH + index % DIM, y, index // DIM < count)


@jit()
def _write(state: gl.tensor, value: gl.tensor, key: gl.tensor) -> gl.tensor:
    """Fused by hand, so that a write rounds alike when it is redone."""
    values, keys = gl.broadcast(value[:, None], key[None, :])
    return gl.fma(values, keys, state)


@jit()
def _held(conv: gl.tensor, tail: gl.tensor, row: gl.tensor, WIDTH: gl.constexpr, TAPS: gl.constexpr) -> Any:
    """For each tap: its weights, and the inputs that each `row`'s token has from before the batch."""
    weights: gl.tuple = ()
    inputs: gl.tuple = ()
    for tap in gl.static_range(TAPS):
        weights += (gl.load(conv + tap * 3 * WIDTH),)
        inputs += (gl.load(tail + (row + tap) * 3 * WIDTH, row + tap < TAPS - 1),)
    return weights, inputs


@jit()
def _window(qkv: gl.tensor, stride: gl.tensor, held: gl.tuple, row: gl.tensor, live: gl.tensor) -> gl.tuple:
    """Each tap's input."""
    window: gl.tuple = ()
    for tap in gl.static_range(len(held)):
        source = row + tap - (len(held) - 1)
        window += (gl.load(qkv + source * stride, live & (source >= 0), held[tap]),)
    return window


@jit()
def _convolve(window: gl.tuple, weights: gl.tuple) -> gl.tensor:
    total = window[0].to(gl.float32) * weights[0].to(gl.float32)
    for tap in gl.static_range(1, len(window)):
        total += window[tap].to(gl.float32) * weights[tap].to(gl.float32)
    return total * sigmoid(total)


@jit()
def _shared(x: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, x.shape, FLAT, x)


@jit()
def _row(tokens: gl.shared_memory_descriptor, turn: gl.tensor, DIM: gl.constexpr) -> gl.shared_memory_descriptor:
    return tokens._reinterpret(gl.float32, [tokens.shape[0] // DIM, DIM], FLAT).index(turn)


@jit()
def _keep_tail(
    qkv: gl.tensor,
    stride: gl.tensor,
    tail: gl.tensor,
    target: gl.tensor,
    count: gl.tensor,
    WIDTH: gl.constexpr,
    DIM: gl.constexpr,
    TAPS: gl.constexpr,
) -> None:
    """Writes the TAPS - 1 inputs before token `count` to `target`, which may be `tail`. TAPS is 2, 4 or 8."""
    index = gl.arange(0, TAPS * 4 * DIM, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))
    row, part = index // (4 * DIM), index // DIM % 4
    column, wanted = part * WIDTH + index % DIM, (row < TAPS - 1) & (part < 3)
    source = count - (TAPS - 1) + row
    values = gl.load(
        gl.where(source >= 0, qkv + source.to(gl.int64) * stride, tail + (count + row) * 3 * WIDTH) + column, wanted
    )
    gl.thread_barrier()  # rows move up within the tail, from one thread to another
    gl.store(target + row * 3 * WIDTH + column, values, wanted)
