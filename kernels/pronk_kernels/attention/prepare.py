"""All that MLA does between its down-projections and its indexer, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.latents import store_latent, store_latents
from pronk_kernels.attention.pooling import Pooling, pool_keys, pool_program
from pronk_kernels.gemm.fp8 import BLOCK, FP8, Matrix, quantize_reference, store_fp8
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed
from pronk_kernels.norm import rms_norm_reference
from pronk_kernels.op import follow, jit, op


class MlaNorms(NamedTuple):
    query: Tensor
    latent: Tensor
    eps: float
    fp8: bool  # whether the query is wanted quantised too


class MlaCache(NamedTuple):
    latents: Matrix  # as in `store_latents`
    keys: Tensor  # these two as in `pool_keys`
    tails: Tensor


def prepare_mla_reference(
    q: Tensor, latent: Tensor, keys: Tensor, norms: MlaNorms, pooling: Pooling, cache: MlaCache, layout: Layout
) -> Normed:
    store_latents(rms_norm_reference(latent, norms.latent, norms.eps), cache.latents, layout)
    pool_keys(keys, pooling, cache.tails, cache.keys, layout)
    q = rms_norm_reference(q, norms.query, norms.eps)
    return Normed(q, quantize_reference(q) if norms.fp8 else None)


@op(reference=prepare_mla_reference)
def prepare_mla(
    q: Tensor, latent: Tensor, keys: Tensor, norms: MlaNorms, pooling: Pooling, cache: MlaCache, layout: Layout
) -> Normed:
    """Caches the batch's `latent`, normalised, and its index `keys`, pooled. Returns `q`, normalised.

    All three may have any row stride, and `q` any number of rows. Padding may be left out of the cache.
    """
    (queries, rank), (tokens, dim) = q.shape, latent.shape
    out = q.new_empty(queries, rank)
    quantized = None
    if norms.fp8:
        quantized = Matrix(torch.empty_like(out, dtype=FP8), out.new_empty(queries, rank // BLOCK, dtype=torch.float32))
    _prepare[(queries + 2 * tokens + layout.seqs,)](
        *(q, q.stride(0), norms.query, out, *(quantized or (None, None)), queries),
        *(latent, latent.stride(0), norms.latent, norms.eps, *cache.latents, tokens),
        *(keys, keys.stride(0), pooling, cache.keys, cache.tails, cache.tails.stride(0)),
        *(layout.positions, layout.token_slots, layout.rows, layout.starts, layout.lengths, layout.slots),
        *(rank, triton.next_power_of_2(triton.cdiv(rank, BLOCK)), dim, *pooling.place_bias.shape, cache.tails.shape[1]),
        num_warps=2,
        launch_pdl=True,
    )
    return Normed(out, quantized)


@jit("queries", "tokens")
def _prepare(
    q: tl.tensor,
    q_stride: tl.tensor,
    q_gain: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    code_scales: tl.tensor,
    queries: tl.tensor,
    latent: tl.tensor,
    latent_stride: tl.tensor,
    latent_gain: tl.tensor,
    eps: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    pooling: Pooling,
    pools: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    RANK: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    POOL: tl.constexpr,
    KEY_DIM: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Each program has one of the three jobs, and loads all that it can before it waits."""
    program = tl.program_id(0).to(tl.int64)
    if program < queries:
        group = tl.arange(0, GROUPS)
        column = group[:, None] * 128 + tl.arange(0, 128)
        query = _normed(q + program * q_stride, q_gain, column, eps, RANK)
        tl.store(out + program * RANK + column, query, column < RANK)
        if codes is not None:
            own = program * (RANK // 128) + group
            store_fp8(query.to(tl.float32), 1.0, codes, own, code_scales + own, group < RANK // 128)
    elif program < queries + tokens:
        token = program - queries
        row = tl.load(rows + token)
        store_latent(
            _normed(latent + token * latent_stride, latent_gain, tl.arange(0, DIM), eps, DIM), values, scales, row
        )
    else:
        pool_program(
            *(program - queries - tokens, tokens, keys, key_stride, pooling, pools, tails, tail_stride),
            *(positions, token_slots, rows, starts, lengths, slots, POOL, KEY_DIM, RING),
        )


@jit()
def _normed(row: tl.tensor, gains: tl.tensor, column: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    gain = tl.load(gains + column, column < WIDTH, 0.0)
    follow()
    x = tl.load(row + column, column < WIDTH, 0.0).to(tl.float32)
    return (x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain.to(tl.float32)).to(row.dtype.element_ty)
