"""Speculative decoding in the scheduler: on the simulated device, on a virtual clock, and against llguidance."""

import pytest
from llguidance import LLParserLimits
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pronk_engine import SamplingParams, grammar
from pronk_engine.grammar import Grammars
from pronk_engine.scheduler import Scheduler
from pronk_engine.step import StepResult
from tests.engine.simulation import Simulation
from tests.engine.traffic import Arrival, Traffic, poisson

A, B, C, EOS = 64, 65, 66, 257


def checks(sim):
    return [[chunk.drafts for chunk in step.chunks] for step in sim.steps]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_accepted_drafts_save_steps_and_never_pass_the_limit(steps_in_flight):
    sim = Simulation(drafts=3, steps_in_flight=steps_in_flight)
    run = sim.finish(range(3), max_tokens=11)

    assert len(run.tokens) == 11 and checks(sim) == [[0], [3], [3], [1]]
    stats = sim.scheduler.stats
    assert (stats.draft_checks, stats.draft_tokens, stats.accepted_tokens) == (3, 7, 7)
    assert stats.accepted_by_position == (3, 2, 2)


def test_the_first_check_is_planned_ahead_and_nothing_is_planned_behind_a_check():
    sim = Simulation(drafts=3, steps_in_flight=2)
    sim.add(range(3), max_tokens=20)
    sim.advance(1)
    sim.add(range(10, 13))
    sim.plan()

    assert checks(sim) == [[0], [3]] and sim.scheduler.patience == 0


def test_a_stop_token_among_accepted_drafts_ends_the_reply_there():
    sim = Simulation(drafts=3)
    free = sim.finish(range(3), max_tokens=8)
    stopped = sim.finish(range(3), max_tokens=8, stop_token_ids=(free.tokens[2],))

    assert stopped.tokens == free.tokens[:3] and stopped.outputs[-1].finish_reason == "stop"


def test_a_request_fails_after_the_good_tokens_of_its_step():
    sim = Simulation(drafts=3)
    sim.device.fails_at = 5
    run = sim.finish(range(3), max_tokens=8)

    assert len(run.tokens) == 3 and "not finite" in run.outputs[-1].error and len(sim.steps) == 2


@pytest.mark.parametrize("snapshots", [None, 4])
def test_a_page_is_shared_only_if_the_token_after_it_is_too(snapshots):
    sim = Simulation(drafts=1, snapshots=snapshots)
    sim.finish(range(9))

    assert sim.finish(range(11)).cached_tokens == 8
    assert sim.finish([*range(8), 50, 51]).cached_tokens == (0 if snapshots else 4)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_prompt_of_whole_pages_is_saved_for_the_next_turn(steps_in_flight):
    sim = Simulation(drafts=3, snapshots=4, steps_in_flight=steps_in_flight)
    run = sim.finish(range(8), max_tokens=3)

    assert sim.finish(run.prompt + run.tokens).cached_tokens == 8


def test_a_void_snapshot_is_taken_again():
    sim = Simulation(drafts=3, acceptance=0.0, snapshots=4)
    run = sim.finish(range(5), max_tokens=6)

    assert [step.chunks[0].snapshot_at for step in sim.steps[1:4]] == [8, 8, 8]
    assert sim.finish(run.prompt + run.tokens).cached_tokens == 8


def test_a_reply_that_stops_short_of_a_planned_snapshot_keeps_its_last():
    free = Simulation(snapshots=4).finish(range(5), max_tokens=16)
    sim = Simulation(drafts=3, acceptance=0.0, snapshots=4)
    run = sim.finish(range(5), max_tokens=16, stop_token_ids=(free.tokens[5],))

    assert sim.steps[-1].chunks[0].snapshot_at == 12
    assert sim.finish(run.prompt + run.tokens).cached_tokens == 8


def test_drafts_take_no_page_that_a_decode_needs():
    sim = Simulation(drafts=3, acceptance=0.0, pages=4)
    sim.add(range(2), max_tokens=7)
    sim.add(range(10, 12), max_tokens=7)
    sim.drain()

    assert checks(sim)[1:3] == [[1, 1], [0, 0]] and sim.scheduler.stats.preemptions == 0


def test_checks_leave_half_of_a_step_to_prompts():
    sim = Simulation(drafts=7, budget=8, pages=32)
    sim.add([1], max_tokens=40)
    sim.advance(2)
    sim.add(range(10, 30))
    sim.advance(1)

    assert [[chunk.count for chunk in step.chunks] for step in sim.steps[1:]] == [[8], [4, 4]]


def test_slow_masks_mean_fewer_drafts_and_no_rest():
    sim = Simulation(drafts=3)
    sim.add([1], max_tokens=20, grammar="shift", mask_seconds=0.0012)
    sim.add([2], max_tokens=20, grammar="shift")
    sim.advance(3)

    assert checks(sim)[1:] == [[1, 3], [1, 3]]


def test_nothing_is_drafted_that_could_not_be_checked():
    slow, crowded = Simulation(drafts=3), Simulation(drafts=3, budget=4)
    slow.add([1], max_tokens=20, grammar="shift", mask_seconds=0.002)
    crowded.add([1], max_tokens=20)
    crowded.add([2], max_tokens=20)
    slow.advance(4)
    crowded.advance(4)

    assert [step.drafts for step in slow.steps[1:]] == [0, 0, 0]
    assert [step.drafts for step in crowded.steps[1:]] == [1, 1, 1]


def seconds(seqs, reply, **options):
    traffic = Traffic(**options)
    traffic.play([Arrival(0, 100, reply) for _ in range(seqs)])
    return traffic.now


@pytest.mark.parametrize("seqs", [1, 16])
def test_backing_off_costs_little_when_nothing_is_accepted(seqs):
    plain = seconds(seqs, 600)

    assert seconds(seqs, 600, drafts=3) < 1.025 * plain
    assert seconds(seqs, 600, drafts=3, backoff=False) > 1.5 * plain


@pytest.mark.parametrize(("seqs", "acceptance", "best"), [(1, 0.9, 3), (16, 0.8, 3), (1, 0.4, 1)])
def test_backing_off_finds_the_best_depth(seqs, acceptance, best):
    fixed = seconds(seqs, 1000, drafts=best, acceptance=acceptance, backoff=False)

    assert seconds(seqs, 1000, drafts=3, acceptance=acceptance) < 1.04 * fixed


def test_drafting_resumes_when_acceptance_returns():
    traffic = Traffic(drafts=3)
    traffic.play([Arrival(0, 100, 600)])
    assert traffic.dry_steps < 30
    traffic.acceptance = 1.0
    traffic.steps.clear()
    traffic.play([Arrival(0, 100, 600)])

    assert len(traffic.steps) < 100 + 600 / 4


def test_a_step_without_prompts_stays_within_its_graphs():
    traffic = Traffic(drafts=3, acceptance=1.0, backoff=False)
    traffic.play([Arrival(0, 1, 20) for _ in range(200)])

    assert max(tokens for tokens, _ in traffic.steps) == 400


def test_the_forecast_knows_that_drafts_free_slots_sooner():
    traffic = Traffic(drafts=3, acceptance=0.9, max_num_seqs=16)
    arrivals = traffic.play(poisson(50, 300, [1024], 64, slo=1.5))

    waits = sorted(each.ttft for each in arrivals if not each.refusal)
    assert len(waits) < 300 and waits[len(waits) // 2] > 0.9 and waits[int(0.95 * len(waits))] < 1.5


@pytest.fixture
def grammars():
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "bb"]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(vocabulary)}, [("b", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return Grammars(tokenizer.to_str(), 301, [EOS])


@pytest.mark.parametrize(
    "text", ['start: /a*/ "cb"', 'start: x "b"\nx[stop="c"]: /a*/'], ids=["rolls back", "cannot roll back"]
)
@pytest.mark.parametrize(
    ("drafts", "allowed"), [([A, A, C], 3), ([A, 7, A], 1), ([300], 0), ([-1], 0), ([C, B, EOS, A], 2)]
)
def test_masks_after_drafts_are_those_that_the_tokens_would_give(grammars, text, drafts, allowed):
    ahead, plain = grammars.start(text), grammars.start(text)
    ahead.advance(A)
    plain.advance(A)
    expected = plain.masks()
    for token in drafts[:allowed]:
        plain.advance(token)
        expected += plain.masks()

    assert ahead.masks(drafts) == ahead.masks(drafts) == expected
    assert ahead.drafts_within(0) == 0 and ahead.drafts_within(1) > 7


def test_a_rejected_draft_leaves_no_mask_behind(grammars):
    text = 'start: "a" start* "b" | "c" start* "d"'
    ahead, plain = grammars.start(text), grammars.start(text)
    ahead.masks([A, A])  # after which the token "bb" is allowed
    for token in (C, A):
        ahead.advance(token)
        plain.advance(token)

    assert ahead.masks() == plain.masks()


@pytest.mark.parametrize("drawn", [[B], [A, C]], ids=["rejected", "accepted"])
def test_a_draft_that_passes_llguidances_limits_fails_the_request_only_if_accepted(grammars, monkeypatch, drawn):
    monkeypatch.setattr(grammar, "LIMITS", LLParserLimits(max_items_in_row=20, verbose_errors=False))
    text = 'start: "ba" wide | "bb" /b+/\nwide: ' + " | ".join(f"/{chr(0x100 + index)}+/" for index in range(40))
    scheduler = Scheduler(Simulation(drafts=1).capacity)
    scheduler.add(0, [1], SamplingParams(), grammars.start(text))

    for tokens in ([B], drawn):
        assert scheduler.plan() and scheduler.masks()[1] == []
        outputs = scheduler.complete(StepResult({0: tokens}, {}, {}, 0.0, {0: [A]}))

    assert [(each.token, each.param) for each in outputs] == (
        [(B, None)] if drawn == [B] else [(A, None), (None, "grammar")]
    )
    assert drawn != [B] or (scheduler.plan() and scheduler.masks()[1] == [])
