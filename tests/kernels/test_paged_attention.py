import math

import pytest
import torch

from pronk_kernels.attention.merge import merge_splits
from pronk_kernels.attention.paged import paged_attention, store_kv
from pronk_kernels.layout import Span
from tests.kernels.cases import DEVICE, error, make_layout, randn, real

# (start, count) for each sequence
MIXED = [(0, 5), (130, 1), (100, 70), (0, 1), (63, 2)]
DECODE = [(0, 1), (63, 1), (64, 1), (300, 1)]
LONG_MIXED = [(0, 2048), (5000, 1), (3001, 777), (0, 1), (127, 2), (128, 128), (8191, 1)]
LONG_DECODE = [(20000, 1), *((37 * i, 1) for i in range(63))]


def make_case(batch, heads, kv_heads, dim, page_size=128):
    """Queries, a cache that is NaN wherever it holds no token, their layout, and each sequence's keys and values."""
    spans = [Span(len(batch) - i, start, count) for i, (start, count) in enumerate(batch)]
    layout, pages = make_layout(spans, page_size)
    cache = torch.full((pages, page_size, 2 * kv_heads, dim), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    histories = [randn(span.start + span.count, 2 * kv_heads, dim) for span in spans]
    for span, history in zip(spans, histories, strict=True):
        positions = torch.arange(len(history), device=DEVICE)
        cache[layout.pages(span)[positions // page_size], positions % page_size] = history
    q = randn(len(layout.rows), heads + 2 * kv_heads, dim, std=2.0)[:, :heads]
    q[sum(span.count for span in spans) :] = torch.nan
    return q, cache, layout, histories


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "dim"),
    [
        (MIXED, 6, 2, 16),
        (MIXED, 1, 1, 40),
        (DECODE, 18, 1, 8),
        *(
            real(batch, *sizes)
            for batch in (MIXED, LONG_MIXED, LONG_DECODE, [(4000, 1)])
            for sizes in ((9, 3, 64), (16, 8, 64), (32, 8, 128), (20, 1, 80), (8, 2, 256))
        ),
    ],
)
def test_kernel_matches_reference(batch, heads, kv_heads, dim):
    q, cache, layout, _ = make_case(batch, heads, kv_heads, dim)

    got = paged_attention.kernel(q, cache, layout, dim**-0.5)
    want = paged_attention.reference(q.float(), cache.float(), layout, dim**-0.5)

    for tokens, _ in layout.sequences():
        assert error(got[tokens], want[tokens]) < 5e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("batch", [MIXED, DECODE, [(3000, 1), *((600 + i, 1) for i in range(12)), (2, 1)]])
def test_reference_matches_dense_attention(batch, dtype, tolerance):
    q, cache, layout, histories = make_case(batch, 9, 3, 16, page_size=16)

    got = paged_attention.reference(q.to(dtype), cache.to(dtype), layout, 0.2)

    for (tokens, _), history in zip(layout.sequences(), histories, strict=True):
        k, v = history.double().repeat_interleave(3, 1).chunk(2, 1)
        future = torch.arange(len(history), device=DEVICE) > layout.positions[tokens, None]
        scores = torch.einsum("qhd,khd->hqk", q[tokens].double(), k).masked_fill(future, -torch.inf)
        assert error(got[tokens], torch.einsum("hqk,khd->qhd", (scores * 0.2).softmax(-1), v)) < tolerance


@pytest.mark.parametrize(
    ("batch", "kv_heads", "dim"),
    [([(126, 4), (7, 1)], 3, 8), (DECODE, 5, 128), real(LONG_MIXED, 3, 64), real(LONG_MIXED, 8, 128)],
)
@pytest.mark.parametrize("run", [store_kv.kernel, store_kv.reference], ids=["kernel", "reference"])
def test_store_kv_fills_the_batch_rows_and_no_others(run, batch, kv_heads, dim):
    _, want, layout, _ = make_case(batch, kv_heads, kv_heads, dim)
    kv = randn(len(layout.rows), 3 * kv_heads, dim)[:, kv_heads:]
    kv.copy_(want.flatten(0, 1)[layout.rows])
    cache = want.clone()
    cache.flatten(0, 1)[layout.rows] = 0

    run(kv, cache, layout)

    torch.testing.assert_close(cache, want, rtol=0, atol=0, equal_nan=True)


def make_splits(rows, splits, heads, dim):
    """Partial results, some of them empty, and their merge. The last row is all empty."""
    partial, lse = randn(rows, splits, heads, dim, dtype=torch.float32), randn(rows, splits, heads).float() * 3 - 200
    lse[:, 1::3] = lse[0, :-1] = lse[-1] = -torch.inf
    want = ((lse.double() * math.log(2)).softmax(1).nan_to_num()[..., None] * partial).sum(1)
    partial[lse.isinf()] = torch.nan
    return partial, lse, want


@pytest.mark.parametrize("sizes", [(2, 1, 2, 24), (3, 19, 2, 160), real((64, 33, 16, 512))])
def test_merge_splits(sizes):
    partial, lse, want = make_splits(*sizes)
    out = randn(*want.shape)

    merge_splits(partial, lse, out)

    assert error(out, want) < 4e-3


def test_merge_splits_writes_only_lone_tokens():
    partial, lse, merged = make_splits(4, 3, 2, 16)
    out = randn(6, 2, 16)
    want = out.double()
    want[0], want[4] = merged[0], merged[2]

    merge_splits(partial, lse, out, torch.tensor([0, 1, 4, 5, 5], dtype=torch.int32, device=DEVICE))

    assert error(out, want) < 4e-3
