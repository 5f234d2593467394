import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from pronk_engine.parallel.group import Group
from pronk_engine.request import SamplingParams
from pronk_engine.runner.sampler import Sampler
from pronk_engine.step import Admission
from tests.kernels.cases import DEVICE

VOCAB = 70
PROMPT = [3, 9, 9, 41, 68]
LOGITS = (torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) * 1.5).to(DEVICE)
BEST = LOGITS.argsort(descending=True).tolist()


def make_sampler(slots):
    sampler = Sampler(slots, VOCAB, DEVICE, Group())
    sampler.admitted = [SamplingParams(temperature=0)] * slots
    return sampler


def admit(sampler, slot, reply=(), **fields):
    params = sampler.admitted[slot] = SamplingParams(**{"seed": 7} | fields)
    sampler.admit(Admission(slot, params, len(PROMPT), [*PROMPT, *reply] if params.penalises else [], 0))
    return params


def draw(sampler, slots, positions, logits=LOGITS):
    sampling = [sampler.admitted[slot] for slot in slots]
    slots, positions = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in (slots, positions))
    return sampler.sample(logits.repeat(len(slots), 1), slots, positions, slots * 0, sampling).tolist()


def generate(sampler, slot, count, done=0):
    return [draw(sampler, [slot], [len(PROMPT) + done + i])[0] for i in range(count)]


def expected_scores(params, reply):
    """vLLM's order of processors, from transformers' parts where it has them."""
    scores, history = LOGITS.cpu().clone()[None], torch.tensor([PROMPT + reply])
    for token, bias in params.logit_bias.items():
        scores[0, token] += bias
    if len(reply) < params.min_tokens:
        scores[0, list(params.stop_token_ids)] = -torch.inf
    scores = RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(history, scores)
    for token in set(reply):
        scores[0, token] -= params.frequency_penalty * reply.count(token) + params.presence_penalty
    if params.temperature:
        scores = MinPLogitsWarper(params.min_p)(history, TemperatureLogitsWarper(params.temperature)(history, scores))
        scores = TopPLogitsWarper(params.top_p)(history, TopKLogitsWarper(params.top_k or VOCAB)(history, scores))
    return scores[0]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 3.0, "top_p": 0.25},
        {"top_k": 6},
        {"min_p": 0.1},
        {"temperature": 2.0, "min_p": 0.2, "top_k": 12, "top_p": 0.7},
        {"logit_bias": {BEST[0]: -100.0, BEST[-1]: 6.0}, "top_p": 0.8},
    ],
)
def test_frequencies_follow_the_distribution(fields):
    sampler, draws = make_sampler(2), 4000
    expected = expected_scores(admit(sampler, 1, **fields), []).double().softmax(0) * draws

    counts = torch.tensor(draw(sampler, [1] * draws, range(draws))).bincount(minlength=VOCAB)

    assert not counts[expected < 1e-9].any()
    common = expected >= 5
    # The rare tokens share one cell, as the chi-square approximation needs.
    seen, due = (torch.cat([values[common], values[~common].sum()[None]]) for values in (counts, expected))
    statistic = ((seen - due) ** 2 / due.clamp(min=1e-9)).sum()
    assert torch.special.gammaincc(common.sum() / 2, statistic.float() / 2) > 1e-4


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.8},
        {"frequency_penalty": 0.3},
        {"presence_penalty": 1.1},
        {"min_tokens": 4, "stop_token_ids": (BEST[0], BEST[1], BEST[0])},
        {
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.2,
            "presence_penalty": -0.3,
            "logit_bias": {9: 5.0, 41: 4.0},
            "min_tokens": 3,
            "stop_token_ids": (9,),
        },
    ],
)
def test_greedy_follows_the_adjusted_scores(fields):
    sampler = make_sampler(2)
    params = admit(sampler, 1, temperature=0, **fields)

    reply = generate(sampler, 1, 30)

    assert reply == [expected_scores(params, reply[:i]).argmax().item() for i in range(30)]
    assert sampler.state.tokens[:, 0].tolist() == [0, reply[-1]]


def test_a_preempted_request_continues_alike_in_another_slot():
    sampler = make_sampler(3)
    fields = {"top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    admit(sampler, 1, **fields)
    reply = generate(sampler, 1, 40)

    admit(sampler, 2, reply[:15], **fields)

    assert generate(sampler, 2, 25, done=15) == reply[15:]


def test_draws_depend_on_the_seed_and_not_on_batch_mates():
    sampler = make_sampler(3)
    admit(sampler, 1, top_p=0.8, seed=2**63 - 1)
    admit(sampler, 2, top_p=0.8, seed=2**63 - 2)

    together = [draw(sampler, [2, 0, 1], [len(PROMPT) + i] * 3) for i in range(20)]

    assert [tokens[2] for tokens in together] == generate(sampler, 1, 20) != [tokens[0] for tokens in together]


@pytest.mark.parametrize("fields", [{}, {"logit_bias": {BEST[-1]: 0.1}}])
def test_a_slot_forgets_its_last_request(fields):
    sampler = make_sampler(2)
    admit(sampler, 1, logit_bias={BEST[5]: 50.0}, presence_penalty=2.0, min_tokens=9, stop_token_ids=(BEST[0],))
    assert generate(sampler, 1, 2) == [BEST[5]] * 2

    admit(sampler, 1, temperature=0, min_tokens=9, **fields)

    assert generate(sampler, 1, 2) == [BEST[0]] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-40, "top_k": 2**70},
        {"temperature": 1e300, "top_k": 1},
        {"top_p": 1e-300},
        {"min_p": 1.0},
        {"temperature": 0, "min_tokens": 5, "stop_token_ids": (VOCAB + 5,)},
        {"repetition_penalty": 1e300, "top_k": 1},
    ],
)
def test_extreme_parameters_leave_the_best_token(fields):
    sampler = make_sampler(2)
    admit(sampler, 1, **fields)

    assert draw(sampler, [1], [len(PROMPT)]) == [BEST[0]]


def test_a_request_with_every_token_suppressed_fails_alone():
    sampler = make_sampler(3)
    admit(sampler, 1, min_tokens=1, stop_token_ids=tuple(range(VOCAB)))
    admit(sampler, 2, temperature=0)

    assert draw(sampler, [1, 2], [len(PROMPT)] * 2) == [-1, BEST[0]]
    assert sampler.state.tokens[:, 0].tolist() == [0, 0, BEST[0]]
