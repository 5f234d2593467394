"""Whose prompt is read next."""

import pytest

from tests.engine.simulation import Simulation


def order(runs):
    return [run.id for run in sorted(runs, key=lambda run: run.outputs[0].prefill.finished_at)]


def test_the_shortest_goes_first_and_the_oldest_keeps_a_quarter() -> None:
    sim = Simulation(budget=8, pages=32)
    for first, length in ((0, 20), (30, 12), (50, 6)):
        sim.add(range(first, first + length))
    sim.drain()

    by_step = [{chunk.tokens[0]: chunk.count for chunk in step.chunks} for step in sim.steps]
    assert by_step == [{50: 6, 0: 2}, {30: 6, 2: 2}, {36: 6, 4: 2}, {6: 8}, {14: 6}]


def test_what_is_cached_does_not_count_as_work() -> None:
    sim = Simulation(budget=4, pages=32)
    sim.finish(range(41))
    runs = [sim.add(range(50, 90)), sim.add(range(60, 70)), sim.add(range(44))]
    sim.drain()

    assert order(runs) == [3, 2, 1]


def test_a_prompt_moves_up_once_its_shared_part_has_been_read_and_not_before() -> None:
    sim = Simulation(budget=8, pages=64, slots=8, snapshots=8)
    runs = [sim.add([*range(40), 90]), sim.add([*range(40), 91]), sim.add(range(50, 62))]
    sim.advance(6)
    runs += [sim.add(range(70, 90))]
    sim.drain()

    assert order(runs) == [2, 0, 1, 3]


@pytest.mark.parametrize(
    ("policy", "expected"), [("shortest", [3, 2, 1]), ("priority", [2, 3, 1]), ("fcfs", [1, 2, 3])]
)
def test_priority_comes_before_length(policy, expected) -> None:
    sim = Simulation(budget=4, pages=64, policy=policy)
    sim.add(range(60, 160), priority=9)  # takes the oldest's share
    runs = [sim.add(range(6)), sim.add(range(10, 28), priority=-1), sim.add(range(30, 42), priority=-1)]
    sim.drain()

    assert order(runs) == expected


def test_a_long_prompt_is_not_starved_by_a_flood_of_urgent_short_ones() -> None:
    sim = Simulation(budget=8, pages=64, slots=8)
    long = sim.add(range(40), priority=5)
    for _ in range(20):
        for first in range(50, 54):
            sim.add([first] * 3)
        sim.advance(1)

    assert long.ended


def test_short_prompts_pass_one_that_waits_for_pages_but_do_not_delay_it() -> None:
    sim = Simulation(page_size=16, pages=24, slots=16, budget=512)
    holder = sim.add(range(160), max_tokens=12)
    sim.advance(1)
    long, shorts = sim.add(range(200, 440)), []
    while not holder.ended:
        shorts.append(sim.add([len(shorts), 1], max_tokens=14))
        sim.advance(1)
    assert shorts[0].outputs and not long.outputs

    sim.advance(1)
    assert long.ended


def test_preemption_takes_the_least_urgent() -> None:
    sim = Simulation(pages=6)
    old, urgent = sim.add(range(4), max_tokens=18), sim.add(range(10, 14), max_tokens=18, priority=-1)
    sim.advance(18)

    assert urgent.ended and not old.ended
