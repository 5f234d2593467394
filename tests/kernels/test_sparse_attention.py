from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from pronk_kernels.attention import masked
from pronk_kernels.attention import sparse_mla as mla
from pronk_kernels.attention.gathered import sparse_attention
from pronk_kernels.attention.indexer import select_pools
from pronk_kernels.attention.latents import latents_at, store_latents
from pronk_kernels.attention.sparse_mla import Run, attend_pools, masked_runs, masking_wins, sparse_mla
from pronk_kernels.gemm.fp8 import FP8, Matrix
from pronk_kernels.layout import Span
from tests.kernels.cases import DECODES, DEVICE, LONG, POOL, RAGGED, error, make_layout, randn, real

DRAFTS = [Span(slot, 2040 + 3 * slot, 4) for slot in range(1, 6)]


def empty_cache(pages, fp8, dim=512):
    values = torch.full((pages, 128, dim), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    return Matrix(values.to(FP8), values[..., 0].float()) if fp8 else Matrix(values)


def fill(spans, fp8, budget=512, pool=POOL, dim=512, first_page=1):
    """A layout, a cache whose unused rows are NaN, and a random selection."""
    layout, pages = make_layout(spans, first_page=first_page)
    whole, _ = make_layout([Span(span.slot, 0, span.start + span.count) for span in spans], first_page=first_page)
    cache = empty_cache(pages, fp8, dim)
    store_latents(randn(len(whole.rows), dim) * randn(len(whole.rows), 1).clamp(0.5, 1.5), cache, whole)
    tokens = len(layout.positions)
    pools = select_pools(randn(tokens, 16, 16), randn(tokens, 16), randn(pages, 128 // pool, 16), budget, layout)
    return layout, cache, pools


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spans", "heads", "fp8", "pool"),
    [
        *((spans, heads, False, POOL) for spans in (LONG, DECODES) for heads in (8, 16, 32, 64)),
        *((spans, heads, True, POOL) for spans in (LONG, DECODES) for heads in (8, 16, 64)),
        *((spans, 16, fp8, POOL) for spans in (DECODES[-1:], DRAFTS, RAGGED) for fp8 in (False, True)),
        (DRAFTS, 3, False, 2),
        (DRAFTS, 128, False, 16),
    ],
)
def test_attend_pools(spans, heads, fp8, pool):
    layout, cache, pools = fill(spans, fp8, 2048 // pool, pool)
    live = int(layout.starts[-1])
    inputs = randn(len(pools), heads, 512), cache, pools, layout.positions, pool, 1 / 16

    got, want = attend_pools.kernel(*inputs), attend_pools.reference(*inputs)

    assert max(map(error, got[:live], want[:live])) < 5e-3
    assert torch.equal(got[:live], attend_pools.kernel(*inputs)[:live])


@pytest.mark.parametrize(
    ("tokens", "heads", "width"), [(6, 3, 70), real(5, 16, 300), *(real(400, heads, 2176) for heads in (8, 64))]
)
@pytest.mark.parametrize("limited", [False, True])
def test_sparse_attention_is_torchs_under_a_mask(tokens, heads, width, limited):
    q, rows = randn(tokens, heads, 512), randn(3000, 512)
    indices = torch.rand(tokens, 2999, device=DEVICE).topk(width).indices.int() + 1
    indices[::2][torch.rand(indices[::2].shape, device=DEVICE) < 0.3] = -1
    indices[0], indices[1, :66], rows[0] = -1, -1, torch.nan
    lengths = torch.randint(width + 1, (tokens,), dtype=torch.int32, device=DEVICE)
    lengths[1:5] = torch.tensor([width, 0, width + 9, 1])
    listed = (indices >= 0) & ((torch.arange(width, device=DEVICE) < lengths[:, None]) | (not limited))
    mask = torch.zeros(tokens, 3000, dtype=torch.bool, device=DEVICE).scatter_(1, (indices * listed).long(), True)
    keys = rows[None, 1:].float()

    got = sparse_attention(q, rows, indices, 1 / 16, lengths if limited else None)

    want = F.scaled_dot_product_attention(q.float().transpose(0, 1), keys, keys, mask[:, 1:], scale=1 / 16)
    some = listed.any(1)
    assert max(map(error, got[some], want.transpose(0, 1)[some])) < 5e-3
    assert not got[~some].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": randn(2, 8, 576)}, "q must be"),
        ({"rows": randn(9, 1024)[:, :512]}, "rows must be contiguous"),
        ({"indices": torch.zeros(2, 4, dtype=torch.int64, device=DEVICE)}, "indices must be contiguous torch.int32"),
        ({"lengths": torch.zeros(3, dtype=torch.int32, device=DEVICE)}, "each of the 2 tokens"),
        ({"scale": 0.0}, "scale must be positive"),
    ],
)
def test_sparse_attention_names_what_it_refuses(change, message):
    indices = torch.zeros(2, 4, dtype=torch.int32, device=DEVICE)
    inputs = {"q": randn(2, 8, 512), "rows": randn(9, 512), "indices": indices, "scale": 0.1} | change

    with pytest.raises(ValueError, match=message):
        sparse_attention(**inputs)


def masked_attention_in_torch(q, kv, masks, scale, out):
    """Gluon has no interpreter. This sees the same bits, of the listed tiles alone."""
    wanted = torch.zeros(*masks.bits.shape, 64, dtype=torch.bool)
    for block, (count, *tiles) in enumerate(masks.tiles.tolist()):
        rows, listed = slice(128 * block, 128 * block + 128), tiles[:count]
        assert all(masks.bits[rows, tile].any() for tile in listed)
        assert tiles[count] == 0
        wanted[rows, listed] = masks.bits[rows, listed, None] >> torch.arange(64) & 1 != 0
    keys, values = kv.float().transpose(0, 1).chunk(2, 2)
    mask = wanted.flatten(1)[: len(q), : len(kv)]
    out.transpose(0, 1).copy_(
        F.scaled_dot_product_attention(q.float().transpose(0, 1), keys, values, mask, scale=scale)
    )


@pytest.mark.parametrize(
    ("spans", "heads", "fp8", "budget", "pool", "limits"),
    [
        ([Span(1, 9, 1), Span(2, 0, 45), Span(3, 191, 140), Span(4, 70, 3)], 1, False, 8, POOL, (325, 20)),
        ([Span(1, 600, 21)], 2, True, 1, 16, (2000, 20)),
        real([Span(1, 9, 1), Span(2, 0, 2700), Span(3, 5001, 1100), Span(4, 70, 3)], 16, False, 512, POOL, None),
        real([Span(1, 0, 16_001)], 16, False, 512, POOL, None),
        real([Span(1, 3000, 1500)], 8, True, 512, POOL, None),
        real([Span(1, 9000, 130), Span(2, 0, 21)], 2, False, 1, 2, (40_000, 20)),  # most tiles are empty
    ],
)
def test_sparse_mla(spans, heads, fp8, budget, pool, limits, monkeypatch):
    if limits:
        for name, value in zip(("CROSSOVER", "FEWEST_MASKED", "EXPANDING"), (*limits, 0), strict=True):
            monkeypatch.setattr(mla, name, value)
    if DEVICE == "cpu":
        monkeypatch.setattr(masked, "masked_attention", masked_attention_in_torch)
    layout, cache, pools = fill(spans, fp8, budget, pool)
    q, up, live = randn(len(pools), heads, 256), randn(heads, 512, 512, std=512**-0.5), int(layout.starts[-1])
    q[live:] = torch.nan
    *others, last = spans  # whose count takes in the padding, as in a graph
    layout = replace(layout, known=(*others, last._replace(count=last.count + len(q) - live)))

    got = sparse_mla.kernel(q, up, cache, pools, pool, layout, 1 / 16)

    assert list(masked_runs(layout, heads))
    for token in range(0, live, 1 + live // 700):
        rows = (pools[token][pools[token] >= 0, None] * pool + torch.arange(pool, device=DEVICE)).flatten()
        rows = rows[: len(rows) - -(int(layout.positions[token]) + 1) % pool]
        keys, values = (latents_at(cache, rows) @ up.float().mT).chunk(2, 2)
        assert error(got[token], F.scaled_dot_product_attention(q[token, :, None].float(), keys, values)[:, 0]) < 1e-2
    assert got[:live].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_cache_may_hold_more_than_two_billion_values(fp8):
    layout, cache, pools = fill([Span(1, 0, 1100), Span(2, 3000, 1)], fp8, first_page=2**31 // (128 * 512) + 1)
    inputs = randn(len(pools), 16, 256), randn(16, 512, 512, std=512**-0.5), cache, pools, POOL, layout, 1 / 16
    q, (key_up, value_up) = inputs[0][:1101], inputs[1].float().chunk(2, 1)

    got = sparse_mla.kernel(*inputs)

    absorbed = torch.einsum("thk,hkd->thd", q.float(), key_up)
    want = attend_pools.reference(absorbed, cache, pools, layout.positions[:1101], POOL, 1 / 16)
    assert max(map(error, got[:1101], torch.einsum("thd,hvd->thv", want, value_up))) < 1e-2


@pytest.mark.parametrize(
    ("spans", "runs", "wins"),
    [
        ([Span(1, 0, 4096)], [Run(slice(0, 4096), 0, 0)], True),
        ([Span(1, 0, 16_384)], [Run(slice(0, 14_336), 0, 0)], False),
        ([Span(1, 90, 1), Span(2, 512, 3000)], [Run(slice(1, 3001), 1, 512)], True),
        ([Span(1, 12_288, 1024)], [], False),
        ([Span(1, 122_880, 8192)], [], False),
        ([Span(slot, 0, 500) for slot in range(1, 9)], [], False),
    ],
)
def test_masking_serves_long_runs_of_early_tokens(spans, runs, wins):
    layout, _ = make_layout(spans, padding=0)

    assert list(masked_runs(layout, 16)) == runs
    assert masking_wins(layout, 16, fp8=False) == wins
