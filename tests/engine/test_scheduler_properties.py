"""Random traffic on a scarce cache. `Simulation` checks each step, and each reply against a run alone."""

import random

import pytest

from pronk_engine.scheduler.costs import Costs
from tests.engine.simulation import POISON, VOCABULARY, Simulation


def random_simulation(rng: random.Random, stateful: bool, steps_in_flight: int, drafting: bool) -> Simulation:
    drafts = {}
    if drafting:
        drafts = {"drafts": rng.choice([1, 3, 7]), "acceptance": rng.choice([0.0, 0.5, 0.8, 1.0])}
        if rng.random() < 0.4:  # with steps that cost something, so that the depth varies
            drafts |= {"backoff": True, "costs": Costs(weights=[4e-4, 1e-4, *[0.0] * 8])}
    return Simulation(
        page_size=rng.choice([1, 2, 4, 4]),
        pages=rng.randint(3, 20),
        slots=rng.randint(1, 8),
        budget=rng.choice([1, 2, 3, 5, 8, 16, 64]),
        snapshots=rng.choice([0, 1, 2, 3, 8]) if stateful else None,
        steps_in_flight=steps_in_flight,
        prefix_caching=rng.random() < 0.9,
        policy=rng.choice(["shortest", "shortest", "fcfs", "priority"]),
        **drafts,
    )


def add_random_request(rng: random.Random, sim: Simulation) -> None:
    context = sim.capacity.max_model_len
    prompt = []
    if sim.runs and rng.random() < 0.8:  # a repeat, a fork or the next turn
        earlier = rng.choice(sim.runs[-6:])
        prompt = [token for token in earlier.prompt if token != POISON] + earlier.tokens
        prompt = prompt[: rng.choice([len(prompt), len(earlier.prompt), rng.randint(0, len(prompt))])]
    prompt += [rng.randrange(3) for _ in range(rng.randint(not prompt, 6))]
    prompt = prompt[: rng.choice([context // 2, context])]
    if rng.random() < 0.03:
        prompt[-1] = POISON
    room = context - len(prompt)
    max_tokens = rng.choice([0, 1, None, rng.randint(0, room), min(room, 8)]) if room else 0
    sim.add(
        prompt,
        max_tokens=max_tokens,
        min_tokens=rng.choice([0, rng.randint(0, max_tokens or 0)]),
        seed=rng.randrange(2),
        priority=rng.choice([0, 0, -1, 1]),
        ignore_eos=rng.random() < 0.5,
        stop_token_ids=tuple(rng.sample(range(VOCABULARY), rng.choice([0, 10]))),
        presence_penalty=rng.choice([0.0, 1.0]),
        grammar=rng.choice([None, None, "shift"]),
        mask_seconds=rng.choice([0.0, 0.001, 0.1, 1.0]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )


def play(rng: random.Random, sim: Simulation) -> None:
    arrival_rate, abort_rate = rng.choice([0.1, 0.3, 0.8]), rng.choice([0.0, 0.05, 0.2])
    while len(sim.runs) < 30:
        while rng.random() < arrival_rate:
            add_random_request(rng, sim)
        if rng.random() < 0.8:  # otherwise a result or an abort comes before the next plan
            sim.plan()
        if sim.runs and rng.random() < abort_rate:
            sim.abort(rng.choice([run for run in sim.runs if not run.ended][:4] or sim.runs))
        if sim.in_flight and rng.random() < 0.8:
            sim.complete()
    sim.drain()


@pytest.mark.parametrize("drafting", [False, True], ids=["plain", "drafts"])
@pytest.mark.parametrize("steps_in_flight", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("stateful", [False, True], ids=["paged", "stateful"])
def test_replies_equal_a_run_alone_and_nothing_leaks_or_starves(
    stateful: bool, steps_in_flight: int, drafting: bool
) -> None:
    preemptions = prefix_hits = accepted = 0
    for seed in range(70 if drafting else 250):
        rng = random.Random(seed)
        sim = random_simulation(rng, stateful, steps_in_flight, drafting)
        try:
            play(rng, sim)

            stats, cache = sim.scheduler.stats, sim.scheduler.cache
            assert all(run.ended for run in sim.runs)
            assert (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)
            assert sorted(cache.free_slots) == list(range(1, sim.capacity.max_num_seqs + 1))
            assert cache.snapshots.available == sim.capacity.snapshots
            assert not any(vars(cache.forks).values())
        except Exception as error:
            error.add_note(f"seed {seed}: {sim.capacity}")
            raise
        preemptions += stats.preemptions
        prefix_hits += stats.prefix_hits
        accepted += stats.accepted_tokens

    enough = prefix_hits > 1000 and accepted > 1000 if drafting else prefix_hits > 5000
    assert preemptions > (50 if drafting else 100) and enough, "the traffic no longer tests what it should"
