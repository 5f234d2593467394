"""The time that the scheduler takes to plan a step, with many requests running and many more waiting.

Usage: python benchmarks/planning.py [--running 512] [--waiting 5000] [--drafts 0]

No model runs: each step's result is made up at once, and a new request joins the queue for each that ends.
All drafts are accepted.
"""

import argparse
import itertools
import random
import time
from array import array
from collections import deque
from statistics import median, quantiles

from pronk_engine import Capacity, SamplingParams
from pronk_engine.child import calm_collector
from pronk_engine.scheduler import Scheduler
from pronk_engine.scheduler.calibration import calibrate
from pronk_engine.step import Step, StepResult

STEPS = 1000
SYSTEM_PROMPT = array("I", range(300))


def seconds(step: Step) -> float:
    """Roughly what GLM-5.3-Flash takes on four H200s."""
    return 0.02 + 13e-6 * sum(chunk.count for chunk in step.chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--running", type=int, default=512)
    parser.add_argument("--waiting", type=int, default=5000)
    parser.add_argument("--drafts", type=int, default=0)
    args = parser.parse_args()
    capacity = Capacity(
        max_model_len=2**20,
        max_num_seqs=args.running,
        max_num_batched_tokens=16_384,
        page_size=128,
        pages=2**17,
        stateful=True,
        snapshots=256,
        steps_in_flight=2,
        vocab_size=32_000,
        eos_token_ids=(),
        step_sizes=tuple(range(512, 10_241, 512)),
        drafts=args.drafts,
    )
    rng, ids, now = random.Random(0), itertools.count(), 0.0
    scheduler = Scheduler(capacity, calibrate(capacity, seconds), clock=lambda: now)
    times: dict[str, list[float]] = {"Plan a step": [], "Take its result": []}
    in_flight: deque[Step] = deque()
    running: list[int] = []
    calm_collector()
    while len(running) < STEPS:
        while scheduler.stats.waiting < args.waiting:
            own = array("I", [request_id := next(ids)]) * (32_768 if rng.random() < 0.1 else 1024)
            scheduler.add(request_id, SYSTEM_PROMPT + own, SamplingParams(max_tokens=rng.randint(64, 1024)))
        started = time.perf_counter()
        step = scheduler.plan()
        planned, stats = time.perf_counter(), scheduler.stats
        in_flight += [step] if step else []
        if not step or len(in_flight) == 2 or any(chunk.drafts for chunk in in_flight[0].chunks):
            now += seconds(earlier := in_flight.popleft())
            drawn = {index: [0] * (1 + chunk.drafts) for index, chunk in enumerate(earlier.chunks) if chunk.sample}
            result = StepResult(drawn, {}, {}, 0.0)
            returned = time.perf_counter()
            scheduler.complete(result)
            if running or stats.running == args.running:
                running.append(stats.running)
                times["Plan a step"].append((planned - started) * 1e3)
                times["Take its result"].append((time.perf_counter() - returned) * 1e3)
    print(f"{STEPS} steps, with a median of {median(running):.0f} running and {args.waiting} waiting")
    for name, values in times.items():
        print(
            f"{name}: median {median(values):.2f} ms, p99 {quantiles(values, n=100)[-1]:.2f}, worst {max(values):.2f}"
        )


if __name__ == "__main__":
    main()
