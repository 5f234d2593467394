import pytest
import torch

from pronk_kernels.kda.attention import kda
from pronk_kernels.kda.inputs import KdaInputs, KdaWeights
from pronk_kernels.layout import Shape, Span
from tests.kernels.cases import error, make_layout, randn, real

DECODES = [Span(2, 0, 1), Span(1, 127, 1, 128, 4), Span(3, 9, 1)]
# Tiles that are partial at either end, a chunk shorter than the convolution, and snapshots inside and at the end.
MIXED = [Span(1, 63, 140, 128, 5), Span(3, 5, 1), Span(2, 7, 2), Span(4, 126, 2, 128, 6)]


def check(spans, heads, dim, forget_shift=0.0, qkv_spread=1.0, beta_shift=0.0, qkv_std=1.0):
    layout, _ = make_layout(spans)
    tokens, width = len(layout.positions), heads * dim
    qkv, forget, gate, beta = randn(tokens, 5 * width + 64).split([3 * width, width, width, 64], 1)
    qkv.copy_((qkv * qkv_spread + qkv[:1] * (1 - qkv_spread)) * qkv_std)
    beta += beta_shift
    for x in (qkv, forget, gate, beta):
        x[Shape.of(spans).tokens :] = torch.nan
    inputs = KdaInputs(qkv, forget, beta[:, :heads], gate)
    log_rate, bias = randn(heads, dtype=torch.float32, std=0.3), randn(width, dtype=torch.float32, std=2)
    weights = KdaWeights(randn(4, 3 * width, std=0.5), log_rate, bias + forget_shift, randn(dim), -5.0, 1e-5)
    slots = 1 + max(max(span.slot, span.snapshot_slot) for span in spans)
    states, tails = randn(slots, 2, heads, dim, dim, dtype=torch.float32)[:, 0], randn(slots, 2, 3, 3 * width)[:, 1]
    want_states, want_tails = states.clone(), tails.clone()

    got = kda.kernel(states, tails, inputs, weights, layout)
    want = kda.reference(want_states, want_tails, inputs, weights, layout)

    for rows, _ in layout.sequences():
        assert error(got[rows], want[rows]) < 1e-2
    assert max(map(error, states, want_states)) < 1e-2
    assert torch.equal(tails, want_tails)


@pytest.mark.parametrize(
    ("spans", "heads", "dim"),
    [
        (DECODES, 3, 16),
        (MIXED, 2, 32),
        ([Span(1, 0, 70)], 1, 128),
        (MIXED, 1, 16),
        ([Span(1, 60, 70)], 1, 64),
        real(DECODES, 16, 128),
        real(MIXED, 8, 128),
        real([Span(slot, 100 + slot, 1) for slot in range(1, 65)], 16, 128),
        real([Span(slot, 7 * slot, 1 + slot * 37 % 150) for slot in range(1, 41)], 16, 128),
        real([Span(1, 0, 13312, 13184, 3), Span(2, 1001, 333)], 16, 128),
    ],
)
def test_kda(spans, heads, dim):
    check(spans, heads, dim, forget_shift=-3.0)


@pytest.mark.parametrize(("heads", "dim"), [(1, 32), real(16, 128)])
def test_the_fastest_decay_does_not_overflow(heads, dim):
    check([Span(1, 3, 130)], heads, dim, forget_shift=40.0)


@pytest.mark.parametrize(("heads", "dim"), [(1, 32), real(16, 128)])
def test_nearly_equal_keys_with_no_decay_stay_accurate(heads, dim):
    check([Span(1, 3, 130)], heads, dim, forget_shift=-40.0, qkv_spread=0.1)


@pytest.mark.parametrize("runs", [1, 2, 3, 5])
def test_runs_may_cut_sequences_and_snapshots_anywhere(runs, monkeypatch):
    monkeypatch.setattr("pronk_kernels.kda.scan.multiprocessors", lambda device: runs)
    spans = [Span(1, 120, 20, 128, 5), Span(2, 3, 1), Span(3, 62, 330, 256, 6), Span(4, 100, 156, 256, 7)]
    check(spans, 1, 32, forget_shift=-6.0)


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1024, 1, 16), real(2048, 8, 128)])
def test_a_slow_decay_with_few_writes_stays_accurate_over_many_runs(tokens, heads, dim):
    check([Span(1, 0, tokens)], heads, dim, forget_shift=-12.0, beta_shift=-10.0)


@pytest.mark.parametrize("qkv_std", [1e-3, 1e3])
@pytest.mark.parametrize("forget_shift", [-3.0, 40.0])
def test_queries_and_keys_may_have_any_length(qkv_std, forget_shift):
    check([Span(1, 3, 130)], 1, 32, forget_shift, qkv_std=qkv_std)
