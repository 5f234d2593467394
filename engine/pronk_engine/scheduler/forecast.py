"""Predicts when the requests in the queue will get their first tokens, to turn away those that would be late."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

from pronk_engine.request import Output
from pronk_engine.scheduler.budget import OLDEST_SHARE, Budget
from pronk_engine.scheduler.costs import Costs, Load
from pronk_engine.scheduler.planner import Planner
from pronk_engine.scheduler.state import Request

# Predictions are multiplied by a margin, which grows with each first token that is late. It settles where 2% are.
LEAST_MARGIN, MOST_MARGIN = 1.1, 2.0
AFTER_LATE, AFTER_TIMELY = 0.02, -0.0004
MEMORY_SECONDS = 4.0  # the arrivals of so long ago stand for those to come
REPLY_TOKENS = 256  # the guess at a reply's length, until some have ended


class Pace:
    """The steps to come, if the running requests go on decoding and prompts fill the rest."""

    def __init__(self, planner: Planner, costs: Costs) -> None:
        running, self._costs = planner.running.values(), costs
        depth = min(planner.backoff.depth, planner.draft_room)
        self.reply_tokens = planner.backoff.tokens(depth)  # for each request, a step
        self._decodes = Load.of_decodes(len(running), sum(request.planned for request in running), depth)
        budget = Budget(planner.capacity, costs, self._decodes, lone=planner.has_one)
        self._room = max(1, budget.room(0, planner.capacity.max_num_batched_tokens))
        self._unit = costs.marginal(0, self._room, self._room)
        self.full_step, self.bare_step = self.step(1), self.step(0)

    def step(self, fullness: float) -> float:
        """Its seconds."""
        load = replace(self._decodes)
        load.add_prompt(0, max(1, round(fullness * self._room)))
        return self._costs.seconds(load)

    def steps(self, request: Request, start: int) -> float:
        """How many full steps the prompt takes from `start` on."""
        return self._costs.marginal(start, len(request.tokens) - start, self._room) / self._unit


class Forecast:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._calibrated = Costs(planner.costs.sizes, planner.costs.weights)
        self._margin = LEAST_MARGIN
        self._reply_tokens = float(REPLY_TOKENS)
        self._admitted: deque[tuple[float, tuple[int, int, int], float]] = deque(maxlen=512)  # time, rank, seconds

    def note_first_token(self, request: Request, now: float) -> None:
        change = AFTER_LATE if now > request.deadline else AFTER_TIMELY
        self._margin = min(max(self._margin + change, LEAST_MARGIN), MOST_MARGIN)

    def note_reply(self, request: Request) -> None:
        self._reply_tokens += (len(request.tokens) - request.prompt_length - self._reply_tokens) / 32

    def refusal(self, request: Request, now: float, free_at: float) -> Output | None:
        """None if the newest request can stay in the queue. The device is busy until `free_at`."""
        pace, busy = Pace(self._planner, self._planner.costs), max(free_at - now, 0.0)
        order = self._planner.queue.ordered(len(self._planner.queue))
        waits = self._waits(order, request, pace)
        wait = next(waits)[1]
        if self._planner.has_one:  # or a slow spell could leave it refusing everything, with no step to learn from
            as_calibrated = next(self._waits(order, request, Pace(self._planner, self._calibrated)))[1]
            seconds = (busy + min(wait, as_calibrated)) * LEAST_MARGIN
        else:
            # Later arrivals will overtake it, if they are like those that would have lately.
            since = now - MEMORY_SECONDS
            overtaking = sum(
                seconds for at, rank, seconds in self._admitted if at > since and rank[:2] < request.rank[:2]
            )
            seconds = (busy + wait / max(1 - overtaking / MEMORY_SECONDS, OLDEST_SHARE)) * self._margin
        if (late := now + seconds - request.deadline) > 0:
            alone = ", even with no other request" if self._planner.has_one else ""
            error = f"The first token would take about {seconds * 1e3:,.0f} ms{alone}."
            return Output(request.id, None, error=error, late=late)
        lates = {
            other: late
            for other, wait in waits
            if other.priority == request.priority and (late := now + busy + wait - other.deadline) > 0
        }
        if lates:
            # One that will be late anyway gains nothing by a refusal. The forecast is good to about a step.
            order.remove(request)
            start = now + busy - self._planner.capacity.max_step_ms / 1e3
            for other, wait in self._waits(order, request, pace):
                if other in lates and max(start + wait, now) < other.deadline:
                    return Output(request.id, None, error="It would make an earlier request late.", late=lates[other])
        self._admitted.append((now, request.rank, pace.steps(request, request.planned) * pace.full_step))
        return None

    def _waits(self, order: list[Request], first: Request, pace: Pace) -> Iterator[tuple[Request, float]]:
        """From the rank of `first` on, each request of `order` and the seconds of new steps until it has been read."""
        planner, size, releases = self._planner, self._planner.capacity.page_size, self._releases()
        # A part that an earlier prompt shares is read once, and is counted there.
        works = [pace.steps(request, max(request.planned, request.shared * size)) for request in order]
        total, slots, pages = sum(works), 0, 0
        for request, work, done in zip(order, works, accumulate(works), strict=True):
            if not request.slot:
                slots, pages = slots + 1, pages + request.unplanned // size + 2
            if request.rank < first.rank:
                continue
            idle = 0.0 if request.slot else max(0.0, releases(slots, pages) / pace.reply_tokens - (done - work))
            if planner.queue.policy != "fcfs":
                done = min(done / (1 - OLDEST_SHARE), total)
            whole = int(done := max(done, pace.steps(request, request.planned)))
            # Its last step is filled by the requests behind it, or by those that arrive while it waits.
            rest = 1 if (whole or idle) and not planner.has_one else max(done, total) - whole
            last = pace.full_step if rest >= 1 else pace.step(rest)
            yield request, whole * pace.full_step + last + idle * pace.bare_step

    def _releases(self) -> Callable[[int, int], float]:
        """A function from so many slots and pages to the tokens that each reply adds until they are free."""
        planner = self._planner
        ends = sorted((self._tokens_left(request), len(request.pages)) for request in planner.running.values())
        free_pages = list(accumulate((pages for _, pages in ends), initial=planner.cache.pages.free - len(ends)))

        def tokens(slots: int, pages: int) -> float:
            leaving = max(slots - planner.vacancies, bisect_left(free_pages, pages))
            if leaving <= 0 or not ends:
                return 0.0
            rounds, index = divmod(leaving - 1, len(ends))
            return ends[index][0] + rounds * self._reply_tokens

        return tokens

    def _tokens_left(self, request: Request) -> float:
        most = request.max_length - len(request.tokens)
        return min(most, self._reply_tokens) if request.stop_tokens else most
