"""The order in which prompts are read."""

from bisect import bisect_left, insort
from operator import attrgetter

from pronk_engine.config import SchedulingPolicy
from pronk_engine.scheduler.state import Request

by_rank, by_arrival = attrgetter("rank"), attrgetter("arrival")


class Queue:
    """The requests with prompt tokens still to plan. Those with a slot are `prefilling`, and the rest `waiting`."""

    def __init__(self, policy: SchedulingPolicy) -> None:
        self.policy = policy
        self.waiting: list[Request] = []  # by rank
        self.prefilling: list[Request] = []  # few, and in no order
        self._by_arrival: list[Request] = []

    def __len__(self) -> int:
        return len(self._by_arrival)

    @property
    def oldest(self) -> Request:
        return self._by_arrival[0]

    def ordered(self, waiting: int) -> list[Request]:
        """By rank: all that are prefilling, and up to so many that wait."""
        return sorted(self.prefilling + self.waiting[:waiting], key=by_rank)

    def add(self, request: Request) -> None:
        self._rank(request)
        insort(self.waiting, request, key=by_rank)
        insort(self._by_arrival, request, key=by_arrival)

    def start(self, request: Request) -> None:
        """A waiting request has been given its slot."""
        self._stop_waiting(request)
        self.prefilling.append(request)

    def update(self, request: Request) -> None:
        """Less of a request's prompt remains than before."""
        if request.slot:
            self._rank(request)
        else:
            self._stop_waiting(request)
            self._rank(request)
            insort(self.waiting, request, key=by_rank)

    def remove(self, request: Request) -> None:
        if request.slot:
            self.prefilling.remove(request)
        else:
            self._stop_waiting(request)
        del self._by_arrival[bisect_left(self._by_arrival, request.arrival, key=by_arrival)]

    def _stop_waiting(self, request: Request) -> None:
        del self.waiting[bisect_left(self.waiting, request.rank, key=by_rank)]

    def _rank(self, request: Request) -> None:
        remaining = request.unplanned if self.policy == "shortest" else 0
        request.rank = request.priority, remaining, request.arrival
