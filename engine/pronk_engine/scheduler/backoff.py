"""Chooses how many tokens to draft, from how often drafts have been accepted and what checking them costs."""

from itertools import accumulate
from operator import mul

from pronk_engine.scheduler.costs import Costs, Load

MEMORY_STEPS = 64  # evidence fades with each step, checked or not, so that a probe counts for much
PROBE_SHARE = 0.01  # of the time: what probes cost if none of their drafts is accepted
LEAST_PROBE_STEPS = 16  # between probes, however cheap they are predicted to be


class Backoff:
    """Drafts as deep as gives the most tokens a second. If that is not the deepest, it probes the deepest at times."""

    def __init__(self, most: int, costs: Costs, *, enabled: bool) -> None:
        self.depth = most  # the latest choice, probes aside
        self._most, self._costs, self._enabled = most, costs, enabled
        self._rates = [1.0] * most  # the chance that a draft is accepted if those before it were
        self._evidence = [1.0] * most  # the drafts behind each rate
        self._since_probe = 0

    def tokens(self, depth: int) -> float:
        """How many a request is expected to gain from a step that checks so many of its drafts."""
        return 1 + sum(accumulate(self._rates[:depth], mul))

    def choose(self, seqs: int, context: int, room: int) -> int:
        """Call once a step. It has `seqs` replies of `context` positions in all, and each may check `room` drafts."""
        if not self._enabled:
            return room
        self._evidence = [each * (1 - 1 / MEMORY_STEPS) for each in self._evidence]
        depths = range(room + 1)
        seconds = [max(self._costs.seconds(Load.of_decodes(seqs, context, depth)), 1e-9) for depth in depths]
        self.depth = max(depths, key=lambda depth: self.tokens(depth) / seconds[depth])
        self._since_probe += 1
        wasted_steps = seconds[room] / seconds[self.depth] - 1
        if self._since_probe < max(LEAST_PROBE_STEPS, wasted_steps / PROBE_SHARE):
            return self.depth
        self._since_probe = 0
        return room

    def learn(self, checks: list[tuple[int, int]]) -> None:
        """Takes one step's checks: for each, how many drafts there were and how many were accepted."""
        for index in range(self._most):
            if hits := [accepted > index for drafts, accepted in checks if drafts > index <= accepted]:
                self._evidence[index] += len(hits)
                self._rates[index] += (sum(hits) - len(hits) * self._rates[index]) / self._evidence[index]
