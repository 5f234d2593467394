"""Times a few steps of random tokens before the first request, to give the cost model its start."""

import random
from collections.abc import Callable
from itertools import count

from pronk_engine.request import SamplingParams
from pronk_engine.scheduler.budget import draft_room
from pronk_engine.scheduler.costs import Costs, Load
from pronk_engine.step import Admission, Capacity, Chunk, Step

ENOUGH_SECONDS = 0.125  # after a step this long, larger ones are extrapolated
MOST_SEQS = 64
CHECKED_SEQS = (1, 4, 16, 64)  # each is timed with and without drafts, since back-off compares the two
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
    for seqs in CHECKED_SEQS:
        room = min(draft_room(capacity, seqs, prompts=False), context - 3)
        if room > 0 and seqs <= min(quick, capacity.max_num_seqs):
            samples += [_time_checks(capacity, run, rng, seqs, depth) for depth in (0, room)]
    return Costs.fit(capacity.step_sizes, samples)


def _time_checks(
    capacity: Capacity, run: Callable[[Step], float], rng: random.Random, seqs: int, depth: int
) -> tuple[Load, float]:
    """The better of two runs of a step that checks `depth` drafts, each after a step that makes them."""
    slots, pages = range(1, seqs + 1), list(range(1, 1 - (2 + depth) // -capacity.page_size))
    admissions = [Admission(slot, SamplingParams(seed=slot), 1, [], 0) for slot in slots]

    def once() -> float:
        prompts = [Chunk(slot, 0, 1, [rng.randrange(capacity.vocab_size)], pages, True) for slot in slots]
        run(Step(admissions, prompts, drafts=depth))
        return run(Step([], [Chunk(slot, 1, 1 + depth, (), (), True, drafts=depth) for slot in slots], drafts=depth))

    return Load.of_decodes(seqs, seqs, depth), min(once(), once())
