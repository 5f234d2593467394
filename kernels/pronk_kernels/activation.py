"""The gated activation between an MLP's two products."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import BLOCK, GROUPS, Matrix, empty_activations, quantize_reference, store_fp8
from pronk_kernels.op import jit, op


def swiglu_reference(gate_up: Tensor, limit: float | None, fp8: bool = False) -> Matrix:
    gate, up = gate_up.float().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    out = F.silu(gate).mul_(up)
    return quantize_reference(out) if fp8 else Matrix(out.to(gate_up.dtype))


@op(reference=swiglu_reference)
def swiglu(gate_up: Tensor, limit: float | None, fp8: bool = False) -> Matrix:
    """SwiGLU with the gate capped at `limit` and the up half clamped to +-`limit`.

    gate_up: [rows, 2 * width], contiguous, gate first. Returns [rows, width], quantised if `fp8`.
    """
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = empty_activations(gate_up, width, fp8)
    _swiglu[(triton.cdiv(rows * triton.cdiv(width, BLOCK), GROUPS),)](gate_up, *out, rows, limit, width, GROUPS)
    return out


@jit("rows")
def _swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    ROW_GROUPS: tl.constexpr = (WIDTH + 127) // 128
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    row = (group // ROW_GROUPS)[:, None]
    column = (group % ROW_GROUPS * 128)[:, None] + tl.arange(0, 128)
    live = (row < rows) & (column < WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask=live, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, mask=live, other=0.0).to(tl.float32)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
    y = gate * tl.sigmoid(gate) * up
    if scales is None:
        tl.store(out + row * WIDTH + column, y, mask=live)
    else:
        store_fp8(y, out, scales, group, group < rows * ROW_GROUPS)
