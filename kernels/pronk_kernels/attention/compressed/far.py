"""The part of the softmax that lies in the entries."""

import math

import torch
from torch import Tensor

from pronk_kernels.attention.compressed.entries import entries_at
from pronk_kernels.attention.gathered.launch import Listing, Splits, gather_splits
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.layout import Layout
from pronk_kernels.op import op


def attend_entries_reference(
    q: Tensor, cache: Matrix, chosen: Tensor | None, run: int, layout: Layout, scale: float
) -> Splits:
    out, log_masses = torch.zeros_like(q), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    for tokens, span in layout.sequences():
        last = torch.arange(span.start + span.count, device=q.device)[run - 1 :: run]
        rows = layout.pages(span)[last // layout.page_size] * cache.values.shape[1] + last % layout.page_size // run
        seen = last <= layout.positions[tokens, None]
        if chosen is not None:
            seen &= torch.stack([torch.isin(rows, own) for own in chosen[tokens]])
        entries = entries_at(cache, rows, q.shape[2])
        scores = (q[tokens].float() @ entries.T * scale).masked_fill(~seen[:, None], -torch.inf)
        out[tokens], log_masses[tokens] = scores.softmax(2).nan_to_num() @ entries, scores.logsumexp(2) / math.log(2)
    return Splits(out[:, None], log_masses[:, None])


@op(reference=attend_entries_reference)
def attend_entries(q: Tensor, cache: Matrix, chosen: Tensor | None, run: int, layout: Layout, scale: float) -> Splits:
    """Attention of each token over the complete entries that it has `chosen`, by `select_pools`, or else over all.

    q: [tokens, heads, 512], contiguous, with heads in eights. For all entries, a page must hold exactly one.
    """
    assert chosen is not None or run == layout.page_size
    indices, owners = (layout.page_table, layout.token_slots) if chosen is None else (chosen, None)
    return gather_splits(q, cache, Listing(indices, layout.positions, run=run, owners=owners), scale)
