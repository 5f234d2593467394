"""Plans steps under a token budget, and turns their results into outputs."""

import math
import random
import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pronk_engine.errors import InvalidRequest
from pronk_engine.grammar import Constraint
from pronk_engine.request import FinishReason, Logprobs, Output, Prefill, SamplingParams
from pronk_engine.scheduler.cache import Cache
from pronk_engine.scheduler.state import Request
from pronk_engine.stats import Stats
from pronk_engine.step import Admission, Capacity, Chunk, Masks, Step, StepResult

# A mask is made during a forward pass, which hides this much of it. The rest holds up the whole batch, so its request
# then sits out for REST times as long.
HIDDEN_SECONDS = 0.003
REST = 25


@dataclass(slots=True)
class _Plan:
    """A step, from its planning until its result is back."""

    planned_at: float
    budget: int  # tokens that may still be added
    step: Step = field(default_factory=lambda: Step([], []))
    unmasked: list[int] = field(default_factory=list)  # the chunks that still need masks
    requests: list[Request] = field(default_factory=list)  # one for each chunk


class Scheduler:
    """Continuous batching. Run the steps from `plan` in order, and pass each result to `complete`.

    Call `masks` after each of those two.
    """

    def __init__(
        self,
        capacity: Capacity,
        *,
        prefix_caching: bool = True,
        seed: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capacity = capacity
        self.cache = Cache(capacity, prefix_caching)
        self._clock = clock
        self._seeds = random.Random(seed)
        # Both are in order of arrival, and every running request is older than every waiting one.
        self._running: OrderedDict[int, Request] = OrderedDict()
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._in_flight: deque[_Plan] = deque()
        self._blocked: Request | None = None  # did not fit, and nothing that could change that has happened
        self._completed_at = -math.inf
        self._link_seconds = 0.0
        self._preemptions = self._prefix_queries = self._prefix_hits = 0

    @property
    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            pages_in_use=self.cache.pages.in_use,
            preemptions=self._preemptions,
            prefix_queries=self._prefix_queries,
            prefix_hits=self._prefix_hits,
        )

    def add(
        self, request_id: int, prompt: Sequence[int], sampling: SamplingParams, constraint: Constraint | None = None
    ) -> None:
        """Queues a request, which must be valid for this capacity. `constraint` is its grammar, compiled."""
        stop_tokens = frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else self.capacity.eos_token_ids, constraint.ends if constraint else ()
        )
        seed = self._seeds.getrandbits(63) if sampling.seed is None else sampling.seed
        context = self.capacity.max_model_len
        self._waiting[request_id] = Request(
            id=request_id,
            sampling=replace(sampling, seed=seed, stop_token_ids=tuple(sorted(stop_tokens)), grammar=None),
            stop_tokens=stop_tokens,
            tokens=array("I", prompt),
            prompt_length=len(prompt),
            max_length=context if sampling.max_tokens is None else min(context, len(prompt) + sampling.max_tokens),
            constraint=constraint,
        )

    def abort(self, request_id: int) -> None:
        """Ends a request without an output, if it is still open."""
        if (request := self._running.get(request_id) or self._waiting.get(request_id)) is not None:
            self._end(request)

    def plan(self) -> Step | None:
        """The next step, or None until a request arrives or ends, or a result comes back.

        A request is admitted only with budget that all running ones have left over. So those with work to do
        never outnumber the budget: each step serves every decode that is not resting, and the oldest prefill.
        """
        if len(self._in_flight) >= self.capacity.steps_in_flight:
            return None
        plan = _Plan(self._clock(), self.capacity.max_num_batched_tokens)
        self._plan_decodes(plan)
        decodes = len(plan.requests)
        for request in self._running.values():
            if request.prefilling and plan.budget:
                self._add_chunk(plan, request)
        self._plan_admissions(plan)
        if not plan.requests:
            resting = [request for request in self._running.values() if request.rests_until > plan.planned_at]
            if self._in_flight or not resting:
                return None
            for request in resting:  # there is nobody for them to hold up
                request.rests_until = -math.inf
            return self.plan()
        self.cache.publish_step(plan.requests)
        if len(plan.requests) > decodes:
            self._blocked = None  # it may be able to share the pages just published
        self._in_flight.append(plan)
        return replace(plan.step, masked=True) if plan.unmasked else plan.step

    def masks(self) -> tuple[Masks | None, list[Output]]:
        """Those of the oldest step in flight, if it still waits for them; and the requests that failed over them."""
        if not (self._in_flight and (plan := self._in_flight[0]).unmasked):
            return None, []
        masks, failures = {}, []
        for index in plan.unmasked:
            if (request := plan.requests[index]).constraint and not request.ended:
                try:
                    masks[index] = request.constraint.mask()
                except InvalidRequest as error:
                    self._end(request)
                    failures.append(Output(request.id, None, error=str(error), param=error.param))
                if (delay := request.constraint.seconds - HIDDEN_SECONDS) > 0:
                    request.rests_until = self._clock() + REST * delay
        plan.unmasked.clear()
        return masks, failures

    def complete(self, result: StepResult) -> list[Output]:
        """Takes the result of the oldest step in flight."""
        plan = self._in_flight.popleft()
        started_at, link_seconds_at_start = max(plan.planned_at, self._completed_at), self._link_seconds
        self._completed_at = self._clock()
        self._link_seconds += result.modelled_link_seconds
        outputs = []
        for index, (request, chunk) in enumerate(zip(plan.requests, plan.step.chunks, strict=True)):
            request.chunks_in_flight -= 1
            if request.ended:
                continue
            if request.started_at is None:
                request.started_at, request.link_seconds_at_start = started_at, link_seconds_at_start
            token = result.tokens[index] if chunk.sample else None
            scores = result.scores[index] if chunk.scored else []
            if token == -1 or (scores and any(math.isnan(score.logprob) for score in scores)):
                outputs.append(self._fail(request))
                continue
            # After a preemption, a chunk may begin among positions that already have their scores.
            request.scores += scores[len(request.scores) - chunk.start :]
            if chunk.sample or chunk.start + chunk.count == request.max_length:
                outputs.append(self._advance(request, token, result.logprobs.get(index)))
        return outputs

    def _plan_decodes(self, plan: _Plan) -> None:
        for request in list(self._running.values()):
            if not (request.slot and request.decoding):
                continue
            if request.rests_until > plan.planned_at:
                plan.budget -= 1  # which no newcomer may take
                continue
            if request.planned == len(request.pages) * self.capacity.page_size:
                while request.slot and not self.cache.pages.free:
                    self._preempt_youngest()
                if not request.slot:
                    return
                request.pages.append(self.cache.pages.allocate())
            self._add_chunk(plan, request)

    def _plan_admissions(self, plan: _Plan) -> None:
        spare_pages = None
        while plan.budget and self._waiting and self.cache.free_slots:
            request = next(iter(self._waiting.values()))
            # A preempted request keeps the result of its last chunk, so its tokens are unknown until then.
            if request is self._blocked or request.chunks_in_flight:
                return
            # A page of room for each request, so that the next decodes do not undo this admission.
            if spare_pages is None:
                spare_pages = sum(map(self.cache.may_grow, self._running.values()))
            spare_pages += self.cache.may_grow(request)
            if (snapshot := self.cache.admit(request, spare_pages)) is None:
                self._blocked = request
                return
            self._running[request.id] = self._waiting.pop(request.id)
            if request.cached_tokens is None:
                request.cached_tokens = request.planned
                self._prefix_hits += request.planned
                self._prefix_queries += request.prompt_length if self.cache.reuses_prefixes else 0
            history = request.tokens.tolist() if request.sampling.penalises else []
            plan.step.admissions.append(
                Admission(request.slot, request.sampling, request.prompt_length, history, snapshot)
            )
            self._add_chunk(plan, request)

    def _add_chunk(self, plan: _Plan, request: Request) -> None:
        start = request.planned
        end = min(request.prefill_end, start + plan.budget) if request.prefilling else start + 1
        end, snapshot_at, snapshot_slot = self.cache.place_snapshot(request, end)
        pages = self.cache.pages_for(end)
        scored = request.scoring and len(request.scores) < end
        plan.step.chunks.append(
            Chunk(
                slot=request.slot,
                start=start,
                count=end - start,
                tokens=request.tokens[start:end].tolist(),  # empty while the token is still being sampled
                new_pages=request.pages[request.pages_sent : pages],
                sample=request.prefill_end <= end < request.max_length,
                scored=request.tokens[start + 1 : min(end + 1, request.prompt_length)].tolist() if scored else [],
                snapshot_at=snapshot_at,
                snapshot_slot=snapshot_slot,
            )
        )
        if request.constraint and plan.step.chunks[-1].sample:
            plan.unmasked.append(len(plan.requests))
        plan.requests.append(request)
        plan.budget -= end - start
        request.planned, request.pages_sent = end, pages
        request.chunks_in_flight += 1

    def _advance(self, request: Request, token: int | None, logprobs: Logprobs | None) -> Output:
        prefill = self._prefill(request) if len(request.tokens) == request.prompt_length else None
        if token is not None:
            request.tokens.append(token)
            if request.slot:
                self.cache.publish(request)
        reason: FinishReason | None = None
        if token in request.stop_tokens:
            reason = "stop"
        elif len(request.tokens) == request.max_length:
            reason = "length"
        if reason is not None:
            self._end(request)
        elif request.constraint and token is not None:
            request.constraint.advance(token)
        return Output(request.id, token, logprobs, reason, prefill)

    def _prefill(self, request: Request) -> Prefill:
        assert request.started_at is not None and request.cached_tokens is not None
        return Prefill(
            started_at=request.started_at,
            finished_at=self._completed_at,
            cached_tokens=request.cached_tokens,
            modelled_link_seconds=self._link_seconds - request.link_seconds_at_start,
            logprobs=None if request.sampling.prompt_logprobs is None else request.scores,
        )

    def _fail(self, request: Request) -> Output:
        self._end(request)
        self.cache.forget(request)  # what it cached may hold the same NaNs
        return Output(request.id, None, error="The model's logits for this request were not finite.")

    def _preempt_youngest(self) -> None:
        request = next(reversed(self._running.values()))
        self._release(request)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)
        self._preemptions += 1

    def _end(self, request: Request) -> None:
        request.ended = True
        if request.slot:
            self._release(request)
        else:
            del self._waiting[request.id]

    def _release(self, request: Request) -> None:
        del self._running[request.id]
        self.cache.release(request)
        self._blocked = None
