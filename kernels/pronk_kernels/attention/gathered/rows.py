"""Sparse attention over any rows."""

import torch
from torch import Tensor

from pronk_kernels.attention.gathered.launch import Listing, gather
from pronk_kernels.attention.gathered.work import DIM
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.op import op


def attend_rows_reference(q: Tensor, rows: Tensor, indices: Tensor, scale: float, lengths: Tensor | None) -> Tensor:
    out = torch.empty_like(q)
    for token, listed in enumerate(indices):
        listed = listed if lengths is None else listed[: max(0, int(lengths[token]))]
        chosen = rows[listed[listed >= 0]].float()
        out[token] = (q[token].float() @ chosen.T * scale).softmax(-1) @ chosen
    return out


@op(reference=attend_rows_reference)
def attend_rows(q: Tensor, rows: Tensor, indices: Tensor, scale: float, lengths: Tensor | None) -> Tensor:
    return gather(q, Matrix(rows), Listing(indices, lengths), scale)


def sparse_attention(q: Tensor, rows: Tensor, indices: Tensor, scale: float, lengths: Tensor | None = None) -> Tensor:
    """Attention of each token over the rows that it lists, in any order. A token that lists none gets zeros.

    q: [tokens, heads, 512]. rows: [any, 512]. Both are bf16.
    indices: [tokens, any] int32, each a row's number or -1. lengths: [tokens] int32; entries beyond are ignored.
    All are contiguous. `scale` is positive. Returns [tokens, heads, 512].
    """
    if q.ndim != 3 or (q.shape[2], *rows.shape[1:]) != (DIM, DIM):
        raise ValueError(f"q must be [tokens, heads, {DIM}] and rows [any, {DIM}], not {q.shape} and {rows.shape}")
    if indices.shape[:-1] != (len(q),) or (lengths is not None and lengths.shape != (len(q),)):
        raise ValueError(f"indices need a row, and lengths an entry, for each of the {len(q)} tokens")
    for name, tensor, dtype in zip(
        ("q", "rows", "indices", "lengths"),
        (q, rows, indices, lengths),
        [torch.bfloat16] * 2 + [torch.int32] * 2,
        strict=True,
    ):
        if tensor is not None and (tensor.dtype != dtype or not tensor.is_contiguous()):
            raise ValueError(f"{name} must be contiguous {dtype}, not {tensor.dtype} with strides {tensor.stride()}")
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return attend_rows(q, rows, indices, scale, lengths)
