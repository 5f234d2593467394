import pytest
import torch

from pronk_kernels.attention import indexer
from pronk_kernels.attention.indexer import select_pools
from pronk_kernels.layout import Span
from tests.kernels.cases import DECODES, DEVICE, LONG, POOL, RAGGED, make_layout, randn, real


def small_integers(*shape):
    """Sums of their products are exact in any order, so scores tie often, and alike in kernel and reference."""
    return torch.randint(-3, 4, shape, device=DEVICE).bfloat16()


@pytest.mark.parametrize(
    ("spans", "heads", "dim", "budget"),
    [
        (RAGGED, 4, 16, 8),
        ([Span(1, 9001, 2)], 32, 32, 512),
        ([Span(1, 601, 1), Span(2, 40, 1)], 32, 16, 8),
        real([Span(1, 70_000, 37), Span(2, 16_380, 20)], 32, 128, 512),
        real(LONG, 32, 128, 512),
        real(DECODES, 32, 128, 512),
        real([Span(1, 1_000_000, 3)], 32, 128, 512),
    ],
)
def test_select_pools(spans, heads, dim, budget, monkeypatch):
    layout, pages = make_layout(spans)
    tokens = len(layout.positions)
    each = layout.max_length // POOL + indexer.sieved(budget)
    monkeypatch.setattr(indexer, "SCRATCH", tokens // 2 * each)  # so it takes several slabs
    q, weights = small_integers(tokens, heads, dim), small_integers(tokens, 64)[:, :heads]
    cache = small_integers(pages, 128 // POOL, dim)
    cache[:, ::3] = cache[:, :1].clone()
    cache[0] = torch.nan

    got = select_pools.kernel(q, weights, cache, budget, layout)
    want = select_pools.reference(q, weights, cache, budget, layout)

    live = int(layout.starts[-1])
    assert torch.equal(got[:live], want[:live])


@pytest.mark.parametrize(("length", "budget"), [(300, 4), real(300_000, 512)])
@pytest.mark.parametrize("pattern", ["distinct", "equal", "rising", "periodic", "nan"])
def test_any_order_of_scores_gives_the_exact_top(pattern, length, budget):
    """Equal and periodic scores defeat the sieve."""
    layout, pages = make_layout([Span(1, length, 1)], padding=0)
    count = (pages - 1) * 128 // POOL
    place = torch.arange(count, device=DEVICE)
    wanted = {
        "distinct": torch.randperm(count, device=DEVICE),
        "rising": place,
        "periodic": (place % (8 * budget) < 3 * budget // 4) * (1 + place),
    }.get(pattern, place * 0)
    cache = torch.zeros(pages, 128 // POOL, 16, device=DEVICE)
    digits = torch.stack([wanted >> shift & 255 for shift in (0, 8, 16)], 1)
    cache[layout.pages(layout.spans[0]), :, :3] = digits.view(pages - 1, -1, 3).float()
    q, weights = torch.zeros(1, 16, 16, device=DEVICE), torch.ones(1, 16, device=DEVICE)
    q[:, 0, :3] = torch.tensor([1, 256, 65536])
    weights[:, 0] = torch.nan if pattern == "nan" else 1
    inputs = q.bfloat16(), weights.bfloat16(), cache.bfloat16(), budget, layout

    assert torch.equal(select_pools.kernel(*inputs), select_pools.reference(*inputs))


def test_a_share_of_the_tokens_chooses_as_the_whole_batch_does():
    layout, pages = make_layout(RAGGED, padding=0)
    tokens = len(layout.positions)
    q, weights, cache = small_integers(tokens, 4, 16), small_integers(tokens, 4), small_integers(pages, 32, 16)
    whole = select_pools.reference(q, weights, cache, 8, layout)

    for select in select_pools.kernel, select_pools.reference:
        assert torch.equal(select(q[5:17], weights[5:17], cache, 8, layout, 5), whole[5:17])


def test_nothing_is_scored_while_all_tokens_fit_the_budget(monkeypatch):
    layout, pages = make_layout([Span(1, 0, 35), Span(2, 20, 3)], padding=0)
    inputs = randn(38, 4, 16), randn(38, 4), randn(pages, 32, 16), 8, layout
    monkeypatch.delattr(indexer, "_score")

    assert torch.equal(select_pools.kernel(*inputs), select_pools.reference(*inputs))
