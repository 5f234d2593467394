"""KDA prefill, from the projections' output to o_proj's input: convolution, gates, delta rule and gated norm."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_bench import peers
from kernel_bench.case import Benchmark, Case, Work, planned
from kernel_bench.inputs import DEVICE, count_calls, lay_out, randn
from pronk_kernels.kda.attention import kda
from pronk_kernels.kda.inputs import KdaInputs, KdaWeights
from pronk_kernels.layout import Layout, Span

DIM = 128
TAPS = 4
MAMBA_OPS = "vllm.model_executor.layers.mamba.ops"
CONV_BLOCK = 8  # tokens for each program of vLLM's convolution


def reference(states: Tensor, tails: Tensor, inputs: KdaInputs, weights: KdaWeights) -> Tensor:
    """The whole output for sequences of equal length, token by token in float32. Mutates nothing."""
    seqs, heads = states.shape[:2]

    def by_token(x: Tensor) -> Tensor:
        """[tokens a sequence, seqs x heads, 1, channels]"""
        return x.reshape(seqs, -1, heads, 1, x.shape[-1]).transpose(0, 1).flatten(1, 2)

    window = torch.cat([tails, inputs.qkv.unflatten(0, (seqs, -1))], 1).float()
    tokens = window.shape[1] - (TAPS - 1)
    mixed = F.silu(sum(window[:, tap : tap + tokens] * weights.conv[tap] for tap in range(TAPS)))
    q, k, v = (by_token(x) for x in mixed.unflatten(2, (3, heads, DIM)).unbind(2))
    q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    forget = (inputs.forget.float() + weights.forget_bias).unflatten(1, (heads, DIM)) * weights.log_rate.exp()[:, None]
    decay = by_token((weights.lower_bound * forget.sigmoid()).exp())
    writes = k * by_token(inputs.beta.float().sigmoid()[..., None])
    state, out = states.flatten(0, 1).clone(), []
    for fade, query, key, value, write in zip(decay, q.mT, k.mT, v.mT, writes, strict=True):
        state *= fade
        state.addcmul_(torch.baddbmm(value, state, key, alpha=-1), write)
        out.append(torch.bmm(state, query))
    read = torch.stack(out).view(tokens, seqs, heads, DIM).transpose(0, 1) * DIM**-0.5
    normed = F.rms_norm(read, [DIM], weights.norm.float(), weights.eps)
    return normed.reshape(inputs.gate.shape) * inputs.gate.float().sigmoid()


def plan_vllm(
    planar: bool, weights: KdaWeights, layout: Layout, inputs: KdaInputs, states: Tensor, tails: Tensor
) -> Callable[[], Tensor]:
    """The five calls of vLLM's GLM layer. The planar convolution is its default on Blackwell, and an option here."""
    vllm = partial(peers.load_apart, "vllm")
    vllm("vllm._flashkda_C")
    flash_kda = torch.ops._flashkda_C
    gather = vllm(f"{MAMBA_OPS}.gather_initial_states").gather_initial_states
    scatter = vllm(f"{MAMBA_OPS}.scatter_states").scatter_states
    norm = vllm("vllm.third_party.flash_linear_attention.ops.kda").rms_norm_gated
    tokens, heads = inputs.beta.shape
    shape = (1, tokens, heads, DIM)
    taps, resumed = weights.conv.T.float().contiguous(), torch.ones_like(layout.slots, dtype=torch.bool)
    where = (taps, None, tails.mT, layout.starts, layout.slots, resumed)
    if planar:
        planes = vllm("vllm.models.glm5next.nvidia.ops.kda_prefill_conv").causal_conv1d_planar
        convolve = partial(planes, inputs.qkv, *where)
    else:
        stock, programs = vllm(f"{MAMBA_OPS}.causal_conv1d").causal_conv1d_fn, _conv_programs(layout)

        def convolve() -> tuple[Tensor, ...]:
            return stock(inputs.qkv.T, *where, metadata=programs).T.chunk(3, 1)

    workspace = tails.new_empty(flash_kda.get_workspace_size(tokens, heads, layout.seqs), dtype=torch.uint8)
    final = torch.empty_like(states[: layout.seqs])
    gates = (inputs.forget.view(shape), inputs.beta[None])
    decay = (weights.log_rate, weights.forget_bias.view(heads, DIM), weights.lower_bound)

    def run() -> Tensor:
        qkv, out = [x.view(shape) for x in convolve()], tails.new_empty(shape)
        initial = gather(states, layout.slots, resumed)
        flash_kda.fwd(*qkv, *gates, DIM**-0.5, out, workspace, *decay, layout.starts, initial, final)
        scatter(states, final, layout.slots)
        return norm(out, inputs.gate.view(shape[1:]), weights.norm, None, "sigmoid", eps=weights.eps).view(tokens, -1)

    return run


def _conv_programs(layout: Layout) -> SimpleNamespace:
    """Each program's sequence and block, which vLLM lists on the host once a step."""
    blocks = [(seq, block) for seq, span in enumerate(layout.spans) for block in range(-(-span.count // CONV_BLOCK))]
    seqs, offsets = torch.tensor(blocks, dtype=torch.int32, device=DEVICE).T.contiguous()
    lists = {"batch_ptr": seqs, "token_chunk_offset_ptr": offsets.clone()}
    plan = lists | {"tot": len(blocks)} | dict.fromkeys(("mlist", "mlist_len", "offsetlist"))
    return SimpleNamespace(**lists, nums_dict={CONV_BLOCK: plan})


def build(size: int, most_calls: int, heads: int, seqs: int) -> Case:
    """Inputs are (qkv, states, tails). Every sequence has `size` tokens, and resumes from a random state."""
    torch.manual_seed(0)
    tokens, width = size * seqs, heads * DIM
    layout, _ = lay_out([Span(1 + seq, 1024, size) for seq in range(seqs)])
    # One projection makes q, k, v, beta and the gates' two low-rank inputs.
    projected = randn(tokens, 3 * width + -(-heads // 16) * 16 + 2 * DIM)
    qkv, beta = projected[:, : 3 * width], projected[:, 3 * width : 3 * width + heads]
    inputs = KdaInputs(qkv, randn(tokens, width), beta, randn(tokens, width))
    weights = KdaWeights(
        conv=randn(TAPS, 3 * width, std=TAPS**-0.5),
        log_rate=randn(heads, std=0.2).float(),
        forget_bias=torch.rand(width, device=DEVICE) * -10,  # memories from one token to thousands
        norm=1 + randn(DIM, std=0.1),
        lower_bound=-5.0,
        eps=1e-5,
    )
    first = (randn(1 + seqs, heads, DIM, DIM, std=0.1).float(), randn(1 + seqs, TAPS - 1, 3 * width))
    work = Work(8 * tokens * width * DIM, 12 * tokens * width + beta.nbytes + 2 * first[0][1:].nbytes, "bf16")
    calls = [(qkv, *(part.clone() for part in first)) for _ in range(count_calls(work, most_calls))]
    wanted = cache(lambda: reference(*(part[1:] for part in first), inputs, weights))

    def plan(planar: bool, _: Tensor, states: Tensor, tails: Tensor) -> Callable[[], Tensor]:
        return plan_vllm(planar, weights, layout, inputs, states, tails)

    def restore() -> None:
        for _, states, tails in calls:
            states.copy_(first[0])
            tails.copy_(first[1])

    return Case(
        inputs=calls,
        ours=lambda _, states, tails: kda(states, tails, inputs, weights, layout),
        peers={"vllm": planned(partial(plan, False)), "vllm-planar": planned(partial(plan, True))},
        reference=lambda rows, *_: wanted()[rows],
        tolerance=0.01,
        work=work,
        restore=restore,
    )


BENCHMARKS = (
    Benchmark("kda-prefill", build, {"heads": 16, "seqs": 1}, (13312,)),
    Benchmark("kda-prefill", build, {"heads": 16, "seqs": 8}, (1664,)),
)
