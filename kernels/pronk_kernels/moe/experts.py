"""The expert MLPs as two grouped products."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.activation import Swiglu, activate, swiglu_reference
from pronk_kernels.gemm.dense import plain_linear_reference
from pronk_kernels.gemm.fp8 import Matrix, dequantize, empty_activations, quantize, quantize_reference
from pronk_kernels.gemm.pipeline.launch import Gate, Groups, multiply
from pronk_kernels.gemm.tiling import tile_experts, tile_fp4_experts
from pronk_kernels.moe.grouping import group
from pronk_kernels.moe.routing import Routes
from pronk_kernels.op import follow, jit, multiprocessors, op


def experts_reference(
    x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix, form: Swiglu, scales: Tensor | None = None
) -> Tensor:
    out_dtype = x.dtype if scales is None else torch.bfloat16

    def product(rows: Matrix, weight: Matrix, expert: int) -> Tensor:
        own = Matrix(weight.values[expert], None if weight.scales is None else weight.scales[expert])
        if not weight.block_fp8:
            dtype = torch.float32 if down.block_fp8 else out_dtype  # what is quantised next is not rounded first
            return plain_linear_reference(rows.values.to(dtype), (dequantize(own) if own.mx else own.values).to(dtype))
        rounded = dequantize(quantize_reference(rows.values) if rows.scales is None else rows, block_rows=1)
        return F.linear(rounded, dequantize(own))

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(routes.experts.flatten().tolist()) - {-1}):
        tokens, choices = torch.where(routes.experts == expert)
        rows = Matrix(x[tokens], None if scales is None else scales[tokens])
        hidden = swiglu_reference(product(rows, gate_up, expert), form)
        out.index_add_(0, tokens, product(hidden, down, expert) * routes.weights[tokens, choices, None])
    return out.to(out_dtype)


@op(reference=experts_reference)
def experts(
    x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix, form: Swiglu, scales: Tensor | None = None
) -> Tensor:
    """The weighted sum of each token's experts, in the same order on every run. Padding tokens get zeros.

    x: [tokens, hidden]. routes: contiguous. gate_up: [experts, 2 * width, hidden], gate rows first.
    down: [experts, hidden, width]. Each is block FP8, or bf16 with sides that are multiples of 8; or both are MXFP8,
    or both FP4. For a block FP8 or FP4 `gate_up`, x may be FP8 codes already, with contiguous `scales`
    [tokens, hidden / 128].
    """
    (count, hidden, _), width, (tokens, choices) = down.values.shape, down.k, routes.experts.shape
    pairs, fp8, rows = tokens * choices, gate_up.block_fp8, Matrix(x, scales)
    if scales is not None and not (fp8 and scales.is_contiguous()):
        raise ValueError("quantised x needs block FP8 weights and row-major scales")
    if gate_up.fp4 != down.fp4:
        raise ValueError("an expert's matrices must both be FP4, or neither")
    quantizing = fp8 and scales is None
    out = x.new_empty(x.shape, dtype=x.dtype if scales is None else torch.bfloat16)
    if not tokens:
        return out
    k_bytes = hidden * gate_up.values.element_size(), width * down.values.element_size()
    if down.fp4:
        first, second, sort = tile_fp4_experts(pairs, count, (hidden, width))
    else:
        first, second, sort = tile_experts(pairs, count, width, k_bytes, multiprocessors(x.device), down.mx)
    if sort:
        rows, groups, places, tickets = group(rows, routes.experts, count, first, quantizing)
    else:
        rows, groups = quantize.kernel(x) if quantizing else rows, Groups(routes.experts)

    # The routing weights go in between the products, where there are fewest values to scale.
    inner_rows = pairs if first.swapped else len(groups.experts) * first.rows
    inner = empty_activations(out, inner_rows, width, down.block_fp8)
    if first.swapped:
        # Narrow tiles spread few experts over all SMs, but none holds the 128 columns that share an FP8 scale.
        parts = x.new_empty(first.splits, pairs, 2 * width, dtype=torch.float32)
        multiply(rows, gate_up, Matrix(parts), first, groups, pairs_per_row=choices, early=quantizing and not sort)
        activate(parts, form, routes.weights, inner)
    else:
        gate = Gate(form, routes.weights)
        multiply(rows, gate_up, inner, first, groups, pairs_per_row=choices, gate=gate, ticket=tickets[0], early=False)

    # With one choice, as on a rank that was sent rows for its own experts, there is nothing to sum.
    results = out if choices == 1 else out.new_empty(inner_rows, hidden)
    if second.swapped:
        multiply(inner, down, Matrix(results), second, groups, pairs_per_row=1)
    else:
        multiply(inner, down, Matrix(results), second, groups, scatter=choices == 1, ticket=tickets[1])
    if choices == 1:
        _clear_padding[(triton.cdiv(tokens, 128),)](routes.experts, out, tokens, hidden, 128, launch_pdl=True)
    else:
        _combine[(tokens, triton.cdiv(hidden, 1024))](
            results, None if first.swapped else places, routes.experts, out, hidden, choices, 1024, launch_pdl=True
        )
    return out


@jit()
def _combine(
    results: tl.tensor,
    places: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums each token's results. A pair's is in the row that `places` names, or without those in its own."""
    follow()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        live = tl.load(chosen + pair) >= 0
        if places is None:  # load without waiting to learn whether the pair is padding
            result = tl.where(live, tl.load(results + pair * HIDDEN + column, mask=column < HIDDEN), 0.0)
        else:
            place = tl.load(places + pair).to(tl.int64)
            result = tl.load(results + place * HIDDEN + column, mask=live & (column < HIDDEN), other=0.0)
        total += result.to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, mask=column < HIDDEN)


@jit("tokens")
def _clear_padding(
    chosen: tl.tensor, out: tl.tensor, tokens: tl.tensor, HIDDEN: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    follow()
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    padding = tl.load(chosen + token, mask=token < tokens, other=0) < 0
    if tl.max(padding.to(tl.int32), 0) > 0:
        for first in range(0, HIDDEN, 64):
            column = first + tl.arange(0, 64)
            tl.store(out + token[:, None] * HIDDEN + column, 0.0, mask=padding[:, None] & (column < HIDDEN))
