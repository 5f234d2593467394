"""The cost model, the size of steps and deadlines, on a virtual clock."""

import numpy as np
import pytest

from pronk_engine.scheduler.costs import Load
from pronk_engine.step import Chunk, Step
from tests.engine.traffic import Arrival, Traffic, p99, poisson

MIX = [1024] * 9 + [32_768]


def error(traffic, start, tokens):
    load = Load()
    load.add_prompt(start, tokens)
    return abs(traffic.costs.seconds(load) / traffic.seconds(Step([], [Chunk(1, start, tokens, [], [], True)])) - 1)


@pytest.mark.parametrize(("start", "tokens"), [(0, 100), (0, 1000), (0, 5000), (0, 16_384), (100_000, 4096)])
def test_calibration_predicts_steps_that_it_did_not_time(start, tokens):
    assert error(Traffic(), start, tokens) < 0.15


def test_a_lone_prompt_gets_whole_chunks():
    traffic = Traffic()
    traffic.play([Arrival(0, 40_000)])

    assert [tokens for tokens, _ in traffic.steps] == [16_384, 16_384, 7232]


def test_a_lone_prompt_on_a_slow_device_stays_within_the_step_timeout():
    def longest_step(timeout):
        traffic = Traffic(slowdown=50, step_timeout=timeout)
        traffic.play([Arrival(0, 40_000)])
        return max(seconds for _, seconds in traffic.steps)

    assert longest_step(2) < 2 < longest_step(120)


@pytest.mark.parametrize(("limit", "slowdown"), [(100, 1), (50, 1), (100, 2), (100, 0.5)])
def test_a_stream_keeps_its_pace_beside_a_long_prompt_even_if_the_device_changes_speed(limit, slowdown):
    traffic = Traffic(max_step_ms=limit)
    traffic.slowdown = slowdown
    stream, long = traffic.play([Arrival(0, 10, reply=800), Arrival(0.1, 600_000)])

    gaps = np.diff([at for at in stream.times if long.at < at < long.times[0]])[20:] * 1e3
    assert 0.75 * limit < np.median(gaps) and np.percentile(gaps, 99) < 1.1 * limit
    assert traffic.dry_steps < 0.05 * len(traffic.steps)


def test_prompts_advance_even_if_decodes_alone_take_too_long():
    _, prompt = Traffic(max_step_ms=1).play([Arrival(0, 10, reply=100), Arrival(0.1, 1280)])

    assert prompt.ttft < 0.3


def test_a_short_prompt_answers_soon_beside_400_000_tokens():
    alone = Traffic().play([Arrival(0, 400_000)])[0].ttft
    long, short = Traffic().play([Arrival(0, 400_000), Arrival(0.3, 100)])

    assert short.ttft < 0.4 and long.ttft < 1.02 * alone


def test_short_prompts_gain_much_and_long_ones_lose_little_against_fcfs():
    ours, fcfs = (Traffic(policy).play(poisson(11.3, 1000, MIX, 64, seed=1)) for policy in ("shortest", "fcfs"))

    assert p99(ours, 1024) < p99(fcfs, 1024) / 8
    assert p99(ours, 32_768) < p99(fcfs, 32_768) * 1.3


@pytest.mark.parametrize(
    ("lengths", "reply", "capacity", "limits"),
    [
        (MIX, 8, 14, {}),
        ([8192], 8, 7.8, {}),
        ([1024], 64, 14, {"max_num_seqs": 16}),
        ([4096], 64, 7.5, {"pages": 300, "max_model_len": 8192}),
    ],
    ids=["mixed", "even", "short of slots", "short of pages"],
)
def test_at_twice_capacity_those_admitted_meet_their_deadlines(lengths, reply, capacity, limits):
    traffic = Traffic(**limits)
    arrivals = traffic.play(poisson(2 * capacity, 400, lengths, reply, slo=1.5))

    admitted = [each for each in arrivals if not each.refusal]
    timely = sum(each.ttft <= 1.5 for each in admitted)
    assert timely > 0.95 * len(admitted) and timely / traffic.now > 0.85 * capacity
    assert len(admitted) < len(arrivals) and all(each.refusal.late > 0 for each in arrivals if each.refusal)


@pytest.mark.parametrize("length", [100, 1000, 4000])
def test_the_forecast_holds_for_the_small_steps_of_a_cpu(length):
    class Cpu(Traffic):
        def seconds(self, step):
            return 0.035 + sum(each.count * (2.2e-3 + 1e-6 * (each.start + each.count / 2)) for each in step.chunks)

    limits = {"max_num_batched_tokens": 512, "page_size": 16, "step_sizes": (), "max_step_ms": 500}
    traffic = Cpu(steps_in_flight=1, **limits)
    refused, served = traffic.play([Arrival(0, length, slo=1e-9), Arrival(1, length)])

    assert refused.refusal.late == pytest.approx(served.ttft, rel=0.3)


def test_a_burst_of_short_prompts_is_cut_off_before_it_makes_a_long_one_late():
    long, *burst = Traffic().play([Arrival(0, 32_768, slo=1), *(Arrival(0.01, 1024, slo=5) for _ in range(100))])

    assert long.ttft < 1.05
    assert not burst[0].refusal and "earlier request" in burst[-1].refusal.error


def test_nobody_is_refused_for_the_sake_of_a_request_that_will_be_late_anyway():
    traffic = Traffic()
    traffic.slowdown = 3
    long, *short = traffic.play([Arrival(0, 200_000, slo=5), *(Arrival(2 + at / 5, 50, slo=5) for at in range(15))])

    assert long.ttft > 8 and not any(each.refusal for each in short)


def test_under_overload_the_less_urgent_are_refused_first():
    arrivals = poisson(15, 600, [8192], 8, slo=1.5)
    for each in arrivals[::10]:
        each.priority = -1
    Traffic().play(arrivals)

    assert not any(each.refusal for each in arrivals[::10])
    assert np.mean([each.ttft <= 1.5 for each in arrivals if not each.refusal]) > 0.95


def test_an_idle_server_refuses_only_what_it_could_never_do_in_time():
    traffic = Traffic()
    traffic.slowdown = 10
    traffic.play([Arrival(0, 200_000)] + [Arrival(40 + at, 1024) for at in range(20)])
    traffic.slowdown = 1

    long, short = traffic.play([Arrival(0, 100_000, slo=0.1), Arrival(1, 1024, slo=0.1)])
    assert "even with no other request" in long.refusal.error and short.ttft < 0.1
