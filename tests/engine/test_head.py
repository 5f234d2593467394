"""Ranks that each hold a slice of the vocabulary, against one rank that holds it all."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.parallel.group import Group
from pronk_engine.request import SamplingParams
from pronk_engine.runner.head import Head
from pronk_engine.step import Admission, Chunk
from tests.engine.in_process import ThreadGroup

VOCAB, HIDDEN, STEPS = 1003, 8, 6
PROMPT = [0, 1, 4]
COMMON = [
    {"temperature": 0},
    {},
    {"top_p": 0.95},
    {"top_p": 0.05, "temperature": 3.0},
    {"min_p": 0.2},
    {"logit_bias": {4: 9.0}, "frequency_penalty": 2.0, "repetition_penalty": 1.3, "top_p": 0.9},
    {"logit_bias": {3: 50.0}, "min_tokens": 3, "stop_token_ids": (3,)},
]
GATHERING = [{"top_k": 3, "top_p": 0.8}, {"logprobs": 2}]


class WatchedGroup(ThreadGroup):
    def __init__(self, *args):
        super().__init__(*args)
        self.sent = []

    def exchange(self, x):
        self.sent.append(x[0].nbytes)
        return super().exchange(x)


def generate(group, requests, vocab=VOCAB, masks=None):
    """Returns each request's tokens, and the rank's sampling state."""
    generator = torch.Generator().manual_seed(0)
    # Small whole numbers make the logits exact however the head is cut, and full of ties.
    table = torch.randint(-2, 3, (vocab, HIDDEN), generator=generator) / 4
    weights = SimpleNamespace(group=group, piece=lambda *_: None, tensor=lambda _: table)
    head = Head(Vocabulary(vocab, HIDDEN, weights, None), len(requests), torch.device("cpu"))
    head.sampler.state.marks.zero_()
    for slot, fields in enumerate(requests):
        head.admit(Admission(slot, SamplingParams(seed=slot, **fields), len(PROMPT), PROMPT, 0))
    steps = []
    for step, hidden in enumerate(torch.randint(-2, 3, (STEPS, 16, HIDDEN), generator=generator).float()):
        chunks = [Chunk(slot, len(PROMPT) - 1 + step, 1, [], [], sample=True) for slot in range(len(requests))]
        steps.append([token for (token,) in head(hidden, chunks, masks)().tokens.values()])
    return list(zip(*steps, strict=True)), head.sampler.state


def on_ranks(ranks, *args, **options):
    board, barrier = [None] * ranks, threading.Barrier(ranks, timeout=20)
    groups = [WatchedGroup(rank, board, barrier) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(lambda group: generate(group, *args, **options), groups)), groups[0].sent


def mask(tokens):
    return [np.packbits(np.isin(range(-(-VOCAB // 32) * 32), tokens), bitorder="little").tobytes()]


@pytest.mark.parametrize(("ranks", "vocab"), [(2, 1024), (3, VOCAB), (4, 5)], ids=["even", "padded", "an empty rank"])
def test_every_rank_draws_what_one_rank_draws(ranks, vocab):
    want, alone = generate(Group(), COMMON + GATHERING, vocab)

    for got, state in on_ranks(ranks, COMMON + GATHERING, vocab)[0]:
        assert got == want
        assert torch.equal(state.tokens, alone.tokens) and torch.equal(state.marks, alone.marks)


def test_neighbours_that_gather_change_no_token():
    [(beside, _), *_], _ = on_ranks(3, COMMON + GATHERING)
    [(without, _), *_], _ = on_ranks(3, COMMON)

    assert beside[: len(COMMON)] == without


def test_masks_reach_across_the_ranks():
    allowed = [334, 335, 669, 670, VOCAB - 1]  # where slices meet, inside a byte
    masks = {0: mask(allowed[:1]), 1: mask(allowed), 2: mask([]), 3: mask(allowed[3:4])}
    requests = [{"temperature": 0}, {"temperature": 9.0}, {}, {"top_p": 0.9}]

    [(got, _), *_], _ = on_ranks(3, requests, masks=masks)

    assert got == generate(Group(), requests, masks=masks)[0]
    assert (set(got[0]), set(got[2]), set(got[3])) == ({334}, {-1}, {670}) and set(got[1]) <= set(allowed)


@pytest.mark.parametrize(
    ("requests", "bytes_a_row"),
    [
        ([{"temperature": 0, "top_k": 5, "top_p": 0.5}, {"min_p": 0.1, "presence_penalty": 1.0}], [512]),
        (COMMON, [512, 256]),
        ([{"top_k": 20}, {"top_k": 3}], [512, 128]),
    ],
)
def test_the_common_path_sends_only_summaries(requests, bytes_a_row):
    _, sent = on_ranks(2, requests, masks={0: mask(range(500))})

    assert sent == bytes_a_row * STEPS


def test_a_simulated_rank_draws_real_tokens():
    replies, _ = generate(Group(0, 4), COMMON + GATHERING)

    assert all(0 <= token < VOCAB for reply in replies for token in reply)
