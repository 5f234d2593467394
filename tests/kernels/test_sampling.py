from operator import attrgetter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pronk_kernels.logprobs import logprobs
from pronk_kernels.sampling.accept import UNREACHED, accept
from pronk_kernels.sampling.clocks import clocks_reference, streams_reference
from pronk_kernels.sampling.heats import merge
from pronk_kernels.sampling.pick import pick
from pronk_kernels.sampling.race import race
from pronk_kernels.sampling.state import IN_REPLY, STOPS, SamplingState
from pronk_kernels.sampling.top_k import top_k_floors
from pronk_kernels.sampling.top_p import Nucleus, weigh
from tests.kernels.cases import DEVICE, randn, real

KERNEL, REFERENCE = attrgetter("kernel"), attrgetter("reference")
BOTH = pytest.mark.parametrize("form", [KERNEL, REFERENCE], ids=["kernel", "reference"])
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
        integers([[1, 2, 2]] * len(rows)),
        integers([0] * len(rows)),
    )


def sample(form, logits, state, slots, positions, ranks=1, depths=None, draft=0):
    """Takes each rank's part in turn. Padding is NaN, which would show."""
    depths = slots * 0 if depths is None else depths
    width, step = -(-logits.shape[1] // ranks), (state, slots, positions)
    slices = F.pad(logits, (0, width * ranks - logits.shape[1]), value=torch.nan).split(width, 1)
    scores, heats = zip(
        *(form(race)(part, *step, depths, rank * width) for rank, part in enumerate(slices)), strict=True
    )
    heats = torch.cat([form(merge)(part, *step) for part in heats], 1) if ranks > 1 else heats[0]
    floors, final = form(top_k_floors)(torch.cat(scores, 1), state, slots), form(merge)(heats, *step)
    masses = [form(weigh)(part, final, state, slots, floors) for part in scores]
    masses = torch.stack([part.sum(1) for part in masses], 1) if ranks > 1 else masses[0]
    tokens = form(pick)(heats, *step, floors, Nucleus(final, masses), draft)
    if not draft:
        form(accept)(tokens, state, slots, depths)
    return tokens


@pytest.mark.parametrize(
    ("vocab", "ranks", "settings", "dtype"),
    [
        (101, 1, SETTINGS, torch.bfloat16),  # logits that were once bfloat16 are full of ties
        (16501, 2, SETTINGS[-4::3], torch.float32),
        real(101, 8, SETTINGS * 8, torch.bfloat16),
        real(49155, 1, SETTINGS * 8, torch.bfloat16),
        real(49155, 4, SETTINGS * 8, torch.float32),
        real(154880, 1, SETTINGS * 8, torch.float32),
        real(154880, 4, SETTINGS * 8, torch.bfloat16),
    ],
)
def test_kernels_draw_what_the_references_draw_on_one_rank(vocab, ranks, settings, dtype):
    rows = len(settings)
    state = make_state(settings, vocab)
    twin = SamplingState(*(tensor.clone() for tensor in state))
    logits = randn(rows, vocab, dtype=dtype, std=3.0).float()
    logits[:, 5::7] = -torch.inf
    slots, positions = integers(range(rows)).flip(0), integers(range(rows)) * 977

    got = sample(KERNEL, logits, state, slots, positions, ranks)

    assert got.tolist() == sample(REFERENCE, logits, twin, slots, positions).tolist()
    assert torch.equal(state.tokens[slots, 0], got)
    assert all(map(torch.equal, state, twin))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    "setting", [{"top_p": 0.95}, {"top_p": 0.01}, {"min_p": 0.5}, {"min_p": 0.01, "top_k": 300, "top_p": 0.6}]
)
def test_heats_lose_no_token_that_could_win(setting, ranks):
    rows, vocab, given = 40, 2000, DEFAULTS | setting
    logits = randn(rows, vocab, dtype=torch.float32)
    ordered, tokens = logits.cpu().double().sort(descending=True)
    kept = (ordered - ordered[:, :1]).exp()
    kept[kept < given["min_p"]], kept[:, given["top_k"] or vocab :] = 0, 0
    kept[kept.cumsum(1) - kept >= given["top_p"] * kept.sum(1, keepdim=True)] = 0
    clocks = clocks_reference(streams_reference([given["seed"]] * rows, range(rows)), tokens.numpy().astype(np.uint64))

    got = sample(REFERENCE, logits, make_state([setting], vocab), integers([0] * rows), integers(range(rows)), ranks)

    assert got.tolist() == tokens[range(rows), (kept.numpy() / clocks).argmax(1)].tolist()


def test_clocks_are_split_mix_64():
    published = np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F], np.uint64)  # from state 0

    got = clocks_reference(np.zeros(1, np.uint64), np.arange(3, dtype=np.uint64))

    np.testing.assert_allclose(got, -np.log1p(-(published / 2**64)), rtol=1e-6)


@BOTH
def test_race_leaves_the_logits_and_reads_no_more_than_its_columns(form):
    logits = randn(2, 48, dtype=torch.float32)
    logits[:, 20:] = torch.nan
    before, state = logits.clone(), make_state([{"adjusted": 1, "top_p": 0.9}] * 2, 100)

    scores, heats = form(race)(logits[:, :20], state, integers([0, 1]), integers([0, 0]), integers([0, 0]), 40)

    assert torch.equal(heats[:, 0, 0, 0], scores.amax(1))
    assert torch.equal(heats[:, 0, 1, 0], 40.0 + scores.argmax(1))
    assert torch.equal(logits[:, :20], before[:, :20])


@BOTH
def test_greedy_takes_the_lowest_of_equal_tokens(form):
    logits = torch.zeros(2, 4500, device=DEVICE)
    logits[1, [2100, 2101, 4400]] = 1

    tokens = sample(form, logits, make_state([{"temperature": 0}], 4500), integers([0, 0]), integers([0, 0]))

    assert tokens.tolist() == [0, 2100]


@BOTH
@pytest.mark.parametrize("setting", [{"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"adjusted": 1, "first_stop": 9}])
def test_rows_without_a_distribution_give_minus_one(form, setting):
    state = make_state([setting] * 4, 2100)
    state.marks[:], state.marks[:, 2090] = 0, STOPS.value
    logits = randn(4, 2100, dtype=torch.float32)
    logits[0, 2090], logits[1, 2090], logits[2:], logits[3, 77] = torch.nan, torch.inf, -torch.inf, -1e30

    assert sample(form, logits, state, integers(range(4)), integers([3] * 4)).tolist() == [-1, -1, -1, 77]
    assert state.tokens[:, 0].tolist() == [0, 0, 0, 77]


@BOTH
def test_a_slot_keeps_its_drafts_up_to_the_first_that_is_not_drawn(form):
    state = make_state([{"temperature": 0}] * 5, 9)  # each drafts 2, then 2
    best = integers([2, 2, 5, 2, 3, 2, 4, 2, 2, 2, 2, 2])
    slots, depths = integers([3, 3, 3, 0, 0, 0, 1, 1, 1, 2, 4, 4]), integers([0, 1, 2] * 3 + [0, 0, 1])

    got = sample(form, F.one_hot(best.long(), 9).float(), state, slots, depths, depths=depths)

    no = UNREACHED.value
    assert got.tolist() == [2, 2, 5, 2, 3, no, 4, no, no, 2, 2, 2]
    assert (state.tokens[:, 0].tolist(), state.accepted.tolist()) == ([3, 4, 2, 5, 2], [1, 0, 0, 2, 1])


@BOTH
def test_drafts_count_towards_the_penalties_after_them(form):
    state = make_state([{"temperature": 0, "adjusted": 1, "frequency": 1.0}], 9)
    state.bias[:], state.marks[:] = 0, 0
    logits = torch.zeros(3, 9, device=DEVICE)
    logits[:, 2], logits[:, 7] = 2.5, 1.0
    depths = integers([0, 1, 2])

    assert sample(form, logits, state, depths * 0, depths, ranks=2, depths=depths).tolist() == [2, 2, 7]
    assert (state.marks[0] // IN_REPLY.value).tolist() == [0, 0, 2, 0, 0, 0, 0, 1, 0]


@BOTH
def test_a_draft_is_always_a_real_token(form):
    state, logits = make_state([{"temperature": 0}] * 2, 9), torch.eye(9, device=DEVICE)[5:7]
    logits[1] = torch.nan

    assert sample(form, logits, state, integers([0, 1]), integers([0, 0]), draft=2).tolist() == [5, 0]
    assert state.tokens.tolist() == [[1, 2, 5], [1, 2, 0]]


@BOTH
def test_top_k_keeps_ties(form):
    logits = torch.full((12, 20), -0.01, device=DEVICE)
    logits[:, 3], logits[:, [4, 19]] = 0.01, 0

    tokens = sample(form, logits, make_state([{"top_k": 2}], 20), integers([0] * 12), integers(range(12)))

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
