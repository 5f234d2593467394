"""Times a few steps of random tokens before the first request, to give the cost model its start."""

import random
from collections.abc import Callable
from itertools import count

from pronk_engine.request import SamplingParams
from pronk_engine.scheduler.costs import Costs, Load
from pronk_engine.step import Admission, Capacity, Chunk, Step

ENOUGH_SECONDS = 0.125  # after a step this long, larger ones are extrapolated
MOST_SEQS = 64
FAR_CHUNKS, FAR_TOKENS = 16, 4096  # so far into a context, attention takes enough of a step to be measured


def calibrate(capacity: Capacity, run: Callable[[Step], float]) -> Costs:
    """`run` gives a step's seconds. The steps scribble on slots and pages, so no request may hold any."""
    rng, samples = random.Random(0), []

    def measure(seqs: int, start: int, tokens: int) -> float:
        """The better of two runs, as the first touches cold memory. All sequences use the same pages."""
        slots, pages = range(1, seqs + 1), list(range(1, 1 - (start + tokens) // -capacity.page_size))
        admissions = [Admission(slot, SamplingParams(seed=slot), start + tokens, [], 0) for slot in slots]
        prompts = [rng.choices(range(capacity.vocab_size), k=tokens) for _ in slots]
        seconds = min(
            run(Step(new, [Chunk(slot, start, tokens, prompts[slot - 1], fresh, True) for slot in slots]))
            for new, fresh in ((admissions, pages), ([], []))
        )
        load = Load(seqs, seqs, context=seqs * start) if tokens == 1 else Load()
        if tokens > 1:
            load.add_prompt(start, tokens)
        samples.append((load, seconds))
        return seconds

    context = capacity.max_model_len
    largest, quick = min(capacity.max_num_batched_tokens, context), 1
    for power in count():
        tokens = min(4**power, largest)
        # A lone prompt from its start may have faster kernels than a step under load.
        if measure(1, min(1, context - tokens), tokens) > ENOUGH_SECONDS or tokens == largest:
            break
        quick = tokens
    tokens = max(quick, min(2, largest))
    far = min(max(FAR_CHUNKS * tokens, FAR_TOKENS), context - tokens)
    measure(1, far, tokens)
    for start in (0, far):
        measure(min(quick, capacity.max_num_seqs, MOST_SEQS), start, 1)
    return Costs.fit(capacity.step_sizes, samples)
