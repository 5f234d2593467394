import pytest
import torch

from pronk_kernels.attention.compressed.compress import Compressor, compress
from pronk_kernels.attention.compressed.entries import entries_at, store_entries
from pronk_kernels.attention.compressed.far import attend_entries
from pronk_kernels.attention.compressed.window import Window, attend_window
from pronk_kernels.attention.gathered.launch import Splits
from pronk_kernels.attention.indexer import select_pools
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.layout import Span
from pronk_kernels.ring import keep_rows
from pronk_kernels.rope import norm_rope
from tests.kernels.cases import DECODES, DEVICE, LONG, RAGGED, error, make_layout, randn, real

CHECKS = [Span(1, 8190, 4, drafts=3), Span(2, 2, 4, drafts=3)]


def table(rotary, length=14_000):
    angles = torch.rand(length, rotary // 2, device=DEVICE) * 7
    return torch.cat([angles.cos(), angles.sin()], 1)


def ring_of(spans, length, width):
    """Some columns of a wider one, as the cache gives it. Rows that no position has reached are NaN."""
    ring = randn(max(span.slot for span in spans) + 3, length * width + 128)[:, :-128].unflatten(1, (length, width))
    ring[0] = torch.nan
    for span in spans:
        ring[span.slot, span.start :] = torch.nan
    return ring


def empty_cache(pages, per_page, dim, rotary, packed):
    if not packed:
        return Matrix(torch.zeros(pages, per_page, dim, dtype=torch.bfloat16, device=DEVICE))
    values = torch.zeros(pages, per_page, dim + rotary, dtype=torch.uint8, device=DEVICE)
    return Matrix(values, torch.zeros(pages, per_page, device=DEVICE))


@pytest.mark.parametrize(("length", "width"), [(11, 48), real(131, 512), real(8, 2560)])
def test_a_ring_and_its_snapshots_hold_the_last_rows(length, width):
    spans = [
        Span(1, 100, 200, 256, 6),
        Span(2, 126, 4, 128, 7),
        Span(3, 127, 1, 128, 8),
        Span(4, 0, 3),
        Span(5, 300, 9),
    ]
    layout, _ = make_layout(spans)
    history, ring = randn(5, 320, width), randn(9, length, width)
    for own, span in zip(history, spans, strict=True):
        known = torch.arange(span.start)[-length:]
        ring[span.slot, known % length] = own[known]
    parts = [own[span.start :][: span.count] for own, span in zip(history, spans, strict=True)]

    for keep in keep_rows.kernel, keep_rows.reference:
        keep(torch.cat([*parts, randn(3, width)]), kept := ring.clone(), layout)

        assert torch.equal(kept[0], ring[0])
        for own, span in zip(history, spans, strict=True):
            for slot, end in (span.slot, span.start + span.count), (span.snapshot_slot, span.snapshot_at):
                known = torch.arange(end)[-length:]
                assert torch.equal(kept[slot, known % length], own[known])


@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "gain", "eps"),
    [(3, 1, 64, True, 1e-6), (3, 3, 32, False, None), real(900, 16, 512, False, 1e-6), real(900, 64, 128, False, None)],
)
def test_norm_rope(tokens, heads, dim, gain, eps):
    x, positions = randn(tokens, heads + 1, dim), torch.randint(999, (tokens,), dtype=torch.int32, device=DEVICE)
    arguments, want = (randn(dim) if gain else None, eps, table(dim // 8), positions), x.clone()

    norm_rope.kernel(x[:, 1:], *arguments)

    norm_rope.reference(want[:, 1:], *arguments)
    assert error(x, want) < 3e-3


@pytest.mark.parametrize(
    ("spans", "run", "halves", "dim", "packed"),
    [
        (RAGGED, 4, 2, 32, False),
        (RAGGED, 4, 2, 64, True),
        (RAGGED, 128, 1, 32, False),
        real([*LONG, Span(4, 0, 300)], 4, 2, 128, False),
        *(
            real(spans, *kind, 512, packed)
            for spans in (LONG, CHECKS)
            for kind in ((4, 2), (128, 1))
            for packed in (0, 1)
        ),
    ],
)
def test_compress(spans, run, halves, dim, packed):
    (layout, pages), width, rotary = make_layout(spans), halves * dim, min(64, dim // 4)
    x, ring = randn(len(layout.positions), 3 * width), ring_of(spans, halves * run + 3, 3 * width)
    compressor = Compressor(randn(run, width, dtype=torch.float32), randn(dim), 1e-6, table(rotary))
    got, want = (empty_cache(pages, 128 // run, dim, rotary, packed) for _ in range(2))

    compress.kernel(x[:, width:], ring[..., width:], compressor, got, layout)

    compress.reference(x[:, width:], ring[..., width:], compressor, want, layout)
    rows = torch.arange(pages * 128 // run, device=DEVICE)
    assert entries_at(want, rows, dim).any(1).sum() == sum((s.start + s.count) // run - s.start // run for s in spans)
    assert error(entries_at(got, rows, dim), entries_at(want, rows, dim)) < 5e-3


@pytest.mark.parametrize(
    ("spans", "heads", "dim", "size", "splits"),
    [
        (RAGGED, 3, 32, 40, 0),
        (RAGGED[:3], 20, 64, 8, 2),
        real(LONG, 16, 512, 128, 1),
        real(DECODES, 8, 512, 128, 0),
        real(CHECKS, 32, 512, 128, 8),
    ],
)
def test_attend_window(spans, heads, dim, size, splits):
    layout, live = make_layout(spans)[0], sum(span.count for span in spans)
    tokens, far = len(layout.positions), None
    q, rows, ring = randn(tokens, heads, dim), randn(tokens, 2 * dim)[:, dim:], ring_of(spans, size + 3, dim)
    window = Window(size, randn(heads, dtype=torch.float32, std=3), dim**-0.5, table(dim // 8))
    if splits:
        far = Splits(randn(tokens, splits, heads, dim), 4 + randn(tokens, splits, heads, dtype=torch.float32))
        far.values[::2, 0], far.log_masses[::2, 0] = 0, -torch.inf

    got = attend_window.kernel(q, rows, ring, far, window, layout)

    assert error(got[:live], attend_window.reference(q, rows, ring, far, window, layout)[:live]) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("spans", "heads", "run"),
    [(LONG, 16, 4), (LONG, 16, 128), (CHECKS, 16, 4), (CHECKS, 16, 128), (DECODES, 8, 4), (RAGGED, 64, 4)],
)
def test_attend_entries(spans, heads, run, packed):
    (layout, pages), live = make_layout(spans), sum(span.count for span in spans)
    tokens, count, chosen = len(layout.positions), pages * 128 // run, None
    q, cache = randn(tokens, heads, 512), empty_cache(pages, 128 // run, 512, 64, packed)
    entries = randn(count, 512, dtype=torch.float32) * (0.2 + 2 * torch.rand(count, 1, device=DEVICE))
    store_entries(entries, cache, torch.arange(count, device=DEVICE), 64)
    if run == 4:
        chosen = select_pools(randn(tokens, 64, 128), randn(tokens, 64), randn(pages, 32, 128), 512, layout)

    got = attend_entries.kernel(q, cache, chosen, run, layout, 512**-0.5)

    want = attend_entries.reference(q, cache, chosen, run, layout, 512**-0.5)
    masses = got.log_masses[:live].exp2()
    assert error(masses.sum(1), want.log_masses[:live, 0].exp2()) < 5e-3
    joined = (got.values[:live] * (masses / masses.sum(1, keepdim=True).clamp(min=1e-30))[..., None]).sum(1)
    assert error(joined, want.values[:live, 0]) < 1e-2
