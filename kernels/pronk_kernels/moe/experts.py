"""The expert MLPs as two grouped products. A *pair* is one token's visit to one expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.activation import swiglu, swiglu_reference
from pronk_kernels.gemm.dense import fp8_linear_reference, plain_linear_reference
from pronk_kernels.gemm.fp8 import Matrix, quantize, quantize_reference
from pronk_kernels.gemm.tile import Tiling, multiply_tile
from pronk_kernels.moe.routing import Routes
from pronk_kernels.op import jit, op


class Groups(NamedTuple):
    """Pairs, numbered token x choices + choice, listed by expert."""

    pairs: Tensor  # [experts, tokens]; a row is written only as far as its count
    counts: Tensor  # [experts]
    total: int  # tokens x choices


def experts_reference(x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix, limit: float | None) -> Tensor:
    def product(rows: Matrix, weight: Matrix, expert: int) -> Tensor:
        if rows.scales is None or weight.scales is None:
            return plain_linear_reference(rows.values, weight.values[expert])
        return fp8_linear_reference(rows.values, rows.scales, Matrix(weight.values[expert], weight.scales[expert]))

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(routes.experts.flatten().tolist()) - {-1}):
        tokens, choices = torch.where(routes.experts == expert)
        rows = Matrix(x[tokens]) if gate_up.scales is None else quantize_reference(x[tokens])
        hidden = swiglu_reference(product(rows, gate_up, expert), limit, down.scales is not None)
        out.index_add_(0, tokens, product(hidden, down, expert) * routes.weights[tokens, choices, None])
    return out.to(x.dtype)


@op(reference=experts_reference)
def experts(x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix, limit: float | None) -> Tensor:
    """The weighted sum of each token's experts, in the same order on every run. Padding tokens get zeros.

    x: [tokens, hidden], contiguous. gate_up: [experts, 2 * width, hidden], gate rows first.
    down: [experts, hidden, width]. Each is bf16 or FP8. `limit` is SwiGLU's.
    """
    (tokens, hidden), choices = x.shape, routes.experts.shape[1]
    groups = _group(routes.experts, gate_up.values.shape[0])
    rows = Matrix(x) if gate_up.scales is None else quantize.kernel(x)
    rows = swiglu.kernel(_multiply(rows, gate_up, groups, choices), limit, down.scales is not None)
    results = _multiply(rows, down, groups, 1)
    out = torch.empty_like(x)
    _combine[(tokens, triton.cdiv(hidden, 1024))](results, *routes, out, hidden, choices, 1024)
    return out


def _group(chosen: Tensor, count: int) -> Groups:
    tokens = chosen.shape[0]
    groups = Groups(chosen.new_empty(count, tokens), chosen.new_empty(count), chosen.numel())
    _list_pairs[(count,)](chosen, *groups, tokens, 512 if groups.total <= 4096 else 4096)
    return groups


def _multiply(x: Matrix, weight: Matrix, groups: Groups, pairs_per_row: int) -> Tensor:
    count, n, k = weight.values.shape
    out = x.values.new_empty(groups.total, n, dtype=torch.bfloat16)
    rows, columns, stages = Tiling.choose(groups.total / count, n * min(count, groups.total))
    most_tiles = min(groups.total, groups.total // rows + count)
    # Finding its rows takes a program as long as a short product does, so let it compute several from them.
    span = columns * (4 if k <= 512 and n % (4 * columns) == 0 and most_tiles > 256 else 1)
    _grouped_product[(most_tiles * triton.cdiv(n, span),)](
        *x,
        *weight,
        out,
        groups.pairs,
        groups.counts,
        groups.pairs.shape[1],
        count,
        triton.next_power_of_2(count),
        pairs_per_row,
        n,
        k,
        rows,
        columns,
        span,
        num_stages=stages,
    )
    return out


@jit("total", "tokens")
def _list_pairs(
    chosen: tl.tensor, pairs: tl.tensor, counts: tl.tensor, total: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Every expert reads all the choices. They sit in L2, and this needs neither atomics nor a cleared counter.
    expert = tl.program_id(0)
    count = 0
    for first in range(0, total, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(chosen + pair, mask=pair < total, other=-1) == expert).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(mine, 0) - 1, pair, mask=mine > 0)
        count += tl.sum(mine, 0)
    tl.store(counts + expert, count)


@jit("tokens")
def _grouped_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    # Neighbouring programs share rows, and neighbouring tiles an expert, so both are read from L2.
    tile, first = tl.program_id(0) // tl.cdiv(N, SPAN), tl.program_id(0) % tl.cdiv(N, SPAN) * SPAN
    everyone = tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(counts + everyone, mask=everyone < EXPERTS, other=0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    rank = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    live = rank < tl.load(counts + expert)
    pair = tl.load(pairs + expert * tokens + rank, mask=live, other=0)
    source = pair // PAIRS_PER_ROW
    for offset in range(0, SPAN, COLUMNS):
        multiply_tile(x, x_scales, source, w, w_scales, expert, first + offset, out, pair, live, N, K, COLUMNS)


@jit()
def _combine(
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        result = tl.load(results + pair * HIDDEN + column, mask=column < HIDDEN).to(tl.float32)
        total += tl.where(tl.load(chosen + pair) >= 0, result * tl.load(weights + pair), 0.0)
    tl.store(out + token * HIDDEN + column, total, mask=column < HIDDEN)
