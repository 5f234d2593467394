"""KDA for sequences with one token: the whole layer between its projections, in one launch.

The same launch moves on the convolution's tails of the longer sequences.
"""

import triton.language as tl
from torch import Tensor

from pronk_kernels.kda.inputs import KdaInputs, KdaWeights, gated_norm, log2_decay
from pronk_kernels.layout import Layout, span_of
from pronk_kernels.op import follow, jit


def recurrent_kda(
    states: Tensor, tails: Tensor, inputs: KdaInputs, weights: KdaWeights, layout: Layout, out: Tensor
) -> None:
    heads, dim = states.shape[1:3]
    _step[(layout.seqs, heads)](
        *inputs,
        *(x.stride(0) for x in inputs),
        *weights,
        states,
        states.stride(0),
        tails,
        tails.stride(0),
        out,
        layout.starts,
        layout.lengths,
        layout.slots,
        layout.snapshot_at,
        layout.snapshot_slots,
        heads,
        dim,
        weights.conv.shape[0],
        launch_pdl=True,
    )


@jit()
def _step(
    qkv: tl.tensor,
    forget: tl.tensor,
    beta: tl.tensor,
    gate: tl.tensor,
    qkv_stride: tl.tensor,
    forget_stride: tl.tensor,
    beta_stride: tl.tensor,
    gate_stride: tl.tensor,
    conv: tl.tensor,
    log_rate: tl.tensor,
    forget_bias: tl.tensor,
    norm: tl.tensor,
    lower_bound: tl.tensor,
    eps: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    snapshot_at: tl.tensor,
    snapshot_slots: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    follow()
    WIDTH: tl.constexpr = HEADS * DIM
    seq, head = tl.program_id(0), tl.program_id(1)
    start, end, shift = span_of(seq, starts, lengths)
    slot, snapshot = tl.load(slots + seq).to(tl.int64), tl.load(snapshot_slots + seq).to(tl.int64)
    token, lane = start + shift, tl.arange(0, DIM)
    channel = head * DIM + lane
    qkv += shift * qkv_stride
    tail, snapshot_tail = tails + slot * tail_stride, tails + snapshot * tail_stride
    if end - start != 1:
        if end > start:
            if snapshot > 0:
                _keep_tail(
                    qkv, qkv_stride, tail, snapshot_tail, start, tl.load(snapshot_at + seq), channel, 3 * WIDTH, TAPS
                )
            _keep_tail(qkv, qkv_stride, tail, tail, start, end, channel, 3 * WIDTH, TAPS)
        return
    cell = channel[:, None] * DIM + lane[None, :]
    state = tl.load(states + slot * state_stride + cell)

    own = qkv + start.to(tl.int64) * qkv_stride
    q = _convolve(own, tail, conv, channel, 3 * WIDTH, TAPS)
    k = _convolve(own, tail, conv, WIDTH + channel, 3 * WIDTH, TAPS)
    v = _convolve(own, tail, conv, 2 * WIDTH + channel, 3 * WIDTH, TAPS)
    raw = tl.load(forget + token * forget_stride + channel)
    decay = tl.exp2(log2_decay(raw, tl.load(forget_bias + channel), tl.exp(tl.load(log_rate + head)), lower_bound))
    strength = tl.sigmoid(tl.load(beta + token * beta_stride + head).to(tl.float32))
    raw_gate, norm_weight = tl.load(gate + token * gate_stride + channel), tl.load(norm + lane)

    q, k = _unit(q)[None, :] * DIM**-0.5, _unit(k)[None, :]
    state *= decay[None, :]
    state += (strength * (v - tl.sum(state * k, 1)))[:, None] * k
    tl.store(out + token * WIDTH + channel, gated_norm(tl.sum(state * q, 1), raw_gate, norm_weight, eps, DIM))
    tl.store(states + slot * state_stride + cell, state)
    if snapshot > 0:
        tl.store(states + snapshot * state_stride + cell, state)
        _keep_tail(qkv, qkv_stride, tail, snapshot_tail, start, end, channel, 3 * WIDTH, TAPS)
    _keep_tail(qkv, qkv_stride, tail, tail, start, end, channel, 3 * WIDTH, TAPS)


@jit()
def _convolve(
    own: tl.tensor, tail: tl.tensor, conv: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    """SiLU of the causal convolution over a token's `own` row and the TAPS - 1 before it, which `tail` holds."""
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        x = tl.load((tail + tap * CHANNELS if tap < TAPS - 1 else own) + channel)
        total += x.to(tl.float32) * tl.load(conv + tap * CHANNELS + channel).to(tl.float32)
    return total * tl.sigmoid(total)


@jit()
def _keep_tail(
    qkv: tl.tensor,
    stride: tl.tensor,
    tail: tl.tensor,
    target: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Writes the TAPS - 1 rows before `length` to `target`, which may be `tail`, for q, k and v. TAPS is 2, 4 or 8."""
    row = tl.arange(0, TAPS)[None, :, None]
    part = tl.arange(0, 4)[:, None, None]
    column = part * (CHANNELS // 3) + channel[None, None, :]
    wanted = (row < TAPS - 1) & (part < 3)
    source = length - (TAPS - 1) + row
    rows = tl.where(source >= start, qkv + source.to(tl.int64) * stride, tail + (length - start + row) * CHANNELS)
    values = tl.load(rows + column, wanted)
    tl.debug_barrier()  # rows move up within the tail, from one thread to another
    tl.store(target + row * CHANNELS + column, values, wanted)


@jit()
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)
