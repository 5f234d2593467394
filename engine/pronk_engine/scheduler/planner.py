"""Decides which requests hold slots, and what each of them adds to a step."""

from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from pronk_engine.scheduler.backoff import Backoff
from pronk_engine.scheduler.budget import OLDEST_SHARE, Budget, draft_room
from pronk_engine.scheduler.cache import Cache
from pronk_engine.scheduler.costs import Costs, Load
from pronk_engine.scheduler.forks import pages_in_common
from pronk_engine.scheduler.queue import Queue
from pronk_engine.scheduler.state import Request
from pronk_engine.step import Admission, Capacity, Chunk, Step

MOST_PASSED = 16  # waiting requests that one step looks at and does not admit


@dataclass(slots=True)
class Plan:
    """A step, from its planning until its result is back."""

    planned_at: float
    step: Step = field(default_factory=lambda: Step([], [], []))
    load: Load = field(default_factory=Load)
    seconds: float = 0.0  # predicted
    unmasked: list[int] = field(default_factory=list)  # the chunks that still need masks
    requests: list[Request] = field(default_factory=list)  # one for each chunk


class Planner:
    def __init__(self, capacity: Capacity, costs: Costs, cache: Cache, queue: Queue, backoff: Backoff) -> None:
        self.capacity, self.costs, self.cache, self.queue, self.backoff = capacity, costs, cache, queue, backoff
        self.running: dict[int, Request] = {}
        self.in_flight: deque[Plan] = deque()
        self.preemptions = self.prefix_queries = self.prefix_hits = 0
        self._blocked: set[Request] = set()  # did not fit, and nothing that could change that has happened

    @property
    def vacancies(self) -> int:
        """Running requests never outnumber a step's tokens, so that each step has room for every decode."""
        return min(self.capacity.max_num_seqs, self.capacity.max_num_batched_tokens) - len(self.running)

    @property
    def has_one(self) -> bool:
        return len(self.running) + len(self.queue.waiting) == 1

    @property
    def draft_room(self) -> int:
        """How many drafts each running request may check in the next step."""
        return draft_room(self.capacity, len(self.running), prompts=bool(self.queue))

    def enqueue(self, request: Request) -> None:
        self.cache.expect(request)
        self.queue.add(request)

    def remove(self, request: Request) -> None:
        """Takes back all that a request holds, whether it runs or waits."""
        if request.prefilling or not request.slot:
            self._dequeue(request)
        if request.slot:
            del self.running[request.id]
            self.cache.release(request)
        self._blocked.clear()

    def plan(self, now: float) -> Plan:
        plan = Plan(now)
        self._plan_decodes(plan)
        decodes = len(plan.requests)
        if self.queue:
            self._plan_prompts(plan)
        self.cache.publish_step()
        for request, chunk in zip(plan.requests[decodes:], plan.step.chunks[decodes:], strict=True):
            self._reorder(request, chunk)
        if self.capacity.drafts:
            self._plan_drafting(plan)
        plan.seconds = self.costs.seconds(plan.load)
        return plan

    def _plan_decodes(self, plan: Plan) -> None:
        size, now, pages = self.capacity.page_size, plan.planned_at, self.cache.pages
        while pages.free < len(self.running) and pages.free < self._pages_due():
            self._preempt()
        running, room = self.running.values(), self.draft_room
        plain = [request for request in running if request.planned + room < request.plain_until]
        for request in [request for request in running if request.planned + room >= request.plain_until]:
            start = request.planned
            # A reply's last token is never fed back, so its position is never planned.
            if not request.prefill_end <= start < request.max_length - 1 or request.rests_until > now:
                continue
            if start == len(request.pages) * size:
                request.pages.append(pages.allocate())
            if saved := self.cache.save_prompt(request):
                plan.step.saves.append((request.slot, saved))
            drafts = self._fit_drafts(request, room) if request.drafts else 0
            self._add_chunk(plan, request, 1 + drafts).drafts = drafts
            plan.load.context += start
            if not request.constraint:
                request.plain_until = min((start // size + 1) * size, request.max_length) - 1
        plan.requests += plain
        plan.step.chunks.extend([Chunk(request.slot, request.planned, 1, (), (), True) for request in plain])
        plan.load.tokens = plan.load.seqs = len(plan.requests)
        plan.load.context += sum(map(attrgetter("planned"), plain))
        for request in plain:
            request.planned += 1
        if room:
            self._plan_checks(plan, plain, room)

    def _fit_drafts(self, request: Request, room: int) -> int:
        """How many of its drafts the request checks. They get pages only if no other decode could need those."""
        size, pages, first = self.capacity.page_size, self.cache.pages, request.planned + 1
        end = min(first + min(request.drafts, request.most_drafts, room), request.max_length - 1)
        while len(request.pages) * size < end and pages.free > len(self.running):
            request.pages.append(pages.allocate())
        return min(end, len(request.pages) * size) - first

    def _plan_checks(self, plan: Plan, plain: list[Request], room: int) -> None:
        """Adds their drafts to the `plain` decodes, which are the last, and all drafts to the load."""
        chunks, load = plan.step.chunks, plan.load
        for request, chunk in zip(plain, chunks[len(chunks) - len(plain) :], strict=True):
            chunk.drafts = drafts = min(request.drafts, room)
            chunk.count += drafts
            request.planned += drafts
        counts = [chunk.drafts for chunk in chunks]
        load.tokens += sum(counts)
        load.context += sum([chunk.drafts * chunk.start for chunk in chunks])
        load.depth = max(counts, default=0)

    def _plan_drafting(self, plan: Plan) -> None:
        starts = [chunk.start for chunk in plan.step.chunks if chunk.sample]
        room = min(self.draft_room, max(map(attrgetter("most_drafts"), plan.requests), default=0))
        drafts = self.backoff.choose(len(starts), sum(starts), room) if starts else 0
        plan.step = replace(plan.step, drafts=drafts)
        for request in plan.requests:
            request.drafts = drafts

    def _pages_due(self) -> int:
        size = self.capacity.page_size
        return sum(each.planned == len(each.pages) * size < each.max_length - 1 for each in self.running.values())

    def _plan_prompts(self, plan: Plan) -> None:
        """Fills the step in the queue's order, but for the share that is set aside for the oldest request."""
        queue, load = self.queue, plan.load
        budget = Budget(self.capacity, self.costs, load, lone=self.has_one)
        oldest = self._reader(plan, queue.oldest, 0)
        reserved = 0
        if oldest:
            share = max(1, int(budget.room(oldest.planned, self.capacity.max_num_batched_tokens) * OLDEST_SHARE))
            load.add_prompt(oldest.planned, reserved := min(share, oldest.unplanned))
        served: set[Request] = set()
        passed = 0
        for request in queue.ordered(self.vacancies):
            if not request.slot and (passed == MOST_PASSED or not self.vacancies):
                continue
            if request is not oldest and not budget.room(request.planned, 1):
                break
            reader = self._reader(plan, request, 0 if oldest else self._pages_kept_for(queue.oldest))
            if reader is None or reader in served:
                # A request that does not fit is not overtaken, unless it is the oldest and so has its pages kept.
                gives_way = request is queue.oldest and queue.policy != "fcfs"
                passed = MOST_PASSED if request in self._blocked and not gives_way else passed + 1
                continue
            if reader is oldest:
                load.add_prompt(reader.planned, reserved, times=-1)
            count = max(budget.room(reader.planned, reader.unplanned), reserved if reader is oldest else 1)
            is_full = count < reader.unplanned
            served.add(reader)
            self._read(plan, reader, count)
            if is_full:
                break
        if oldest and oldest not in served:
            load.add_prompt(oldest.planned, reserved, times=-1)
            self._read(plan, oldest, reserved)

    def _reader(self, plan: Plan, request: Request, kept_pages: int) -> Request | None:
        """Who reads the request's next tokens: itself, admitted if need be, or one whose prompt has them too."""
        if request.slot:
            return request
        # A preempted request keeps the result of its last chunk, so its tokens are unknown until then.
        preempted = request.cached_tokens is not None
        if request in self._blocked or (preempted and any(request in each.requests for each in self.in_flight)):
            return None
        hit = self.cache.look_up(request)
        for other in self.queue.prefilling if hit.pages < request.reusable else ():
            if pages_in_common(request, other) > max(hit.pages, other.pages_published):
                return other
        if not self.vacancies:
            return None
        # A page of room for each request, so that the next decodes do not undo this admission.
        spare_pages = len(self.running) + self.cache.may_grow(request)
        if (snapshot := self.cache.admit(request, hit, max(spare_pages, kept_pages))) is None:
            self._blocked.add(request)
            return None
        self.queue.start(request)
        self.running[request.id] = request
        if request.cached_tokens is None:
            request.cached_tokens = request.planned
            self.prefix_hits += request.planned
            self.prefix_queries += request.prompt_length if self.cache.reuses_prefixes else 0
        history = request.tokens.tolist() if request.sampling.penalises else []
        plan.step.admissions.append(Admission(request.slot, request.sampling, request.prompt_length, history, snapshot))
        return request

    def _pages_kept_for(self, oldest: Request) -> int:
        """The pages to leave free, so that the oldest request fits by the time that all older than it have ended."""
        if oldest not in self._blocked:
            return 0
        held = sum(len(request.pages) for request in self.running.values() if request.arrival < oldest.arrival)
        return self.cache.pages_for(len(oldest.tokens)) + 1 + len(self.running) - held

    def _read(self, plan: Plan, request: Request, count: int) -> None:
        chunk = self._add_chunk(plan, request, count)
        plan.load.add_prompt(chunk.start, chunk.count)

    def _add_chunk(self, plan: Plan, request: Request, count: int) -> Chunk:
        start = request.planned
        end, snapshot_at, snapshot_slot = self.cache.place_snapshot(request, start + count)
        pages = max(self.cache.pages_for(end), request.pages_sent)
        scored = request.scoring and len(request.scores) < end
        chunk = Chunk(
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
        if self.capacity.drafts and end < request.prefill_end:
            chunk.following = request.tokens[end]
        if request.constraint and chunk.sample:
            plan.unmasked.append(len(plan.requests))
        plan.step.chunks.append(chunk)
        plan.requests.append(request)
        request.planned, request.pages_sent = end, pages
        return chunk

    def _reorder(self, request: Request, chunk: Chunk) -> None:
        """Moves a prompt up the queue by its newly planned chunk, and with it those that waited for the same pages."""
        size = self.capacity.page_size
        self._blocked.clear()  # they may be able to share those pages
        if request.prefilling:
            self.queue.update(request)
        else:
            self._dequeue(request)
        for other in self.cache.forks.waiting_for(request.digests[chunk.start // size : request.planned // size]):
            if not other.slot and other.planned < other.shared * size:
                other.planned = other.shared * size
                self.queue.update(other)

    def _dequeue(self, request: Request) -> None:
        self.queue.remove(request)
        self.cache.forks.remove(request)

    def _preempt(self) -> None:
        request = max(self.running.values(), key=attrgetter("priority", "arrival"))
        self.remove(request)
        self.enqueue(request)
        self.preemptions += 1
