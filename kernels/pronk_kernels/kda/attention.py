"""The KDA op, from the projections' output to the output projection's input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pronk_kernels.kda.chunked import prepare
from pronk_kernels.kda.inputs import KdaInputs, KdaSlots, KdaWeights
from pronk_kernels.kda.recurrent import recurrent_kda
from pronk_kernels.kda.scan import scan
from pronk_kernels.layout import Layout
from pronk_kernels.op import op


def kda_reference(
    states: Tensor, tails: Tensor, inputs: KdaInputs, weights: KdaWeights, layout: Layout, writes: Tensor | None = None
) -> Tensor:
    heads, dim = states.shape[1:3]
    held = weights.conv.shape[0] - 1
    out = states.new_zeros(inputs.qkv.shape[0], heads, dim)
    forget = (inputs.forget.float() + weights.forget_bias).view(out.shape)
    decay = (weights.lower_bound * (weights.log_rate.exp()[:, None] * forget).sigmoid()).exp()
    strength = inputs.beta.float().sigmoid()
    for tokens, span in layout.sequences():
        window = torch.cat([tails[span.slot, span.kept :][:held], inputs.qkv[tokens]])
        mixed = F.silu((window.float().unfold(0, held + 1, 1) * weights.conv.T).sum(-1))
        q, long_k, v = mixed.view(-1, 3, heads, dim).unbind(1)
        q_shrink, k_shrink = ((x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, long_k))
        q, k = q * q_shrink, long_k * k_shrink
        state, sure = states[span.slot], span.count - span.drafts
        for write in () if writes is None else writes[span.slot, : span.kept]:
            state.mul_(write[:, 2, None]).add_(write[:, 0, :, None] * write[:, 1, None])
        for i, token in enumerate(range(tokens.start, tokens.stop)):
            state = state.clone() if i == sure else state
            state *= decay[token, :, None, :]
            written = strength[token, :, None] * (v[i] - (state * k[i, :, None, :]).sum(-1))
            state += written[:, :, None] * k[i, :, None, :]
            out[token] = (state * q[i, :, None, :]).sum(-1) * dim**-0.5
            if writes is not None and i >= sure:
                writes[span.slot, i - sure] = torch.stack([written * k_shrink[i], long_k[i], decay[token]], 1)
            if span.snapshot_slot and span.start + i + 1 == span.snapshot_at:
                states[span.snapshot_slot], tails[span.snapshot_slot, :held] = state, window[i + 1 :][:held]
        tails[span.slot, : held + span.drafts] = window[sure:]
    normed = F.rms_norm(out, [dim], weights.norm.float(), weights.eps).flatten(1)
    return (normed * inputs.gate.float().sigmoid()).to(inputs.qkv.dtype)


@op(reference=kda_reference)
def kda(
    states: Tensor, tails: Tensor, inputs: KdaInputs, weights: KdaWeights, layout: Layout, writes: Tensor | None = None
) -> Tensor:
    """Convolution, gates, delta rule and gated norm. Returns [tokens, heads * dim].

    Mutates `states`, `tails` and `writes`, which `KdaSlots` describes, in each sequence's slot and in its snapshot's.
    They are read while earlier kernels may still run. `dim` is a power of two, from 16 to 128.
    """
    out = inputs.qkv.new_empty(inputs.gate.shape)
    # In this order: `prepare` reads the tails that `recurrent_kda` overwrites, and `scan` starts beside the latter.
    prepared = prepare(tails, inputs, weights, layout) if layout.tiles else None
    recurrent_kda(KdaSlots(states, tails, writes), inputs, weights, layout, out)
    if prepared:
        scan(states, prepared, inputs.gate, weights, layout, out)
    return out
