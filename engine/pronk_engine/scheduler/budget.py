"""How much of a prompt a step still has room for."""

from bisect import bisect_right

from pronk_engine.scheduler.costs import Costs, Load, pairs
from pronk_engine.step import Capacity

OLDEST_SHARE = 0.25  # of a step's room for prompts
EFFICIENT = 20  # times the cost of a one-page step. In a step that long, what every step costs is under 5%
TIMEOUT_SHARE = 0.25  # the most of the step timeout that a step is planned to take
MOST_CHECKED = 512  # decodes and drafts in a step: the largest CUDA graph for them alone


def draft_room(capacity: Capacity, seqs: int, *, prompts: bool) -> int:
    """How many drafts each of so many requests may check in one step. Any `prompts` keep half of its tokens."""
    tokens = min(MOST_CHECKED, capacity.max_num_batched_tokens // (2 if prompts else 1))
    return max(0, min(capacity.drafts, tokens // max(seqs, 1) - 1))


class Budget:
    """One step's limits, in tokens and in predicted seconds. Its decodes always fit, and a page of prompt with them."""

    def __init__(self, capacity: Capacity, costs: Costs, decodes: Load, *, lone: bool) -> None:
        """A `lone` prompt has nobody to hold up, so its step is as long as is efficient."""
        self.load, self._costs, self._page_size = decodes, costs, capacity.page_size
        self._least, self._most = decodes.tokens + capacity.page_size, capacity.max_num_batched_tokens
        self.seconds = capacity.max_step_ms / 1e3
        if lone:
            self.seconds = max(self.seconds, EFFICIENT * costs.seconds(self._with(0, capacity.page_size)))
        self.seconds = min(self.seconds, TIMEOUT_SHARE * capacity.step_timeout)

    def room(self, start: int, wanted: int) -> int:
        """How many of the `wanted` tokens from position `start` fit."""
        used, sizes = self.load.tokens, self._costs.sizes
        end = min(used + wanted, self._most)

        def seconds(total: int) -> float:
            return self._costs.seconds(self._with(start, total - used))

        if end <= self._least or seconds(end) <= self.seconds:
            return end - used
        # A step is cut where it needs no padding, or else at whole pages.
        beyond = (max(used, sizes[-1] if sizes else 0) // self._page_size + 1) * self._page_size
        cuts = [*sizes[bisect_right(sizes, used) : bisect_right(sizes, end)], *range(beyond, end, self._page_size)]
        fitting = bisect_right(cuts, self.seconds, key=seconds)
        return max(cuts[fitting - 1] if fitting else used, self._least) - used

    def _with(self, start: int, count: int) -> Load:
        load = self.load
        return Load(load.tokens + count, load.seqs + 1, load.pairs + pairs(start, count), load.context, load.depth)
