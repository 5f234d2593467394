"""Takes requests, hands out steps, and turns their results into outputs."""

import dataclasses
import itertools
import math
import random
import time
from array import array
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pronk_engine.config import SchedulingPolicy
from pronk_engine.errors import InvalidRequest
from pronk_engine.grammar import UNENFORCEABLE, Constraint
from pronk_engine.request import FinishReason, Logprobs, Output, Prefill, SamplingParams
from pronk_engine.scheduler.backoff import Backoff
from pronk_engine.scheduler.cache import Cache
from pronk_engine.scheduler.costs import Costs
from pronk_engine.scheduler.forecast import Forecast
from pronk_engine.scheduler.planner import Planner
from pronk_engine.scheduler.queue import Queue
from pronk_engine.scheduler.state import Request
from pronk_engine.stats import Stats
from pronk_engine.step import Capacity, Chunk, Masks, Step, StepResult

# A mask is made during a forward pass, which hides this much of it. The rest holds up the whole batch, so its request
# then sits out for REST times as long.
HIDDEN_SECONDS = 0.003
REST = 25
# A step is planned this long before the one in flight should end: time to launch it, and a part for error.
LEAD_SECONDS, LEAD_SHARE = 0.006, 0.07


class Scheduler:
    """Continuous batching. Run the steps from `plan` in order, and pass each result to `complete`.

    Call `masks` after each of those two. Without `costs`, steps are sized by their tokens alone.
    """

    def __init__(
        self,
        capacity: Capacity,
        costs: Costs | None = None,
        *,
        policy: SchedulingPolicy = "shortest",
        prefix_caching: bool = True,
        seed: int | None = None,
        backoff: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capacity = capacity
        self.cache = Cache(capacity, prefix_caching)
        self.checked = False  # the latest result was of a step that checked drafts
        costs = costs or Costs()
        self._backoff = Backoff(capacity.drafts, costs, enabled=backoff)
        self._planner = Planner(capacity, costs, self.cache, Queue(policy), self._backoff)
        self._forecast = Forecast(self._planner)
        self._clock = clock
        self._seeds = random.Random(seed)
        self._arrivals = itertools.count()
        self._open: dict[int, Request] = {}
        self._in_flight = self._planner.in_flight
        self._completed_at = -math.inf
        self._link_seconds = 0.0
        self._checks = self._draft_tokens = 0
        self._accepted = [0] * capacity.drafts  # by position

    @property
    def stats(self) -> Stats:
        planner = self._planner
        return Stats(
            running=len(planner.running),
            waiting=len(planner.queue.waiting),
            pages_in_use=self.cache.pages.in_use,
            preemptions=planner.preemptions,
            prefix_queries=planner.prefix_queries,
            prefix_hits=planner.prefix_hits,
            draft_checks=self._checks,
            draft_tokens=self._draft_tokens,
            accepted_tokens=sum(self._accepted),
            accepted_by_position=tuple(self._accepted) if self._checks else (),
        )

    @property
    def busy(self) -> bool:
        """Whether a step is in flight."""
        return bool(self._in_flight)

    @property
    def patience(self) -> float:
        """The seconds for which `plan` is best left uncalled, so that later arrivals can still join the step."""
        if not self._in_flight or self._must_wait:
            return 0.0
        return max(0.0, self._free_at() - LEAD_SECONDS - LEAD_SHARE * self._in_flight[-1].seconds - self._clock())

    @property
    def _must_wait(self) -> bool:
        """For a result. Until that of a step that checks drafts is back, its requests' lengths are unknown."""
        flying = self._in_flight
        return len(flying) >= self.capacity.steps_in_flight or bool(flying and flying[-1].load.depth)

    def add(
        self,
        request_id: int,
        prompt: Sequence[int],
        sampling: SamplingParams,
        constraint: Constraint | None = None,
        *,
        priority: int = 0,
        deadline: float | None = None,
    ) -> Output | None:
        """Queues a request, which must be valid for this capacity. `constraint` is its grammar, compiled.

        Returns its refusal instead, if its first token would come after `deadline`, or make another's do so.
        """
        stop_tokens = frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else self.capacity.eos_token_ids, constraint.ends if constraint else ()
        )
        seed = self._seeds.getrandbits(63) if sampling.seed is None else sampling.seed
        context = self.capacity.max_model_len
        self._open[request_id] = request = Request(
            id=request_id,
            sampling=replace(sampling, seed=seed, stop_token_ids=tuple(sorted(stop_tokens)), grammar=None),
            stop_tokens=stop_tokens,
            tokens=array("I", prompt),
            prompt_length=len(prompt),
            max_length=context if sampling.max_tokens is None else min(context, len(prompt) + sampling.max_tokens),
            arrival=next(self._arrivals),
            priority=0 if self._planner.queue.policy == "fcfs" else priority,
            deadline=math.inf if deadline is None else deadline,
            constraint=constraint,
        )
        self._planner.enqueue(request)
        if deadline is None or not (refusal := self._forecast.refusal(request, self._clock(), self._free_at())):
            return None
        self._end(request)
        return refusal

    def abort(self, request_id: int) -> None:
        """Ends a request without an output, if it is still open."""
        if request := self._open.get(request_id):
            self._end(request)

    def plan(self) -> Step | None:
        """The next step, or None until a request arrives or ends, or a result comes back."""
        if self._must_wait:
            return None
        plan = self._planner.plan(self._clock())
        if not plan.requests:
            resting = [request for request in self._planner.running.values() if request.rests_until > plan.planned_at]
            if self._in_flight or not resting:
                return None
            for request in resting:  # there is nobody for them to hold up
                request.rests_until = -math.inf
            return self.plan()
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
                    masks[index] = request.constraint.masks(request.drafted[: plan.step.chunks[index].drafts])
                except InvalidRequest as error:
                    self._end(request)
                    failures.append(Output(request.id, None, error=str(error), param=error.param))
                    continue
                request.masks_sent = len(masks[index])
                # Drafts are not worth a rest, so it checks only as many as the forward pass would hide the masks of.
                request.most_drafts = request.constraint.drafts_within(HIDDEN_SECONDS)
                if (delay := request.constraint.seconds - HIDDEN_SECONDS) > 0:
                    request.rests_until = self._clock() + REST * delay
        plan.unmasked.clear()
        return masks, failures

    def complete(self, result: StepResult) -> list[Output]:
        """Takes the result of the oldest step in flight."""
        plan = self._in_flight.popleft()
        started_at, link_seconds_at_start = max(plan.planned_at, self._completed_at), self._link_seconds
        self.checked = plan.load.depth > 0
        # Checking has the device wait for the host between steps, which is part of its cost.
        since, self._completed_at = self._completed_at if self.checked else started_at, self._clock()
        self._planner.costs.learn(plan.load, self._completed_at - since)
        self._link_seconds += result.modelled_link_seconds
        for index, drafted in result.drafts.items():
            plan.requests[index].drafted = drafted
        if self.checked:
            self._count_checks(plan.step.chunks, result)
        outputs: list[Output] = []
        for index, (request, chunk) in enumerate(zip(plan.requests, plan.step.chunks, strict=True)):
            if request.ended:
                continue
            if chunk.drafts:
                self._accept(request, chunk.start, result.tokens[index], result.logprobs.get(index), outputs)
                continue
            if request.started_at is None:
                request.started_at, request.link_seconds_at_start = started_at, link_seconds_at_start
            token = result.tokens[index][0] if chunk.sample else None
            scores = result.scores[index] if chunk.scored else []
            if token == -1 or (scores and any(math.isnan(score.logprob) for score in scores)):
                outputs += self._fail(request)
                continue
            # After a preemption, a chunk may begin among positions that already have their scores.
            request.scores += scores[len(request.scores) - chunk.start :]
            if chunk.sample or chunk.start + chunk.count == request.max_length:
                outputs.append(self._advance(request, token, result.logprobs.get(index, [None])[0]))
        return outputs

    def _count_checks(self, chunks: list[Chunk], result: StepResult) -> None:
        checks = [(chunk.drafts, len(result.tokens[index]) - 1) for index, chunk in enumerate(chunks) if chunk.drafts]
        self._backoff.learn(checks)
        self._checks += len(checks)
        for drafts, accepted in checks:
            self._draft_tokens += drafts
            for position in range(accepted):
                self._accepted[position] += 1

    def _accept(
        self, request: Request, start: int, tokens: list[int], logprobs: list[Logprobs] | None, outputs: list[Output]
    ) -> None:
        """Adds the outputs of a chunk that checked drafts."""
        self.cache.take_back(request, start + len(tokens))
        for index, token in enumerate(tokens):
            if request.constraint and index == request.masks_sent:  # llguidance could make no mask for it
                self._end(request)
                outputs.append(Output(request.id, None, error=f"{UNENFORCEABLE}: it is too complex.", param="grammar"))
            elif token == -1:
                outputs += self._fail(request)
            else:
                outputs.append(self._advance(request, token, logprobs[index] if logprobs else None))
            if request.ended:
                return

    def _advance(self, request: Request, token: int | None, logprobs: Logprobs | None) -> Output:
        prefill = self._prefill(request) if len(request.tokens) == request.prompt_length else None
        if prefill:
            self._forecast.note_first_token(request, self._completed_at)
        if token is not None:
            request.tokens.append(token)
            if request.slot and not (len(request.tokens) - self.cache.lookahead) % self.capacity.page_size:
                self.cache.publish(request)
        reason: FinishReason | None = None
        if token in request.stop_tokens:
            reason = "stop"
        elif len(request.tokens) == request.max_length:
            reason = "length"
        if reason is not None:
            self._forecast.note_reply(request)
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

    def _fail(self, request: Request) -> list[Output]:
        """For logits that are not finite. A request that began from a prefix hit first tries again without one.

        Attention weighs a chunk's later tokens by zero, so a NaN in one spoils the pages of those before it too. Other
        requests may take those pages before it shows, or after their writer was aborted.
        """
        self._end(request)
        self.cache.forget(request)
        if not request.borrowed:
            return [Output(request.id, None, error="The model's logits for this request were not finite.")]
        # A copy, so that the result of a chunk that is still in flight is dropped.
        self._open[request.id] = again = dataclasses.replace(request, ended=False, wary=True, cached_tokens=0)
        self._planner.enqueue(again)
        return []

    def _end(self, request: Request) -> None:
        request.ended = True
        del self._open[request.id]
        self._planner.remove(request)

    def _free_at(self) -> float:
        """When the device is expected to have run the steps in flight."""
        at = self._completed_at
        for plan in self._in_flight:
            at = max(at, plan.planned_at) + plan.seconds
        return at
