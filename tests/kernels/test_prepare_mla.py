import pytest
import torch

from pronk_kernels.attention.latents import latents_at
from pronk_kernels.attention.pooling import Pooling
from pronk_kernels.attention.prepare import MlaCache, MlaNorms, prepare_mla
from pronk_kernels.gemm.fp8 import FP8, Matrix, quantize
from pronk_kernels.layout import Shape, Span
from tests.kernels.cases import DECODES, DEVICE, LONG, POOL, RAGGED, error, make_layout, randn, real


def empty_cache(pages, slots, fp8, dim, key_dim, ring):
    values = torch.full((pages, 128, dim), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    latents = Matrix(values.to(FP8), values[..., 0].float()) if fp8 else Matrix(values)
    generator = torch.Generator(DEVICE).manual_seed(0)
    tails = values.new_empty(slots, 2, ring, 2 * key_dim).normal_(generator=generator)[:, 0]
    return MlaCache(latents, values.new_zeros(pages, 128 // POOL, key_dim), tails)


def weights(rank, dim, key_dim, fp8):
    return MlaNorms(randn(rank), randn(dim), 1e-5, fp8), Pooling(
        randn(key_dim), randn(key_dim), randn(POOL, key_dim), 1e-6
    )


@pytest.mark.parametrize(
    ("spans", "rank", "dim", "key_dim", "ring", "fp8", "first_page"),
    [
        (RAGGED, 72, 128, 32, 4, False, 1),
        (RAGGED, 384, 128, 16, 8, True, 1),
        real(LONG, 1536, 512, 128, 4, True, 1),
        real(DECODES, 1536, 512, 128, 8, False, 1),
        real(RAGGED, 1536, 512, 128, 16, False, 2**31 // (128 * 512) + 1),
    ],
)
def test_prepare_mla(spans, rank, dim, key_dim, ring, fp8, first_page):
    layout, pages = make_layout(spans, first_page=first_page)
    tokens, live = len(layout.positions), Shape.of(spans).tokens
    q, latent, keys, _ = randn(tokens, rank + dim + 2 * key_dim + 16).split([rank, dim, 2 * key_dim, 16], 1)
    inputs = q[2:], latent, keys, *weights(rank, dim, key_dim, fp8)
    got, want = (empty_cache(pages, len(spans) + 1, fp8, dim, key_dim, ring) for _ in range(2))

    got_q, want_q = prepare_mla.kernel(*inputs, got, layout), prepare_mla.reference(*inputs, want, layout)

    assert error(got_q.plain, want_q.plain) < 2e-3
    if fp8:
        codes, scales = quantize.reference(got_q.plain)
        assert error(got_q.quantized.values, codes) < 4e-3 and error(got_q.quantized.scales, scales) < 1e-6
    assert error(*(latents_at(cache.latents, layout.rows[:live]) for cache in (got, want))) < 5e-3
    assert got.latents.values[first_page:].float().isnan().all(2).sum() == (pages - first_page) * 128 - live
    assert error(got.keys, want.keys) < 2e-3
    assert torch.equal(got.tails, want.tails)


@pytest.mark.parametrize("side", ["kernel", "reference"])
@pytest.mark.parametrize("drafts", [1, 4])
def test_pools_forget_the_tokens_that_were_taken_back(side, drafts):
    length, (norms, pooling) = 40, weights(16, 16, 16, False)
    keys = randn(length + drafts, 32)
    got, want = (empty_cache(2, 2, False, 16, 16, 8) for _ in range(2))

    def run(cache, start, rows):
        layout, _ = make_layout([Span(1, start, len(rows))], padding=0)
        getattr(prepare_mla, side)(rows[:, :16], rows[:, :16], rows, norms, pooling, cache, layout)

    start, turn = 0, 0
    while start < length:
        right = 1 + turn % (1 + drafts)
        # As a draft layer does: its last right position comes wrong at first, and then again alone.
        run(got, start, torch.cat([keys[start : start + right - 1], randn(2 + drafts - right, 32)]))
        run(got, start + right - 1, keys[start + right - 1 : start + right])
        start, turn = start + right, turn + 1
    run(want, 0, keys[:length])

    assert torch.equal(got.keys[1, : length // POOL], want.keys[1, : length // POOL])
