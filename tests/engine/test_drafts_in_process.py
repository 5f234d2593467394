"""The real scheduler and runner give the same replies with drafts as without, on checkpoints that count.

A fault in the draft layer's cache changes no reply, so its logits are compared with the reference's too.
"""

import functools
import re
from itertools import pairwise

import pytest

from pronk_engine import SamplingParams
from pronk_engine.grammar import Grammars
from tests.engine.checkpoints import misguessed, random_tokens, tiny_glm, write_checkpoint, write_drafting_twin
from tests.engine.draft_reference import DraftReference, DraftSpy
from tests.engine.in_process import InProcess
from tests.engine.test_grammar import EOS, tokenizer  # noqa: F401

VOCAB, CONTEXT = 511, 96
LIMITS = {"max_model_len": CONTEXT, "max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 64}
GREEDY = {"temperature": 0}


class Asker:
    """Gives each request the next seed, and keeps the replies."""

    def __init__(self, engine, limits):
        engine.restart(**limits)
        self.engine, self.replies = engine, []

    def __call__(self, *requests):
        """Runs them together. Each is a prompt, some sampling parameters and perhaps a constraint."""
        batch = [
            (prompt, SamplingParams(**{"seed": seed, "logprobs": 3, "ignore_eos": True} | sampling), *constraint)
            for seed, (prompt, sampling, *constraint) in enumerate(requests, len(self.replies))
        ]
        self.replies += (replies := self.engine.run(batch))
        return replies


class Checkpoints:
    def __init__(self, parent):
        plain = write_checkpoint(parent / "plain", tiny_glm(layers=4))
        self.folders = {each: write_drafting_twin(plain, parent / each, each) for each in ("all", "some", "none")}
        self.references = {each: DraftReference(folder) for each, folder in self.folders.items()}
        # The three differ only in their draft layers.
        self.references["some"].outputs = self.references["none"].outputs = self.references["all"].outputs
        self.undrafted = InProcess(self.folders["all"], **LIMITS)
        self.expected = functools.cache(self._expected)

    def _expected(self, scenario):
        scenario(ask := Asker(self.undrafted, {}))
        for reply in ask.replies:
            want = self.references["all"].logprobs(reply.tokens, len(reply.logprobs))
            assert reply.logprobs == pytest.approx(want, abs=1e-3)
        return ask.replies

    def compare(self, scenario, accepts, drafts, ranks=1, **limits):
        """Plays `scenario(ask)` with drafts and without. Returns the replies, the stats and the steps with them."""
        options = LIMITS | {"num_speculative_tokens": drafts, "speculative_backoff": False}
        engine, steps = InProcess(self.folders[accepts], ranks, **options), []
        spy, launch = DraftSpy(engine.runner), engine.runner.launch
        engine.runner.launch = lambda step, masks: steps.append(step) or launch(step, masks)
        scenario(ask := Asker(engine, limits))
        for seed, (got, want) in enumerate(zip(ask.replies, self.expected(scenario), strict=True)):
            assert (got.tokens, got.finish_reason) == (want.tokens, want.finish_reason)
            assert got.logprobs == pytest.approx(want.logprobs, abs=1e-4)
            for own, other in zip(got.tops, want.tops, strict=True):
                assert dict(own) == pytest.approx(dict(other), abs=1e-4)
            assert self.references[accepts].errors(got.tokens, spy.take(seed)).abs().max() < 1e-3
        assert engine.scheduler.stats.pages_in_use == 0
        return ask.replies, engine.scheduler.stats, steps


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("glm")).compare


def ending(token, length):
    """A prompt whose greedy reply counts on from `token`."""
    return [*random_tokens(length - 1, seed=length), token]


def greedy(ask):
    ask((ending(100, 40), GREEDY | {"max_tokens": 16}))


@pytest.mark.parametrize("drafts", [1, 3, 7])
@pytest.mark.parametrize("accepts", ["all", "some", "none"])
def test_greedy_replies_are_unchanged_and_accept_what_the_checkpoint_is_built_to(compare, accepts, drafts):
    [reply], stats, _ = compare(greedy, accepts, drafts)

    wrong = {"all": [False] * VOCAB, "some": misguessed(VOCAB).tolist(), "none": [True] * VOCAB}[accepts]
    token, checked, accepted = 101, [], []
    while token < 115:  # the last token needs no draft
        checked.append(min(drafts, 115 - token))
        accepted.append([*wrong[token : token + checked[-1]], True].index(True))
        token += accepted[-1] + 1
    assert reply.tokens[40:] == list(range(101, 117))
    assert (stats.draft_checks, stats.draft_tokens) == (len(checked), sum(checked))
    assert stats.accepted_by_position == tuple(sum(each > place for each in accepted) for place in range(drafts))
    assert (0 < stats.accepted_tokens < stats.draft_tokens) == (accepts == "some")


def seeded(ask):
    samplings = {}, {"temperature": 1.2, "top_p": 0.8, "min_p": 0.002}, {"temperature": 2.0, "top_k": 4}
    ask(*((random_tokens(13 + 14 * index), each | {"max_tokens": 10}) for index, each in enumerate(samplings)))


@pytest.mark.parametrize("drafts", [1, 3, 7])
@pytest.mark.parametrize("accepts", ["all", "some", "none"])
def test_seeded_replies_are_unchanged(compare, accepts, drafts):
    replies, stats, _ = compare(seeded, accepts, drafts)

    assert all(any(b != a + 1 for a, b in pairwise(reply.tokens[-11:])) for reply in replies)
    # A draft is drawn with the noise that checks it, so even a layer that is wrong when greedy is right at times.
    assert 0 < stats.accepted_tokens < stats.draft_tokens


def test_two_ranks_give_the_same_replies(compare):
    _, stats, _ = compare(seeded, "some", 3, ranks=2)

    assert 0 < stats.accepted_tokens < stats.draft_tokens


def later_turns(ask):
    # Replies that pass position 48 at each place in a check.
    firsts = ask(*((ending(10 * length, length), GREEDY | {"max_tokens": 11}) for length in range(41, 45)))
    ask(*((first.tokens + random_tokens(3), {"max_tokens": 4}) for first in firsts))


@pytest.mark.parametrize(("accepts", "drafts"), [("all", 3), ("some", 7), ("none", 3)])
def test_a_later_turn_starts_from_a_snapshot_that_was_taken_during_a_check(compare, accepts, drafts):
    replies, _, steps = compare(later_turns, accepts, drafts)

    assert [reply.cached_tokens for reply in replies[4:]] == [48] * 4
    assert sum(chunk.snapshot_at == 48 and chunk.drafts > 0 for step in steps for chunk in step.chunks) >= 4


def forks(ask):
    shared, sampling = random_tokens(48), GREEDY | {"max_tokens": 5}
    [whole] = ask((shared, sampling))
    for prompt in whole.tokens, [*shared, 7], [*shared, 7, 8], whole.tokens[:50]:
        ask((prompt, sampling))


def test_a_prompt_that_forks_at_a_page_boundary_does_not_share_the_page_before_it(compare):
    replies, _, _ = compare(forks, "some", 3)

    # That page holds the draft layer's row for position 47, which was made from the token at 48.
    assert [reply.cached_tokens for reply in replies] == [0, 48, 32, 48, 48]


def crowd(ask):
    samplings = GREEDY, {}, {"frequency_penalty": 1.0, "logit_bias": {7: 9.0, 8: 9.0}}
    ask(*((ending(200 + index, 28 + index), each | {"max_tokens": 26}) for index, each in enumerate(samplings)))


@pytest.mark.parametrize(("accepts", "drafts"), [("all", 7), ("some", 3)])
def test_preemption_changes_nothing(compare, accepts, drafts):
    _, stats, _ = compare(crowd, accepts, drafts, pages=9)

    assert stats.preemptions > 0 and stats.accepted_tokens > 0


def short_and_long(ask):
    ask((ending(100, 5), GREEDY | {"max_tokens": 16}), (random_tokens(70), {"max_tokens": 5, "prompt_logprobs": 0}))


def test_a_prompt_is_read_and_scored_beside_checks(compare):
    [_, long], _, steps = compare(short_and_long, "some", 3, max_num_batched_tokens=19)

    assert len(long.logprobs) == 69 + 5
    assert sum(any(c.drafts for c in step.chunks) and any(c.scored for c in step.chunks) for step in steps) > 2


def penalised(ask):
    # The bias makes two tokens repeat, so that a check's own drafts count towards the penalties of its later ones.
    biased = {"logit_bias": {7: 10.0, 8: 9.0}, "max_tokens": 14}
    penalties = {"frequency_penalty": 1.3}, {"presence_penalty": 2.0}, {"repetition_penalty": 1.5}
    ask(*((ending(100, 9), biased | each | {"temperature": heat}) for each in penalties for heat in (0, 1)))


@pytest.mark.parametrize(("accepts", "drafts"), [("all", 7), ("some", 3)])
def test_penalties_count_accepted_drafts_and_no_others(compare, accepts, drafts):
    replies, stats, _ = compare(penalised, accepts, drafts)

    assert all(reply.tokens.count(7) > 1 for reply in replies)
    assert any(len(set(reply.tokens[9:])) > 2 for reply in replies)
    assert stats.draft_checks < stats.accepted_tokens < stats.draft_tokens


def stop_tokens(ask):
    ask(*((ending(100, 9), GREEDY | {"stop_token_ids": (100 + length,)}) for length in range(1, 7)))


def min_tokens(ask):
    eager = GREEDY | {"stop_token_ids": (7,), "logit_bias": {7: 100.0}}
    ask(*((ending(100, 9), eager | {"min_tokens": length - 1}) for length in range(1, 7)))


def max_tokens(ask):
    ask(*((ending(100, 9), GREEDY | {"max_tokens": length}) for length in range(1, 7)))


def context(ask):
    ask(*(([*random_tokens(CONTEXT - length - 1), 100], GREEDY) for length in range(1, 7)))


@pytest.mark.parametrize(
    ("scenario", "reason"), [(stop_tokens, "stop"), (min_tokens, "stop"), (max_tokens, "length"), (context, "length")]
)
def test_a_reply_can_end_at_any_place_in_a_check(compare, scenario, reason):
    replies, stats, _ = compare(scenario, "all", 3)

    assert [(len(reply.logprobs), reply.finish_reason) for reply in replies] == [(n, reason) for n in range(1, 7)]
    assert stats.accepted_by_position[2] > 0


@pytest.mark.parametrize(("accepts", "drafts"), [("all", 7), ("some", 3)])
def test_grammars_hold_at_every_place_in_a_check(compare, tokenizer, accepts, drafts):  # noqa: F811
    grammars = Grammars(tokenizer.to_str(), VOCAB, [EOS])
    # Counting runs through the digits and the alphabet, so drafts are allowed until it leaves a range.
    patterns, prompt = ["[0-9]{6}-[a-h]{7}", "[0-3]{9}[a-z]{4}", "0123|01x"], ending(tokenizer.token_to_id("/"), 30)

    def constrained(ask):
        rules = [grammars.start(f"start: /{pattern}/") for pattern in patterns]
        samplings = GREEDY, {"temperature": 0.5}, GREEDY
        ask(*zip([prompt] * 3, samplings, rules, strict=True), (prompt, GREEDY | {"max_tokens": 12}))

    replies, _, steps = compare(constrained, accepts, drafts)

    for pattern, reply in zip(patterns, replies, strict=False):
        assert re.fullmatch(pattern, tokenizer.decode(reply.tokens[30:-1])) and reply.tokens[-1] == EOS
    assert any(step.masked and all(chunk.drafts for chunk in step.chunks) for step in steps)
