"""The scheduler under timed arrivals, on a virtual clock and a device that computes nothing.

Step times follow GLM-5.3-Flash's on one of four H200s, by a formula that is not the cost model's.
"""

import math
import random
from array import array
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from pronk_engine import Capacity, SamplingParams
from pronk_engine.runner.buckets import LONG_TOKENS, SHORT_TOKENS
from pronk_engine.scheduler import Scheduler
from pronk_engine.scheduler.calibration import calibrate
from pronk_engine.step import StepResult

LIMITS = {"max_model_len": 2**20, "max_num_seqs": 256, "max_num_batched_tokens": 16_384, "page_size": 128}
LIMITS |= {"pages": 18_000, "stateful": True, "snapshots": 256, "steps_in_flight": 2, "vocab_size": 32_000}
LIMITS |= {"eos_token_ids": (), "step_sizes": SHORT_TOKENS + LONG_TOKENS}


@dataclass
class Arrival:
    at: float
    length: int
    reply: int = 1
    slo: float | None = None
    priority: int = 0
    refusal: object = None
    times: list[float] = field(default_factory=list)  # of its tokens

    @property
    def ttft(self):
        return self.times[0] - self.at


def poisson(rate, count, lengths, reply, slo=None, seed=0):
    rng = random.Random(seed)
    times = np.cumsum([rng.expovariate(rate) for _ in range(count)]).tolist()
    return [Arrival(at, rng.choice(lengths), reply, slo) for at in times]


def p99(arrivals, length):
    return np.percentile([each.ttft for each in arrivals if each.length == length], 99)


class Traffic:
    def __init__(self, policy="shortest", slowdown=1.0, acceptance=0.0, backoff=True, **limits):
        self.capacity = Capacity(**LIMITS | limits)
        self.now, self.slowdown = 0.0, slowdown
        self.acceptance = acceptance  # the chance that a draft is right
        self.dry_steps = 0  # that ended before the next had been planned
        self.steps = []  # (tokens, seconds)
        self._rng, self._count = random.Random(0), 0
        self.costs = calibrate(self.capacity, self.seconds)
        self.scheduler = Scheduler(self.capacity, self.costs, policy=policy, backoff=backoff, clock=lambda: self.now)

    def seconds(self, step):
        tokens = sum(chunk.count for chunk in step.chunks)
        if tokens > sum(1 + chunk.drafts for chunk in step.chunks):
            tokens = next((size for size in self.capacity.step_sizes if size >= tokens), tokens)
        experts = 17e-3 * (1 - math.exp(-tokens / 36))
        indexer = 40e-12 * sum(chunk.count * (chunk.start + chunk.count / 2) for chunk in step.chunks)
        seconds = 3e-3 + math.hypot(experts, 4.5e-6 * tokens) + 10e-6 * tokens + 40e-6 * len(step.chunks) + indexer
        seconds += 0.2e-3 * step.drafts
        return seconds * self.slowdown * self._rng.gauss(1, 0.02)

    def draw(self, chunk):
        accepted = 0
        while accepted < chunk.drafts and self._rng.random() < self.acceptance:
            accepted += 1
        return [0] * (1 + accepted)

    def play(self, arrivals):
        """Their times count from now. Returns once all have ended."""
        for arrival in arrivals:
            arrival.at += self.now
        coming, open_, in_flight, scheduler = deque(arrivals), {}, deque(), self.scheduler
        while True:
            while not (patience := scheduler.patience) and (step := scheduler.plan()):
                self.steps.append((sum(chunk.count for chunk in step.chunks), seconds := self.seconds(step)))
                in_flight.append(((in_flight[-1][0] if in_flight else self.now) + seconds, step))
            if not (coming or in_flight):
                return arrivals
            done, arrives = in_flight[0][0] if in_flight else math.inf, coming[0].at if coming else math.inf
            self.now = min(done, arrives, self.now + patience + 1e-9 if patience else math.inf)
            if self.now == done:
                chunks = in_flight.popleft()[1].chunks
                drawn = {index: self.draw(chunk) for index, chunk in enumerate(chunks) if chunk.sample}
                for output in scheduler.complete(StepResult(drawn, {}, {}, 0.0)):
                    open_[output.request_id].times.append(self.now)
                self.dry_steps += not in_flight and bool(scheduler.stats.running)
            elif self.now == arrives:
                self._count += 1
                open_[self._count] = arrival = coming.popleft()
                prompt, sampling = array("I", [self._count]) * arrival.length, SamplingParams(max_tokens=arrival.reply)
                urgency = {"priority": arrival.priority, "deadline": arrival.slo and arrival.at + arrival.slo}
                arrival.refusal = scheduler.add(self._count, prompt, sampling, **urgency)
