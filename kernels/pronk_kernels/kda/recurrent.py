"""KDA for sequences with one token: the whole layer between its projections, in one launch.

The same launch moves on the convolution's tails of the longer sequences.
"""

import triton.language as tl
from torch import Tensor

from pronk_kernels.kda.inputs import KdaInputs, KdaWeights, convolve, gated_norm, keep_tail, log2_decay, unit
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
                keep_tail(
                    qkv, qkv_stride, tail, snapshot_tail, start, tl.load(snapshot_at + seq), channel, 3 * WIDTH, TAPS
                )
            keep_tail(qkv, qkv_stride, tail, tail, start, end, channel, 3 * WIDTH, TAPS)
        return
    cell = channel[:, None] * DIM + lane[None, :]
    state = tl.load(states + slot * state_stride + cell)

    live = lane < DIM
    q = convolve(qkv, qkv_stride, tail, conv, start, start, live, True, channel, 3 * WIDTH, TAPS)
    k = convolve(qkv, qkv_stride, tail, conv, start, start, live, True, WIDTH + channel, 3 * WIDTH, TAPS)
    v = convolve(qkv, qkv_stride, tail, conv, start, start, live, True, 2 * WIDTH + channel, 3 * WIDTH, TAPS)
    raw = tl.load(forget + token * forget_stride + channel)
    decay = tl.exp2(log2_decay(raw, tl.load(forget_bias + channel), tl.exp(tl.load(log_rate + head)), lower_bound))
    strength = tl.sigmoid(tl.load(beta + token * beta_stride + head).to(tl.float32))
    raw_gate, norm_weight = tl.load(gate + token * gate_stride + channel), tl.load(norm + lane)

    q, k = unit(q)[None, :] * DIM**-0.5, unit(k)[None, :]
    state *= decay[None, :]
    state += (strength * (v - tl.sum(state * k, 1)))[:, None] * k
    tl.store(out + token * WIDTH + channel, gated_norm(tl.sum(state * q, 1), raw_gate, norm_weight, eps, DIM))
    tl.store(states + slot * state_stride + cell, state)
    if snapshot > 0:
        tl.store(states + snapshot * state_stride + cell, state)
        keep_tail(qkv, qkv_stride, tail, snapshot_tail, start, end, channel, 3 * WIDTH, TAPS)
    keep_tail(qkv, qkv_stride, tail, tail, start, end, channel, 3 * WIDTH, TAPS)
