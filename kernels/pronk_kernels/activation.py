"""The gated activation between an MLP's two products."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import BLOCK, GROUPS, Matrix, empty_activations, quantize_reference, store_fp8
from pronk_kernels.op import jit, op


class Swiglu(NamedTuple):
    """gate x sigmoid(`alpha` x gate) x (up + `shift`), with the gate capped at `limit` and up clamped to +-`limit`."""

    limit: float | None = None
    alpha: float = 1.0
    shift: float = 0.0


def swiglu_reference(gate_up: Tensor, form: Swiglu, fp8: bool = False) -> Matrix:
    limit, alpha, shift = form
    gate, up = gate_up.float().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    out = (gate * alpha).sigmoid_().mul_(gate).mul_(up + shift)
    return quantize_reference(out) if fp8 else Matrix(out.to(gate_up.dtype))


@op(reference=swiglu_reference)
def swiglu(gate_up: Tensor, form: Swiglu, fp8: bool = False) -> Matrix:
    """gate_up: [rows, 2 * width], contiguous, gate first. Returns [rows, width], quantised if `fp8`."""
    out = empty_activations(gate_up, gate_up.shape[0], gate_up.shape[1] // 2, fp8)
    activate(gate_up[None], form, None, out)
    return out


def activate(parts: Tensor, form: Swiglu, weights: Tensor | None, out: Matrix) -> None:
    """Writes the SwiGLU of the sum of `parts` [splits, rows, 2 * width] to `out`, each row times its weight."""
    rows, width = out.values.shape
    grid = (triton.cdiv(rows * triton.cdiv(width, BLOCK), GROUPS),)
    _swiglu[grid](parts, weights, *out, rows, *form, len(parts), width, GROUPS, launch_pdl=True)


@jit("rows")
def _swiglu(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    # Before the wait, so that the second product loads weights while the first still runs.
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    # Programs take groups, not rows, so that a narrow row leaves no thread idle.
    ROW_GROUPS: tl.constexpr = (WIDTH + 127) // 128
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    row = group // ROW_GROUPS
    column = (group % ROW_GROUPS * 128)[:, None] + tl.arange(0, 128)
    live = (row < rows)[:, None] & (column < WIDTH)
    weight = tl.full((GROUPS,), 1.0, tl.float32) if weights is None else tl.load(weights + row, mask=row < rows)
    gate, up = tl.zeros((GROUPS, 128), tl.float32), tl.zeros((GROUPS, 128), tl.float32)
    for split in tl.static_range(SPLITS):
        place = parts + (row + split * rows)[:, None] * 2 * WIDTH + column
        gate += tl.load(place, mask=live, other=0.0).to(tl.float32)
        up += tl.load(place + WIDTH, mask=live, other=0.0).to(tl.float32)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
    y = gate * tl.sigmoid(gate * ALPHA) * (up + SHIFT if SHIFT != 0 else up)
    if scales is None:
        tl.store(out + row[:, None] * WIDTH + column, y * weight[:, None], mask=live)
    else:
        store_fp8(y, weight, out, group, scales + group % ROW_GROUPS * rows + row, row < rows)
