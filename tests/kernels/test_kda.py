import pytest
import torch

from pronk_kernels.kda.attention import kda
from pronk_kernels.kda.inputs import KdaInputs, KdaWeights
from pronk_kernels.layout import Shape, Span
from tests.kernels.cases import error, make_layout, randn, real

DECODES = [Span(2, 0, 1), Span(1, 127, 1, 128, 4), Span(3, 9, 1)]
# Tiles that are partial at either end, a chunk shorter than the convolution, and snapshots inside and at the end.
MIXED = [Span(1, 63, 140, 128, 5), Span(3, 5, 1), Span(2, 7, 2), Span(4, 126, 2, 128, 6)]
# Snapshots at the sure token, among the drafts and after them.
CHECKS = [
    Span(1, 127, 4, 128, 6, drafts=3, kept=3),
    Span(2, 126, 4, 128, 7, drafts=3),
    Span(3, 126, 2, 128, 8, drafts=1, kept=1),
    Span(4, 9, 1, kept=2),
]


def make(spans, heads, dim, drafts=0, forget_shift=0.0, qkv_spread=1.0, beta_shift=0.0, qkv_std=1.0):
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
    states = randn(slots, 2, heads, dim, dim, dtype=torch.float32)[:, 0]
    tails = randn(slots, 2, 3 + drafts, 3 * width)[:, 1]
    writes = randn(slots, 2, drafts, heads, 3, dim, dtype=torch.float32, std=0.3)[:, 1] if drafts else None
    return states, tails, inputs, weights, layout, writes


def check(spans, heads, dim, forget_shift=0.0, drafts=0, **options):
    states, tails, inputs, weights, layout, writes = make(spans, heads, dim, drafts, forget_shift, **options)
    want_states, want_tails, want_writes = states.clone(), tails.clone(), writes.clone() if drafts else None

    got = kda.kernel(states, tails, inputs, weights, layout, writes)
    want = kda.reference(want_states, want_tails, inputs, weights, layout, want_writes)

    for rows, _ in layout.sequences():
        assert error(got[rows], want[rows]) < 1e-2
    assert max(map(error, states, want_states)) < 1e-2
    assert torch.equal(tails, want_tails)
    assert not drafts or error(writes, want_writes) < 1e-2


@pytest.mark.parametrize(
    ("spans", "heads", "dim"),
    [
        real(DECODES, 3, 16),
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


@pytest.mark.parametrize(
    ("spans", "heads", "dim", "drafts"),
    [
        ([*CHECKS, Span(5, 60, 9)], 1, 32, 3),
        real(CHECKS, 2, 16, 4),
        real(CHECKS[2:3], 16, 128, 1),
        real([*CHECKS, Span(5, 300, 8, drafts=7, kept=7)], 16, 128, 7),
        real([Span(5, 3, 300), *CHECKS], 16, 128, 3),
    ],
)
def test_kda_with_drafts(spans, heads, dim, drafts):
    check(spans, heads, dim, forget_shift=-3.0, drafts=drafts)


@pytest.mark.parametrize(("side", "heads", "dim"), [("reference", 1, 16), real("kernel", 16, 128)])
def test_taking_drafts_back_leaves_what_single_steps_do(side, heads, dim):
    accepted = [2, 0, 3, 3, 1, 0]
    length = sum(accepted) + len(accepted) + 1
    states, tails, inputs, weights, _, writes = make([Span(1, 0, length)], heads, dim, 3, -3.0)
    plain_states, plain_tails = states.clone(), tails.clone()

    def run(states, tails, span, right):
        rows = [torch.cat([x[span.start :][:right], randn(span.count - right, x.shape[1])]) for x in inputs]
        layout, _ = make_layout([span], padding=0)
        return getattr(kda, side)(states, tails, KdaInputs(*rows), weights, layout, writes)[:right]

    got, start, kept = [], 0, 0
    for count in accepted:
        got.append(run(states, tails, Span(1, start, 4, drafts=3, kept=kept), 1 + count))
        start, kept = start + 1 + count, count
    got.append(run(states, tails, Span(1, start, 1, kept=kept), 1))
    want = [run(plain_states, plain_tails, Span(1, position, 1), 1) for position in range(length)]

    assert torch.equal(tails[:, :3], plain_tails[:, :3])
    if side == "kernel":
        assert torch.equal(torch.cat(got), torch.cat(want)) and torch.equal(states, plain_states)
    assert error(torch.cat(got), torch.cat(want)) < 1e-3 and error(states, plain_states) < 1e-5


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
