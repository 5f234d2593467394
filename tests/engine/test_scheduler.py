import math

import pytest

from pronk_engine import Logprobs
from pronk_engine.step import StepResult
from tests.engine.simulation import EOS, LINK_SECONDS, POISON, VOCABULARY, Simulation


def counts(sim: Simulation) -> list[list[int]]:
    return [[chunk.count for chunk in step.chunks] for step in sim.steps]


def test_under_fcfs_decodes_go_first_and_prompts_share_the_rest_in_order() -> None:
    sim = Simulation(budget=8, policy="fcfs")
    sim.add(range(2), max_tokens=4)
    sim.add(range(10, 26))
    sim.add(range(30, 35), priority=-1)
    sim.drain()

    assert counts(sim) == [[2, 6], [1, 7], [1, 3, 4], [1, 1]]


@pytest.mark.parametrize("budget", [1, 2])
def test_a_budget_below_the_number_of_requests_serves_them_in_order(budget: int) -> None:
    sim = Simulation(budget=budget, slots=8, steps_in_flight=2)
    runs = [sim.add([first, 1, 2], max_tokens=3) for first in range(6)]
    sim.drain()

    first_tokens_at = [run.outputs[0].prefill.finished_at for run in runs]
    assert first_tokens_at == sorted(first_tokens_at)
    assert all(len(run.tokens) == 3 for run in runs)


def test_a_decode_is_planned_before_its_token_is_known() -> None:
    sim = Simulation(steps_in_flight=2)
    sim.finish(range(3), max_tokens=3)

    assert [list(step.chunks[0].tokens) for step in sim.steps] == [[0, 1, 2], [], []]


def test_a_stop_token_ends_the_reply_although_another_step_is_in_flight() -> None:
    sim = Simulation(steps_in_flight=2)
    free = sim.finish(range(3), max_tokens=8)
    stopped = sim.finish(range(3), max_tokens=8, stop_token_ids=(free.tokens[2],))

    assert stopped.tokens == free.tokens[:3]
    assert stopped.outputs[-1].finish_reason == "stop"


def test_the_runner_is_given_a_seed_and_every_stop_token() -> None:
    sim = Simulation()
    sim.add([1], seed=None, stop_token_ids=(7,), ignore_eos=False)
    sim.add([1], seed=5, stop_token_ids=(7,), ignore_eos=True)
    sim.plan()

    unseeded, seeded = (admission.sampling for admission in sim.steps[0].admissions)
    assert 0 <= unseeded.seed < 2**63 and unseeded.stop_token_ids == (7, EOS)
    assert seeded.seed == 5 and seeded.stop_token_ids == (7,)


def test_min_tokens_outlasts_the_stop_tokens() -> None:
    run = Simulation().finish(range(3), max_tokens=20, min_tokens=5, stop_token_ids=tuple(range(1, VOCABULARY)))

    assert run.tokens[:5] == [0] * 5 and len(run.tokens) == 6


def test_a_reply_ends_with_the_context() -> None:
    run = Simulation(pages=3, steps_in_flight=2).finish(range(5), max_tokens=None)

    assert len(run.tokens) == 7 and run.outputs[-1].finish_reason == "length"


def test_max_tokens_0_scores_a_prompt_that_fills_the_context() -> None:
    (output,) = Simulation(pages=3, budget=5).finish(range(12), max_tokens=0, prompt_logprobs=0).outputs

    assert (output.token, output.finish_reason, len(output.prefill.logprobs)) == (None, "length", 11)


def test_an_abort_frees_the_slot_and_pages_at_once() -> None:
    sim = Simulation(slots=1, steps_in_flight=2)
    running, queued, last = (sim.add(range(first, first + 9), max_tokens=20) for first in range(3))
    sim.plan()
    sim.abort(running)
    sim.abort(queued)
    sim.abort(running)

    assert (sim.pages_in_use, sim.scheduler.stats.running, sim.scheduler.stats.waiting) == (0, 0, 1)
    sim.drain()
    assert running.outputs == queued.outputs == [] and len(last.tokens) == 20


def test_non_finite_logits_fail_one_request_and_leave_nothing_cached() -> None:
    sim = Simulation(steps_in_flight=2)
    bad, good = sim.add([*range(8), POISON], max_tokens=5), sim.add(range(20, 25), max_tokens=5)
    sim.drain()

    assert [output.error is not None for output in bad.outputs] == [True]
    assert len(good.tokens) == 5
    assert sim.finish(range(9)).cached_tokens == 0


def test_a_prompt_score_of_nan_fails_the_request() -> None:
    sim = Simulation()
    sim.add([1, 2], max_tokens=0, prompt_logprobs=0)
    sim.plan()

    (output,) = sim.scheduler.complete(StepResult({}, {}, {0: [Logprobs(math.nan, [])]}, 0.0))
    assert "not finite" in output.error


def test_prefill_starts_when_the_device_is_free_and_sums_link_time_from_then() -> None:
    sim = Simulation(budget=4, steps_in_flight=2)
    sim.now = 10.0
    first, second = sim.add(range(4)), sim.add(range(10, 20))
    sim.drain()

    assert (first.outputs[0].prefill.started_at, first.outputs[0].prefill.finished_at) == (10, 11)
    prefill = second.outputs[0].prefill  # planned at 10, behind the first
    assert (prefill.started_at, prefill.finished_at, prefill.modelled_link_seconds) == (11, 14, 3 * LINK_SECONDS)


def test_the_youngest_is_preempted_once_and_waits_for_room() -> None:
    sim = Simulation(pages=6)
    old, young = sim.add(range(4), max_tokens=18), sim.add(range(10, 14), max_tokens=18)
    sim.advance(18)

    assert old.ended and not young.ended
    sim.drain()
    assert len(young.tokens) == 18 and sim.scheduler.stats.preemptions == 1


def test_a_request_is_not_admitted_into_the_pages_that_decodes_are_about_to_need() -> None:
    sim = Simulation(pages=4)
    sim.add(range(8), max_tokens=4)
    sim.add(range(10, 18), max_tokens=4)
    sim.drain()

    assert sim.scheduler.stats.preemptions == 0


def test_a_preempted_request_scores_each_prompt_token_once() -> None:
    sim = Simulation(page_size=2, pages=12, budget=2)
    sim.add([50], max_tokens=20)
    scored = sim.add(range(16), prompt_logprobs=0)
    while not sim.scheduler.stats.preemptions:
        sim.advance(1)

    assert scored.outputs == []
    sim.drain()
    assert len(scored.outputs[0].prefill.logprobs) == 15


def test_a_request_that_does_not_fit_is_not_looked_up_again_each_step(monkeypatch) -> None:
    sim = Simulation(pages=8)
    sim.add(range(4), max_tokens=12)
    sim.add(range(10, 40))
    sim.advance(2)
    lookups = []
    monkeypatch.setattr(sim.scheduler.cache.pages, "match", lambda digests: lookups.append(digests) or [])
    sim.advance(9)

    assert lookups == [] and sim.scheduler.stats.waiting == 1


def test_a_prefix_hit_is_whole_pages_and_leaves_a_token_to_compute() -> None:
    sim = Simulation()
    sim.finish(range(12))

    assert sim.finish(range(12)).cached_tokens == 8
    assert sim.finish(range(13)).cached_tokens == 12
    assert sim.finish([*range(7), 90, 91]).cached_tokens == 4
    assert sim.finish(range(4, 13)).cached_tokens == 0  # the same pages, after another prefix
    assert sim.finish(range(12), prompt_logprobs=0).cached_tokens == 0
    assert (sim.scheduler.stats.prefix_queries, sim.scheduler.stats.prefix_hits) == (67, 24)


def test_nothing_is_reused_with_prefix_caching_off() -> None:
    sim = Simulation(prefix_caching=False, snapshots=2)
    sim.finish(range(12), max_tokens=8)

    assert sim.finish(range(12)).cached_tokens == 0
    assert not any(chunk.snapshot_slot for step in sim.steps for chunk in step.chunks)


def test_eviction_takes_the_end_of_the_least_recently_used_prefix() -> None:
    sim = Simulation(pages=5)
    sim.finish(range(9))
    sim.finish(range(20, 29))
    sim.finish(range(9))
    sim.finish(range(40, 45))

    assert sim.finish(range(20, 29)).cached_tokens == 4


def test_a_prefix_outlives_the_request_whose_copy_of_it_was_evicted() -> None:
    sim = Simulation(pages=8)
    sim.add(range(9))
    sim.add(range(9), max_tokens=3, prompt_logprobs=0)  # which needs pages of its own
    sim.advance(1)
    sim.finish(range(20, 37))

    assert sim.finish(range(9)).cached_tokens == 8


def test_a_request_that_fits_only_by_sharing_joins_once_the_prefix_is_planned() -> None:
    sim = Simulation(pages=8)
    first, second = sim.add(range(17), max_tokens=8), sim.add([*range(16), 90])
    sim.advance(2)

    assert second.cached_tokens == 16 and not first.ended


def test_a_prefix_hit_stops_at_the_last_state_snapshot() -> None:
    sim = Simulation(snapshots=2)
    sim.finish(range(10))  # leaves a snapshot at token 8

    longer = sim.finish(range(14))
    forked = sim.finish([*range(6), 90, 91, 92])

    assert longer.cached_tokens == 8
    assert forked.cached_tokens == 0  # its first page matches, but no state was saved there
    assert sim.pages_in_use == 0


def test_a_shared_system_prompt_gets_a_snapshot_when_it_is_seen_again() -> None:
    sim = Simulation(snapshots=4)
    runs = [sim.finish([*range(8), *[question] * 6]) for question in (50, 60, 70)]

    assert [run.cached_tokens for run in runs] == [0, 0, 8]
    assert counts(sim) == [[14], [8], [6], [6]]  # only the chunk with two snapshots in it is cut


@pytest.mark.parametrize("budget", [5, 64])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("snapshots", [None, 8])
def test_requests_that_arrive_together_compute_a_common_prefix_once(snapshots, steps_in_flight, budget) -> None:
    sim = Simulation(pages=32, snapshots=snapshots, steps_in_flight=steps_in_flight, budget=budget)
    runs = [sim.add([*range(18), *[question] * length]) for question, length in ((50, 14), (60, 3), (70, 9), (80, 1))]
    sim.drain()

    assert sorted(run.cached_tokens for run in runs) == [0, 16, 16, 16]
    assert sum(map(sum, counts(sim))) == sum(len(run.prompt) for run in runs) - 3 * 16


def test_a_request_that_waited_for_a_prefix_reads_it_itself_if_the_other_is_aborted() -> None:
    sim = Simulation(budget=4, snapshots=4)
    first, second = sim.add([*range(16), 50]), sim.add([*range(16), 60])
    sim.advance(2)
    sim.abort(first)
    sim.drain()

    assert len(second.tokens) == 1


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("snapshots", [None, 4])
@pytest.mark.parametrize(("turn", "reply"), [(4, 2), (8, 4), (3, 1), (5, 7), (1, 3)])
def test_each_of_twenty_turns_reuses_all_but_a_page(turn, reply, snapshots, steps_in_flight) -> None:
    sim, history = Simulation(pages=64, snapshots=snapshots, steps_in_flight=steps_in_flight), []
    for number in range(20):
        run = sim.finish([*history, *[number] * turn], max_tokens=reply)

        assert run.cached_tokens >= len(history) - sim.capacity.page_size
        history = run.prompt + run.tokens


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_long_reply_keeps_one_snapshot_from_which_the_next_turn_starts(steps_in_flight: int) -> None:
    sim = Simulation(snapshots=2, steps_in_flight=steps_in_flight)
    turn = sim.finish(range(6), max_tokens=20)

    assert sim.finish([*turn.prompt, *turn.tokens, 1]).cached_tokens == 24
    assert sim.finish(range(6)).cached_tokens == 4  # the prompt's snapshot was not pushed out


def test_the_least_recently_used_snapshot_is_evicted() -> None:
    sim = Simulation(snapshots=2)
    for first in (0, 10, 0, 20):
        sim.finish(range(first, first + 5))

    assert sim.finish(range(5)).cached_tokens == 4
    assert sim.finish(range(10, 15)).cached_tokens == 0
