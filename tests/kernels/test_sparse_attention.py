import pytest
import torch

from pronk_kernels.attention import indexer
from pronk_kernels.attention.indexer import select_pools
from pronk_kernels.attention.pooling import Pooling, pool_keys
from pronk_kernels.attention.sparse_mla import sparse_mla, store_latents
from pronk_kernels.layout import Span
from tests.kernels.cases import DEVICE, error, make_layout, randn, real

POOL = 4
RAGGED = [Span(2, 0, 3), Span(1, 29, 11), Span(4, 130, 1), Span(3, 255, 1), Span(5, 301, 6)]
LONG = [Span(1, 1990, 700), Span(2, 13001, 311), Span(3, 5, 1)]
DECODES = [Span(slot, 1500 + 37 * slot, 1) for slot in range(1, 65)]


def small_integers(*shape):
    """Sums of their products are exact in any order, so scores tie often, and alike in kernel and reference."""
    return torch.randint(-3, 4, shape, device=DEVICE).bfloat16()


@pytest.mark.parametrize(("spans", "dim"), [(RAGGED, 32), real(LONG, 128), real(DECODES, 128)])
def test_pool_keys(spans, dim):
    layout, pages = make_layout(spans)
    x = randn(len(layout.positions), 2 * dim + 64)[:, : 2 * dim]
    pooling = Pooling(randn(dim), randn(dim), randn(POOL, dim), 1e-6)
    tails, cache = randn(len(spans) + 1, 2, POOL, 2 * dim)[:, 0], randn(pages, 128 // POOL, dim, std=0.01)
    want_tails, want_cache = tails.clone(), cache.clone()

    pool_keys.kernel(x, pooling, tails, cache, layout)
    pool_keys.reference(x, pooling, want_tails, want_cache, layout)

    assert error(cache, want_cache) < 2e-3
    assert torch.equal(tails[1:], want_tails[1:])


@pytest.mark.parametrize(
    ("spans", "heads", "dim", "budget"),
    [
        (RAGGED, 4, 16, 8),
        ([Span(1, 9001, 2)], 32, 32, 512),
        real(LONG, 32, 128, 512),
        real(DECODES, 32, 128, 512),
        real([Span(1, 1_000_000, 3)], 32, 128, 512),
    ],
)
def test_select_pools(spans, heads, dim, budget, monkeypatch):
    layout, pages = make_layout(spans)
    tokens = len(layout.positions)
    monkeypatch.setattr(indexer, "SCRATCH", tokens // 2 * layout.max_length // POOL)  # so it takes several slabs
    q, weights = small_integers(tokens, heads, dim), small_integers(tokens, 64)[:, :heads]
    cache = small_integers(pages, 128 // POOL, dim)
    cache[:, ::3] = cache[:, :1].clone()
    cache[0] = torch.nan

    got = select_pools.kernel(q, weights, cache, budget, layout)
    want = select_pools.reference(q, weights, cache, budget, layout)

    live = int(layout.starts[-1])
    assert torch.equal(got[:live], want[:live])


@pytest.mark.parametrize(
    ("spans", "heads", "dim", "budget"),
    [
        (RAGGED, 3, 64, 8),
        (RAGGED[2:], 20, 64, 40),
        *(real(spans, heads, 512, 512) for spans in (LONG, DECODES, DECODES[-1:]) for heads in (8, 16, 64)),
    ],
)
def test_sparse_mla(spans, heads, dim, budget):
    layout, pages = make_layout(spans)
    tokens, live = len(layout.positions), int(layout.starts[-1])
    cache = randn(pages, 128, dim)
    for span in spans:
        cache[layout.pages(span)[-1], (span.start + span.count - 1) % 128 + 1 :] = torch.nan
    keys = randn(pages, 128 // POOL, 16)
    pools = select_pools.kernel(randn(tokens, 16, 16), randn(tokens, 16), keys, budget, layout)
    q, latents, want_cache = randn(tokens, heads, dim), randn(tokens, dim), cache.clone()

    store_latents.kernel(latents, cache, layout)
    store_latents.reference(latents, want_cache, layout)
    got = sparse_mla.kernel(q, cache, pools, POOL, layout, 1 / 16)
    want = sparse_mla.reference(q, want_cache, pools, POOL, layout, 1 / 16)

    assert max(map(error, got[:live], want[:live])) < 5e-3
