import pytest
import torch

from pronk_kernels.logprobs import logprobs
from pronk_kernels.sampling import STOPS, SamplingState, sample
from tests.kernels.cases import DEVICE, randn, real

BOTH = pytest.mark.parametrize("run", [sample.kernel, sample.reference], ids=["kernel", "reference"])
DEFAULTS = {
    "temperature": 1.0,
    "min_p": 0.0,
    "top_p": 1.0,
    "repetition": 1.0,
    "frequency": 0.0,
    "presence": 0.0,
    "seed": 2**63 - 1,
    "top_k": 0,
    "adjusted": 0,
    "first_stop": 0,
}
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 1e-30, "top_p": 0.5},
    {"temperature": 1e30},
    {"top_p": 0.95},
    {"top_p": 0.2, "temperature": 1.5},
    {"top_p": 0},
    {"top_k": 1},
    {"top_k": 7, "temperature": 5},
    {"min_p": 0.2},
    {"min_p": 0.001, "top_k": 50, "top_p": 0.7, "temperature": 2},
    {"adjusted": 1, "temperature": 0, "repetition": 1.7, "first_stop": 10**6},
    {"adjusted": 1, "temperature": 0, "frequency": -0.8, "presence": 1.5},
    {"adjusted": 1, "repetition": 0.7, "frequency": 0.4, "presence": -1, "top_p": 0.9, "first_stop": 10**6},
]


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def make_state(settings, vocab):
    rows = [list((DEFAULTS | setting).values()) for setting in settings]
    return SamplingState(
        torch.tensor([row[:6] for row in rows], dtype=torch.float32, device=DEVICE),
        torch.tensor([row[6:] for row in rows], device=DEVICE),
        randn(len(rows), vocab, dtype=torch.float32),
        torch.randint(-6, 12, (len(rows), vocab), dtype=torch.int32, device=DEVICE).clamp(min=0),
        integers([1] * len(rows)),
    )


@pytest.mark.parametrize(
    ("vocab", "copies", "dtype"),
    [
        (101, 1, torch.bfloat16),  # logits that were once bfloat16 are full of ties
        (17000, 1, torch.float32),
        real(101, 8, torch.bfloat16),
        real(49155, 8, torch.bfloat16),
        real(154880, 8, torch.bfloat16),
        real(154880, 8, torch.float32),
    ],
)
def test_kernel_draws_what_the_reference_draws(vocab, copies, dtype):
    rows = len(SETTINGS) * copies
    state = make_state(SETTINGS * copies, vocab)
    twin = SamplingState(*(tensor.clone() for tensor in state))
    logits = randn(rows, vocab + 16, dtype=dtype, std=3.0).float()[:, :vocab]
    logits[:, 5::7] = -torch.inf
    before = logits.clone()
    slots, positions = integers(range(rows)).flip(0), integers(range(rows)) * 977

    got = sample.kernel(logits, state, slots, positions)

    assert got.tolist() == sample.reference(logits, twin, slots, positions).tolist()
    assert torch.equal(state.last_tokens[slots], got)
    assert all(map(torch.equal, state, twin))
    assert torch.equal(logits, before)


@BOTH
def test_greedy_takes_the_lowest_of_equal_tokens(run):
    logits = torch.zeros(2, 4500, device=DEVICE)
    logits[1, [2100, 2101, 4400]] = 1

    tokens = run(logits, make_state([{"temperature": 0}], 4500), integers([0, 0]), integers([0, 0]))

    assert tokens.tolist() == [0, 2100]


@BOTH
@pytest.mark.parametrize("setting", [{"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"adjusted": 1, "first_stop": 9}])
def test_rows_without_a_distribution_give_minus_one(run, setting):
    state = make_state([setting] * 4, 2100)
    state.marks[:], state.marks[:, 2090] = 0, STOPS.value
    logits = randn(4, 2100, dtype=torch.float32)
    logits[0, 2090], logits[1, 2090], logits[2:], logits[3, 77] = torch.nan, torch.inf, -torch.inf, -1e30

    assert run(logits, state, integers(range(4)), integers([3] * 4)).tolist() == [-1, -1, -1, 77]
    assert state.last_tokens.tolist() == [0, 0, 0, 77]


@BOTH
def test_top_k_keeps_ties(run):
    logits = torch.full((12, 20), -0.01, device=DEVICE)
    logits[:, 3], logits[:, [4, 19]] = 0.01, 0

    tokens = run(logits, make_state([{"top_k": 2}], 20), integers([0] * 12), integers(range(12)))

    assert set(tokens.tolist()) == {3, 4, 19}


@pytest.mark.parametrize(
    ("rows", "vocab", "top"),
    [(3, 20, 20), (3, 4500, 6), (3, 100, 0), real(3, 49155, 1), real(64, 154880, 20), real(3, 154880, 0)],
)
def test_logprobs(rows, vocab, top):
    logits = randn(rows, vocab + 16, std=3.0).float()[:, :vocab]
    logits[1, : vocab // 2] = -torch.inf
    logits[2] -= 50
    tokens = torch.randint(vocab, (rows,), dtype=torch.int32, device=DEVICE)
    tokens[0] = -1
    table = (logits.double() - logits.double().logsumexp(1, keepdim=True)).float()
    want = table[range(rows), tokens]
    want[0] = -torch.inf

    for run in (logprobs.kernel, logprobs.reference):
        chosen, ids, values = run(logits, tokens, top)

        torch.testing.assert_close(chosen, want, atol=1e-4, rtol=0)
        torch.testing.assert_close(values, table.sort(descending=True).values[:, :top], atol=1e-4, rtol=0)
        torch.testing.assert_close(values, table.gather(1, ids.long()), atol=1e-4, rtol=0)
        assert ids.dtype == torch.int32 and all(len(set(row)) == top for row in ids.tolist())


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_logprobs_of_a_broken_row_name_real_tokens():
    logits = torch.full((1, 2100), torch.nan, device=DEVICE)

    _, ids, values = logprobs.kernel(logits, integers([-1]), 3)

    assert values.isnan().all() and ((ids >= 0) & (ids < 2100)).all()
