"""A small product for each head, between two kernels that it must not keep from overlapping."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import jit, op

MOST_ROWS = 256  # beyond which cuBLAS is faster
HELD = 16_384  # weights in one program


def by_head_reference(x: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(torch.einsum("thk,hnk->thn", x.to(out.dtype), weight.to(out.dtype)))


@op(reference=by_head_reference)
def by_head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Writes x [tokens, heads, K] @ weight [heads, N, K]^T to `out` [tokens, heads, N].

    Any strides will do, but rows of `x` and `out` are contiguous. Up to MOST_ROWS, `out` may be float32.
    Weights load while earlier kernels still run, and the next kernel may start as early as this one.
    """
    (tokens, heads, k), n = x.shape, weight.shape[1]
    if tokens > MOST_ROWS:
        torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
        return
    depth, rows = max(16, triton.next_power_of_2(k)), 16 if tokens <= 64 else 64
    columns = max(16, min(64, HELD // depth))
    _by_head[(triton.cdiv(n, columns), heads, triton.cdiv(tokens, rows))](
        *(x, weight, out, tokens, *x.stride()[:2], *out.stride()[:2], *weight.stride(), n, k, rows, columns, depth),
        launch_pdl=True,
    )


@jit("tokens")
def _by_head(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_token_stride: tl.tensor,
    x_head_stride: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tl.extra.cuda.gdc_launch_dependents()
    column, head = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.program_id(1)
    token, channel = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    place = weight + head * HEAD_STRIDE + column * N_STRIDE + channel * K_STRIDE
    weights = tl.load(place, (column < N) & (channel < K), 0.0)
    tl.extra.cuda.gdc_wait()
    rows = tl.load(x + head * x_head_stride + token * x_token_stride + channel, (token < tokens) & (channel < K), 0.0)
    target = out + head * out_head_stride + token * out_token_stride + column.T
    tl.store(target, tl.dot(weights, rows.T).T, (token < tokens) & (column.T < N))
