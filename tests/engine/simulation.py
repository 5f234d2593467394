"""The scheduler against a simulated device, whose "model" is a checksum of what it finds in the cache."""

import itertools
import random
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from pronk_engine import Capacity, Logprobs, Output, SamplingParams
from pronk_engine.scheduler import Scheduler
from pronk_engine.step import Admission, Chunk, Step, StepResult

VOCABULARY = 100
EOS = 99
POISON = 666  # a prompt token after which the logits are not finite
FORBIDDEN = VOCABULARY  # a draft that no grammar allows
LINK_SECONDS = 0.5  # a step


def draw(context: int, position: int, sampling: SamplingParams, stops, history: list[int], replied: int) -> int:
    token = hash((context, position, sampling.seed, *(history if sampling.penalises else ()))) % VOCABULARY
    while replied < sampling.min_tokens and token in stops:
        token = (token + 1) % VOCABULARY
    return token


class Shift:
    """Stands in for a compiled grammar. Its mask is a number that depends on the whole reply, and shifts the draw."""

    ends = ()

    def __init__(self, seconds: float = 0.0) -> None:
        self.each, self.reply = seconds, []

    def advance(self, token: int) -> None:
        self.reply.append(token)

    def drafts_within(self, seconds: float) -> int:
        return max(0, int(seconds / max(self.each, 1e-9)) - 1)

    def masks(self, drafts) -> list[int]:
        allowed = list(itertools.takewhile(lambda token: token != FORBIDDEN, drafts))
        self.seconds = self.each * (1 + len(allowed))
        return [hash((*self.reply, *allowed[:count])) for count in range(1 + len(allowed))]


def score(context: int, token: int) -> Logprobs:
    return Logprobs(-float(hash((context, token)) % 10**9), [])


def run_alone(prompt: list[int], sampling: SamplingParams, capacity: Capacity):
    """(reply, its log-probabilities, the prompt's, finish reason), computed with no scheduler and no cache."""
    stops = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else capacity.eos_token_ids)}
    length = capacity.max_model_len if sampling.max_tokens is None else len(prompt) + sampling.max_tokens
    tokens, rows, state, logprobs, scores = list(prompt), [], 0, [], []
    for position in range(length - 1):
        state = hash((state, tokens[position])) if capacity.stateful else 0
        rows.append(hash((tokens[position], state, *rows)))
        if position + 1 < len(prompt):
            scores.append(score(rows[-1], tokens[position + 1]))
            continue
        tokens.append(draw(rows[-1], position, sampling, stops, tokens, len(tokens) - len(prompt)))
        if sampling.grammar:
            tokens[-1] = (tokens[-1] + hash(tuple(tokens[len(prompt) : -1]))) % VOCABULARY
        logprobs.append(score(rows[-1], tokens[-1]))
        if tokens[-1] in stops:
            return tokens[len(prompt) :], logprobs, scores, "stop"
    return tokens[len(prompt) :], logprobs, scores, "length"


@dataclass
class Slot:
    admission: Admission
    history: list[int]
    pages: list[int] = field(default_factory=list)
    length: int | None = None
    poisoned: bool = False
    drafts: list[int] = field(default_factory=list)
    truth: list[int] | None = None  # its whole prompt and reply, which drafts are taken from


class Device:
    """Holds what a runner would, and checks each step against the contract in `step.py`."""

    def __init__(self, capacity: Capacity, acceptance: float) -> None:
        self.capacity = capacity
        self.acceptance = acceptance  # the chance that a draft is right
        self.fails_at: int | None = None  # the position whose logits are not finite
        self.rng = random.Random(0)
        self.tokens: dict[tuple[int, int], int] = {}  # by (page, offset), as are the next two
        self.draft_rows: dict[tuple[int, int], int] = {}  # the token after, which the draft layer's row depends on
        self.rows: dict[tuple[int, int], int] = {}
        self.states: dict[int, int] = {0: 0}
        self.last_samples: dict[int, int] = {}
        self.slots: dict[int, Slot] = {}

    def run(self, step: Step, masks: dict[int, list[int]]) -> StepResult:
        for admission in step.admissions:
            assert 1 <= admission.slot <= self.capacity.max_num_seqs
            self.slots[admission.slot] = Slot(admission, list(admission.history))
            self.states[admission.slot] = self.states[admission.snapshot]
        for slot, snapshot in step.saves:
            self.states[snapshot] = self.states[slot]
        for chunk in step.chunks:
            self.slots[chunk.slot].pages += chunk.new_pages
        self.check(step)
        result = StepResult({}, {}, {}, LINK_SECONDS, {})
        # A step's chunks run side by side, so none may count on an earlier one.
        for index, chunk in reversed(list(enumerate(step.chunks))):
            self.compute(index, chunk, result, masks.get(index))
            slot = self.slots[chunk.slot]
            slot.drafts = self.draft(slot, step.drafts, index in masks) if chunk.sample and step.drafts else []
            if step.masked and chunk.sample:
                result.drafts[index] = slot.drafts
        return result

    def check(self, step: Step) -> None:
        capacity, size = self.capacity, self.capacity.page_size
        assert 0 < sum(chunk.count for chunk in step.chunks) <= capacity.max_num_batched_tokens
        assert 0 <= step.drafts <= capacity.drafts
        assert len({chunk.slot for chunk in step.chunks}) == len(step.chunks)
        used = [page for chunk in step.chunks for page in self.slots[chunk.slot].pages]
        assert all(1 <= page <= capacity.pages for page in used)
        saved = [chunk.snapshot_slot for chunk in step.chunks if chunk.snapshot_slot] + [to for _, to in step.saves]
        assert len(set(saved)) == len(saved), "a snapshot has two writers"
        for chunk in step.chunks:
            slot, end = self.slots[chunk.slot], chunk.start + chunk.count
            assert chunk.count == (len(chunk.tokens) or 1) + chunk.drafts and end <= capacity.max_model_len
            assert len(slot.pages) * size >= end
            if chunk.drafts:
                most = slot.admission.sampling.max_tokens
                assert chunk.sample and chunk.count == 1 + chunk.drafts and chunk.drafts <= len(slot.drafts)
                assert end < (capacity.max_model_len if most is None else slot.admission.prompt_length + most)
            assert slot.length in (None, chunk.start)
            assert all(used.count(page) == 1 for page in slot.pages[chunk.start // size :]), "a written page is shared"
            if chunk.snapshot_slot:
                assert capacity.stateful and 0 < chunk.snapshot_slot - capacity.max_num_seqs <= capacity.snapshots
                assert chunk.start < chunk.snapshot_at <= end and chunk.snapshot_at % size == 0

    def places(self, slot: Slot, end: int) -> list[tuple[int, int]]:
        size = self.capacity.page_size
        return [(slot.pages[position // size], position % size) for position in range(end)]

    def compute(self, index: int, chunk: Chunk, result: StepResult, shifts: list[int] | None) -> None:
        slot = self.slots[chunk.slot]
        tokens = [*(chunk.tokens or [self.last_samples[chunk.slot]]), *slot.drafts[: chunk.drafts]]
        places, states = self.places(slot, chunk.start + chunk.count), {}
        for position, token in enumerate(tokens, chunk.start):
            slot.poisoned |= token == POISON
            if self.capacity.stateful:
                self.states[chunk.slot] = hash((self.states[chunk.slot], token))
            states[position] = self.states[chunk.slot]
            earlier = (self.rows[place] for place in places[:position])
            context = self.rows[places[position]] = hash((token, self.states[chunk.slot], *earlier))
            self.tokens[places[position]] = token
            if chunk.snapshot_slot and position + 1 == chunk.snapshot_at:
                self.states[chunk.snapshot_slot] = self.states[chunk.slot]
            if position - chunk.start < len(chunk.scored):
                result.scores.setdefault(index, []).append(score(context, chunk.scored[position - chunk.start]))
        slot.length = len(places)
        if chunk.sample:
            self.sample(index, chunk, result, shifts)
            self.states[chunk.slot] = states[slot.length - 1]
        if self.capacity.drafts:
            after = [self.tokens[place] for place in places[1 : slot.length]]
            after.append(self.last_samples[chunk.slot] if chunk.sample else chunk.following)
            assert [self.draft_rows[place] for place in places[: chunk.start]] == after[: chunk.start]
            self.draft_rows.update(zip(places[chunk.start : slot.length], after[chunk.start :], strict=True))

    def sample(self, index: int, chunk: Chunk, result: StepResult, shifts: list[int] | None) -> None:
        """Draws until a token is not the draft in its place, and takes back the positions after that."""
        slot = self.slots[chunk.slot]
        sampling, places = slot.admission.sampling, self.places(slot, slot.length)
        for depth, position in enumerate(range(len(places) - 1 - chunk.drafts, len(places))):
            slot.length, context = position + 1, self.rows[places[position]]
            replied = slot.length - slot.admission.prompt_length
            token = draw(context, position, sampling, sampling.stop_token_ids, slot.history, replied)
            token = (token + (shifts[depth] if depth < len(shifts or ()) else 0)) % VOCABULARY
            slot.history.append(token)
            self.last_samples[chunk.slot] = -1 if slot.poisoned or position == self.fails_at else token
            result.tokens.setdefault(index, []).append(self.last_samples[chunk.slot])
            if sampling.logprobs is not None:
                result.logprobs.setdefault(index, []).append(score(context, token))
            if slot.drafts[depth : depth + 1] != [self.last_samples[chunk.slot]]:
                return

    def draft(self, slot: Slot, count: int, constrained: bool) -> list[int]:
        if slot.truth is None:
            prompt = [self.tokens[place] for place in self.places(slot, slot.admission.prompt_length)]
            # It goes on past a stop token, as a model would.
            sampling = replace(slot.admission.sampling, grammar="shift" if constrained else None)
            if not sampling.min_tokens:
                sampling = replace(sampling, stop_token_ids=(), ignore_eos=True)
            slot.truth = prompt + run_alone(prompt, sampling, self.capacity)[0]
        right = (slot.truth[slot.length + 1 :] + [0] * count)[:count]
        wrong = [self.rng.choice([(token + 1) % VOCABULARY, FORBIDDEN]) for token in right]
        return [pair[self.rng.random() >= self.acceptance] for pair in zip(right, wrong, strict=True)]


@dataclass
class Run:
    """One request, and what it has been sent."""

    id: int
    prompt: list[int]
    sampling: SamplingParams
    outputs: list[Output] = field(default_factory=list)
    ended: bool = False

    @property
    def tokens(self) -> list[int]:
        return [output.token for output in self.outputs if output.token is not None]

    @property
    def cached_tokens(self) -> int:
        return self.outputs[0].prefill.cached_tokens


class Simulation:
    """Each step takes one second of `now`. Outputs are compared with `run_alone` as requests end."""

    def __init__(
        self,
        *,
        page_size: int = 4,
        pages: int = 16,
        slots: int = 4,
        budget: int = 64,
        snapshots: int | None = None,  # None for a model without slot state
        steps_in_flight: int = 1,
        prefix_caching: bool = True,
        policy: str = "shortest",
        drafts: int = 0,
        acceptance: float = 1.0,
        backoff: bool = False,
        costs=None,
    ) -> None:
        self.capacity = Capacity(
            max_model_len=pages * page_size,
            max_num_seqs=slots,
            max_num_batched_tokens=budget,
            page_size=page_size,
            pages=pages,
            stateful=snapshots is not None,
            snapshots=snapshots or 0,
            steps_in_flight=steps_in_flight,
            vocab_size=VOCABULARY,
            eos_token_ids=(EOS,),
            drafts=drafts,
        )
        self.now = 0.0
        self.scheduler = Scheduler(
            self.capacity, costs, policy=policy, prefix_caching=prefix_caching, backoff=backoff, clock=lambda: self.now
        )
        self.device = Device(self.capacity, acceptance)
        self.steps: list[Step] = []
        self.in_flight: deque[Step] = deque()
        self.masks: deque[dict[int, list[int]]] = deque()
        self.runs: list[Run] = []

    @property
    def pages_in_use(self) -> int:
        return self.scheduler.stats.pages_in_use

    def add(self, prompt, mask_seconds=0.0, priority=0, **sampling) -> Run:
        defaults = {"max_tokens": 1, "ignore_eos": True, "seed": 0, "logprobs": 0}
        run = Run(len(self.runs), list(prompt), SamplingParams(**defaults | sampling))
        self.runs.append(run)
        constraint = run.sampling.grammar and Shift(mask_seconds)
        self.scheduler.add(run.id, run.prompt, run.sampling, constraint, priority=priority)
        return run

    def abort(self, run: Run) -> None:
        self.scheduler.abort(run.id)
        run.ended = True
        self.compare(run)

    def plan(self) -> None:
        while (step := self.scheduler.plan()) is not None:
            assert not any(chunk.drafts for each in self.in_flight for chunk in each.chunks)
            self.steps.append(step)
            self.in_flight.append(step)
            self.collect_masks()
        assert len(self.in_flight) <= self.capacity.steps_in_flight
        assert self.in_flight or all(run.ended for run in self.runs), "the scheduler has stalled"

    def complete(self) -> None:
        self.now += 1
        step = self.in_flight.popleft()
        outputs = self.scheduler.complete(self.device.run(step, self.masks.popleft() if step.masked else {}))
        self.collect_masks()
        for output in outputs:
            run = self.runs[output.request_id]
            assert not run.ended
            run.outputs.append(output)
            run.ended = output.finish_reason is not None or output.error is not None
            if run.ended:
                self.compare(run)

    def collect_masks(self) -> None:
        if (masks := self.scheduler.masks()[0]) is not None:
            self.masks.append(masks)

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self.plan()
            self.complete()

    def drain(self) -> None:
        for count in itertools.count():
            self.plan()
            if not self.in_flight:
                return
            assert count < 50_000, "requests are starving"
            self.complete()

    def finish(self, prompt, **sampling) -> Run:
        run = self.add(prompt, **sampling)
        self.drain()
        return run

    def compare(self, run: Run) -> None:
        if POISON in run.prompt and run.sampling.max_tokens != 0:
            assert all(output.error is not None for output in run.outputs)
            return
        tokens, logprobs, scores, reason = run_alone(run.prompt, run.sampling, self.capacity)
        assert self.device.fails_at is not None or all(output.error is None for output in run.outputs)
        assert run.tokens == tokens[: len(run.tokens)]
        assert [output.logprobs for output in run.outputs if output.logprobs] == logprobs[: len(run.tokens)]
        if run.outputs:
            assert run.outputs[0].prefill.logprobs == (None if run.sampling.prompt_logprobs is None else scores)
            assert all(output.prefill is None for output in run.outputs[1:])
            assert run.outputs[-1].finish_reason == (reason if run.tokens == tokens else None)
