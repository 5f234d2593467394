"""Sparse latent attention: over arbitrary rows, and as GLM-5.3-Flash runs it in prefill and in decode."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_bench.case import Benchmark, Case, Work, planned
from kernel_bench.inputs import DEVICE, PAGE, count_calls, count_copies, lay_out, randn
from kernel_bench.mla_peers import DIM, OVER_BF16, OVER_FP8, Call, Chosen, Kernel
from pronk_kernels.attention.gathered import sparse_attention
from pronk_kernels.attention.indexer import select_pools
from pronk_kernels.attention.latents import store_latents
from pronk_kernels.attention.sparse_mla import attend_pools, sparse_mla
from pronk_kernels.gemm.fp8 import FP8, Matrix
from pronk_kernels.layout import Layout, Span

HEAD_DIM = 256
SCALE = HEAD_DIM**-0.5
ABSORBED_STD = (HEAD_DIM / DIM) ** 0.5  # gives the scores a deviation of 1
POOL = 4
INDEX_HEADS, INDEX_DIM = 32, 128
TOLERANCE = 0.006  # each rounding to bf16 costs 0.0017


class Context(NamedTuple):
    """Sequences in a paged cache, and what the indexer chose for their last tokens."""

    cache: Matrix
    layout: Layout
    pools: Tensor
    chosen: Chosen  # the same, for the peers and the reference


def make_context(spans: Sequence[Span], rows: int, fp8: bool = False) -> Context:
    layout, pages = lay_out(spans)
    tokens = len(layout.positions)
    keys = randn(pages, PAGE // POOL, INDEX_DIM)
    q, weights = randn(tokens, INDEX_HEADS, INDEX_DIM), randn(tokens, INDEX_HEADS)
    pools = select_pools(q, weights, keys, rows // POOL, layout)
    latents = randn(pages, PAGE, DIM)
    cache = Matrix(latents)
    if fp8:
        cache = Matrix(torch.zeros_like(latents, dtype=FP8), torch.zeros(pages, PAGE, device=DEVICE))
        whole, _ = lay_out([Span(span.slot, 0, span.start + span.count) for span in spans], layout.page_table)
        store_latents(latents.flatten(0, 1)[whole.rows], cache, whole)
    indices = rows_of(pools, layout.positions)
    return Context(cache, layout, pools, Chosen(latents.flatten(0, 1), indices, SCALE, POOL, spans[0].count))


def rows_of(pools: Tensor, positions: Tensor) -> Tensor:
    """Each token's cache rows, then -1. Its unfinished pool stops at the token itself."""
    places = torch.arange(pools.shape[1] * POOL, dtype=torch.int32, device=pools.device)
    lengths = (pools >= 0).sum(1) * POOL - -(positions + 1) % POOL
    return (pools.repeat_interleave(POOL, 1) * POOL + places % POOL).masked_fill_(places >= lengths[:, None], -1)


def attend(tokens: Tensor, q: Tensor, chosen: Chosen) -> Tensor:
    """The reference: float32 attention for `tokens`, whose absorbed queries are `q`."""
    indices = chosen.indices[tokens]
    rows = chosen.rows[indices].float()
    scores = (q.float() @ rows.mT * chosen.scale).masked_fill(indices[:, None] < 0, -torch.inf)
    return scores.softmax(2) @ rows


def plan_absorbed(kernel: Kernel, q: Tensor, chosen: Chosen) -> Call:
    place, call = kernel.bind(*q.shape[:2], chosen)
    place.copy_(q)
    return call


def plan_projected(kernel: Kernel, q: Tensor, up: Tensor, context: Context) -> Call:
    """A kernel between its two products, which read and write heads in place through strides."""
    place, call = kernel.bind(*q.shape[:2], context.chosen)
    key_up, value_up = up.split(HEAD_DIM, 1)

    def run() -> Tensor:
        out = torch.empty_like(q)
        torch.bmm(q.transpose(0, 1), key_up, out=place.transpose(0, 1))
        torch.bmm(call().transpose(0, 1), value_up.mT, out=out.transpose(0, 1))
        return out

    return run


def build_gathered(tokens: int, most_calls: int, heads: int, rows: int, context: int) -> Case:
    """Inputs are (q, chosen). Each token has `rows` distinct rows of the `context`, in no order."""
    torch.manual_seed(0)
    q = randn(tokens, heads, DIM, std=ABSORBED_STD)
    slabs = torch.arange(tokens).split(max(1, 2**26 // context))
    indices = torch.cat([torch.rand(len(slab), context, device=DEVICE).topk(rows).indices.int() for slab in slabs])
    read = min(context, tokens * rows) * DIM * 2
    work = Work(4 * q.numel() * rows, 2 * q.nbytes + indices.nbytes + read, "bf16")
    calls = count_calls(work, most_calls)
    choices = [Chosen(randn(context, DIM), indices, SCALE) for _ in range(count_copies(calls, work.bytes))]
    return Case(
        inputs=[(q, choices[call % len(choices)]) for call in range(calls)],
        ours=lambda q, chosen: sparse_attention(q, chosen.rows, chosen.indices, SCALE),
        peers={name: planned(partial(plan_absorbed, kernel)) for name, kernel in OVER_BF16.items()},
        reference=lambda tokens, q, chosen: attend(tokens, q[tokens], chosen),
        tolerance=TOLERANCE,
        work=work,
    )


def build_prefill(tokens: int, most_calls: int, heads: int, rows: int, start: int) -> Case:
    """Inputs are (q, up, context): one sequence's chunk, from q_b_proj's output to o_proj's input."""
    torch.manual_seed(0)
    context = make_context([Span(1, start, tokens)], rows)
    q, up = randn(tokens, heads, HEAD_DIM), randn(heads, 2 * HEAD_DIM, DIM, std=DIM**-0.5)
    pairs = int(context.chosen.lengths.sum()) * heads
    absorbed = 4 * pairs * DIM + 2 * tokens * up.numel()
    expanded = 4 * pairs * HEAD_DIM + 2 * (start + tokens) * up.numel()
    read = min(start + tokens, pairs // heads) * DIM * 2
    work = Work(min(absorbed, expanded), 2 * q.nbytes + up.nbytes + read, "bf16")

    def reference(tokens: Tensor, q: Tensor, up: Tensor, context: Context) -> Tensor:
        key_up, value_up = up.float().split(HEAD_DIM, 1)
        mixed = attend(tokens, torch.einsum("thk,hkd->thd", q[tokens].float(), key_up), context.chosen)
        return torch.einsum("thd,hvd->thv", mixed, value_up)

    return Case(
        inputs=[(q, up, context)] * count_calls(work, most_calls),
        ours=lambda q, up, context: sparse_mla(q, up, context.cache, context.pools, POOL, context.layout, SCALE),
        peers={name: planned(partial(plan_projected, kernel)) for name, kernel in OVER_BF16.items()},
        reference=reference,
        tolerance=TOLERANCE,
        work=work,
    )


def build_decode(fp8: bool, seqs: int, most_calls: int, heads: int, rows: int, context: int, queries: int) -> Case:
    """Inputs are (q, context), absorbed. The reference reads the bf16 rows, so an FP8 format's error counts."""
    torch.manual_seed(0)
    spans = [Span(1 + seq, context - queries, queries) for seq in range(seqs)]
    q = randn(seqs * queries, heads, DIM, std=ABSORBED_STD)
    contexts = [make_context(spans, rows, fp8)]
    indices = contexts[0].chosen.indices
    valid = indices[indices >= 0]
    read = len(valid.unique()) * (DIM + 4 if fp8 else 2 * DIM)
    work = Work(4 * len(valid) * heads * DIM, 2 * q.nbytes + read, "bf16")
    calls = count_calls(work, most_calls)
    contexts += [make_context(spans, rows, fp8) for _ in range(count_copies(calls, read) - 1)]

    def ours(q: Tensor, context: Context) -> Tensor:
        return attend_pools(q, context.cache, context.pools, context.layout.positions, POOL, SCALE)

    def plan(kernel: Kernel, q: Tensor, context: Context) -> Call:
        return plan_absorbed(kernel, q, context.chosen)

    kernels = OVER_FP8 if fp8 else OVER_BF16
    return Case(
        inputs=[(q, contexts[call % len(contexts)]) for call in range(calls)],
        ours=ours,
        peers={name: planned(partial(plan, kernel)) for name, kernel in kernels.items()},
        reference=lambda tokens, q, context: attend(tokens, q[tokens], context.chosen),
        tolerance=0.05 if fp8 else TOLERANCE,  # FP8 costs 0.024 over 2,048 rows, and 0.036 over 32
        work=work,
    )


def validate_gathered(heads: int, rows: int, context: int) -> None:
    if rows > context:
        raise ValueError(f"--rows ({rows}) cannot exceed --context ({context})")


def validate_pooled(heads: int, rows: int, start: int = 0, context: int = 1, queries: int = 1) -> None:
    if rows % POOL:
        raise ValueError(f"--rows must be a multiple of the pool, {POOL}, not {rows}")
    if queries > context:
        raise ValueError(f"--queries ({queries}) cannot exceed --context ({context})")


GLM = {"heads": 16, "rows": 2048}
DECODE = GLM | {"context": 8192, "queries": 1}
BENCHMARKS = (
    *(
        Benchmark("sparse-prefill", build_gathered, shape, (13312,), validate_gathered)
        for shape in ({"heads": heads, "rows": 2176, "context": 13312} for heads in (64, 32, 16, 8))
    ),
    Benchmark("mla-prefill", build_prefill, GLM | {"start": 0}, (13312,), validate_pooled),
    Benchmark("mla-prefill", build_prefill, GLM | {"start": 131072 - 8192}, (8192,), validate_pooled),
    Benchmark("mla-decode", partial(build_decode, False), DECODE, (1, 16, 64), validate_pooled),
    Benchmark("mla-decode-fp8", partial(build_decode, True), DECODE, (1, 16, 64), validate_pooled),
)
