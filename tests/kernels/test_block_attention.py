import pytest
import torch

from pronk_kernels.attention.blocks import attend, block_attention, by_block, select, select_blocks
from pronk_kernels.attention.heads import prepare_heads
from pronk_kernels.gemm.fp8 import FP8, narrowed
from pronk_kernels.layout import Span
from tests.kernels.cases import DECODES, DEVICE, LONG, RAGGED, error, make_layout, randn, real

BLOCK = 128
CACHES = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
# Drafts and a chunk that each cross into a new block, a sequence with no choice to make, and one that starts a block.
MIXED = [Span(1, 765, 5), Span(2, 620, 37), Span(3, 0, 2), Span(4, 1152, 1)]
DRAFTS = [Span(slot, 2040 + 731 * slot, 4) for slot in range(1, 33)]
CROWD = [Span(slot, 2500 + 11 * slot, 1) for slot in range(1, 301)]


def make_cache(layout, pages, *row, dtype):
    """Random where a sequence has tokens, and NaN elsewhere."""
    cache = torch.full((pages * BLOCK, *row), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    for span in layout.spans:
        rows = (layout.pages(span)[:, None] * BLOCK + torch.arange(BLOCK, device=DEVICE)).flatten()
        cache[rows[: span.start + span.count]] = randn(span.start + span.count, *row)
    return cache.to(dtype).view(pages, BLOCK, *row)


def check_selection(spans, heads, dim, top, dtype):
    layout, pages = make_layout(spans)
    keys = make_cache(layout, pages, dim, dtype=dtype)
    q = randn(len(layout.positions), heads + 1, dim)[:, :heads]
    q[-3:] = torch.nan

    got = select_blocks.kernel(q, keys, layout, BLOCK, top).sort().values
    want = select_blocks.reference(q, keys, layout, BLOCK, top).sort().values

    assert torch.equal(got < 0, want < 0)
    assert torch.equal(got[..., -1], want[..., -1])
    assert ((got.diff() > 0) | (got[..., 1:] < 0)).all()
    for tokens, span in layout.sequences():  # they may differ only where scores are within rounding of each other
        for token, head in (got[tokens] != want[tokens]).any(2).nonzero().tolist():
            scores = layout.cached(keys, span).double() @ narrowed(q[tokens][token, head], dtype).double()
            best = scores[: (span.start + token) // BLOCK * BLOCK].view(-1, BLOCK).amax(1)
            ours, theirs = (best[chosen[tokens][token, head, :-1]].sort().values for chosen in (got, want))
            assert torch.allclose(ours, theirs, rtol=2e-3 if dtype == FP8 else 1e-5)


@pytest.mark.gpu
@CACHES
@pytest.mark.parametrize(
    ("spans", "heads", "dim", "top"),
    [
        (MIXED, 2, 32, 4),
        (RAGGED, 1, 32, 4),
        ([Span(1, 2045, 4), Span(2, 5000, 9)], 1, 128, 16),
        ([Span(1, 2000, 150), Span(2, 3060, 64), Span(3, 4000, 1)], 1, 128, 16),
        ([Span(1, 2000, 400), Span(2, 3060, 128), Span(3, 4000, 1), Span(4, 2170, 17)], 1, 128, 16),
        ([Span(1, 5000, 1)], 1, 32, 2),
        (LONG, 2, 64, 64),
        (LONG, 1, 64, 1),
        *((spans, 1, 128, 16) for spans in (LONG, DECODES, DRAFTS, CROWD, [Span(1, 1_048_000, 3)])),
        ([Span(1, 0, 13312)], 1, 128, 16),
        (LONG, 4, 128, 16),
    ],
)
def test_select_blocks(spans, heads, dim, top, dtype):
    check_selection(spans, heads, dim, top, dtype)


@pytest.mark.gpu
def test_selection_in_slabs(monkeypatch):
    monkeypatch.setattr(select, "SCRATCH", 16 * 23)

    check_selection(MIXED, 1, 32, 4, torch.bfloat16)


@pytest.mark.gpu
def test_selection_among_more_sequences_than_a_program_weighs_at_once():
    check_selection([Span(slot, 400 * (slot % 64 == 2), 1) for slot in range(1, 132)], 1, 32, 2, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf])
def test_equal_or_broken_scores_still_give_distinct_blocks(value):
    layout, pages = make_layout([Span(1, 2700, 1)], padding=0)

    blocks = select_blocks.kernel(randn(1, 1, 32).fill_(value), randn(pages, BLOCK, 32).abs(), layout, BLOCK, 4)

    assert len(set(blocks.flatten().tolist()) & set(range(22))) == 4


def check_attention(spans, heads, kv_heads, dim, top, dtype):
    layout, pages = make_layout(spans)
    kv, tokens = make_cache(layout, pages, 2 * kv_heads, dim, dtype=dtype), len(layout.positions)
    q = randn(tokens, heads + 1, dim, std=2)[:, :heads]
    q[-3:] = torch.nan
    blocks = select_blocks.reference(randn(tokens, kv_heads, 16), randn(pages, BLOCK, 16), layout, BLOCK, top)
    arguments = kv, blocks, layout, BLOCK, dim**-0.5

    got = block_attention.kernel(q, *arguments)

    assert error(got[:-3], block_attention.reference(q.float(), *arguments)[:-3]) < 4e-3
    assert DEVICE == "cpu" or torch.equal(got[:-3], block_attention.kernel(q, *arguments)[:-3])


@pytest.mark.gpu
@CACHES
@pytest.mark.parametrize(
    ("spans", "heads", "kv_heads", "dim", "top"),
    [
        ([Span(1, 765, 5), Span(2, 0, 1), Span(3, 640, 1)], 6, 2, 32, 4),
        (DECODES, 40, 2, 64, 1),
        ([Span(1, 700, 1), Span(2, 130, 1)], 16, 1, 64, 4),
        *((spans, 16, 1, 128, 16) for spans in (RAGGED, DECODES, DRAFTS, CROWD, LONG, [Span(1, 131000, 1)])),
        *((spans, *heads, 128, 16) for spans in (DECODES, LONG) for heads in [(8, 1), (64, 4)]),
        ([Span(1, 0, 13312)], 16, 1, 128, 16),
    ],
)
def test_block_attention(spans, heads, kv_heads, dim, top, dtype):
    check_attention(spans, heads, kv_heads, dim, top, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_pages_far_into_a_large_cache(tokens):
    results = []
    for first_page in 1, 300_000:
        layout, pages = make_layout([Span(1, 900, tokens)], padding=0, first_page=first_page)
        kv, keys = (torch.empty(pages, BLOCK, *row, dtype=FP8, device=DEVICE) for row in [(2, 64), (64,)])
        torch.manual_seed(0)
        for cache in kv, keys:
            cache[first_page:] = randn(*cache[first_page:].shape)
        q = randn(tokens, 4, 64)
        results.append(block_attention(q, kv, select_blocks(q[:, :1], keys, layout, BLOCK, 4), layout, BLOCK, 0.1))

    assert torch.equal(*results)


def attend_items(q, kv, items, scale, partial, weights):
    """Gluon has no interpreter. With this in its place, the sorting and the merge are tested on a CPU too."""
    kv_heads, top = kv.shape[2] // 2, partial.shape[1]
    for (home, before), members in zip(items.homes[: items.counters[0, 0]].tolist(), items.members, strict=False):
        page, head = divmod(home // 2, kv_heads)
        for member in members[: items.counters[1 + home, 0] - before].tolist():
            (token, entry), seen = divmod(member // BLOCK, top), member % BLOCK + 1 if home % 2 else BLOCK
            keys, values = kv[page, :seen, head::kv_heads].float().unbind(1)
            scores = q[token].chunk(kv_heads)[head].float() @ keys.T * scale
            powers = (scores - scores.amax(1, True)).exp2()
            partial[token, entry].chunk(kv_heads)[head][:] = powers @ values
            weights[token, entry].chunk(kv_heads)[head][:] = torch.stack([scores.amax(1), powers.sum(1)], 1)


@pytest.mark.parametrize(("dtype", "heads", "kv_heads", "slabs"), [(torch.bfloat16, 12, 2, 2), (FP8, 8, 1, 1)])
def test_attention_sorted_by_block(dtype, heads, kv_heads, slabs, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(by_block, "attend_items", attend_items)
    monkeypatch.setattr(attend, "SORTED_TOKENS", 1)
    monkeypatch.setattr(by_block, "SCRATCH", 90 // slabs * 2 * heads * 32)

    check_attention([Span(1, 380, 75), Span(2, 0, 2), Span(3, 130, 1)], heads, kv_heads, 32, 2, dtype)


@pytest.mark.parametrize(("dtype", "indexed"), [(torch.bfloat16, False), (FP8, True)])
@pytest.mark.parametrize(
    ("spans", "queries", "kv_heads", "dim"), [(RAGGED, 6, 2, 32), real(LONG, 17, 1, 128), real(DECODES, 68, 4, 128)]
)
def test_prepare_heads(spans, queries, kv_heads, dim, dtype, indexed):
    layout, pages = make_layout(spans)
    normed, angles = queries + indexed + kv_heads, randn(layout.max_length, dim // 4, dtype=torch.float32)
    x, gains = randn(len(layout.positions), normed + kv_heads + 1, dim, std=3), randn(normed, dim, dtype=torch.float32)
    x[0, -2, 0] = 1000  # too large for FP8

    def run(form):
        own = x.clone()[:, :-1]
        kv, keys = (x.new_zeros(pages, BLOCK, *row, dim).to(dtype) for row in ([2 * kv_heads], []))
        form(own, gains, 1e-6, torch.cat([angles.cos(), angles.sin()], 1), kv, keys if indexed else None, layout)
        return own[:, :queries], kv[1:], keys[1:]

    for got, want in zip(run(prepare_heads.kernel), run(prepare_heads.reference), strict=True):
        assert error(got, want) < 1e-3
