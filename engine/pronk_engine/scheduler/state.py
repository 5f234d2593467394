"""All that the scheduler knows of one request."""

import math
from array import array
from dataclasses import dataclass, field

from pronk_engine.grammar import Constraint
from pronk_engine.request import Logprobs, SamplingParams


@dataclass(slots=True, eq=False)
class Request:
    id: int
    sampling: SamplingParams
    stop_tokens: frozenset[int]
    tokens: "array[int]"  # the prompt, then the reply as far as results have come back
    prompt_length: int
    max_length: int  # of prompt and reply together
    constraint: Constraint | None = None  # has followed `tokens`
    rests_until: float = -math.inf  # after a slow mask
    digests: list[bytes] = field(default_factory=list)  # one for each full page of `tokens`
    scores: list[Logprobs] = field(default_factory=list)  # for prompt tokens 1 onwards
    chunks_in_flight: int = 0
    ended: bool = False
    cached_tokens: int | None = None  # set by the first admission
    started_at: float | None = None
    link_seconds_at_start: float = 0.0
    reply_snapshot: bytes | None = None  # the digest of the snapshot that the next one in the reply replaces

    # Set anew by each admission.
    slot: int = 0  # 0 while waiting
    prefill_end: int = 0  # how many tokens were known
    planned: int = 0  # positions that are cached, or in a step that has been sent
    pages: list[int] = field(default_factory=list)
    pages_sent: int = 0
    pages_published: int = 0
    snapshots_due: list[int] = field(default_factory=list)  # positions, ascending
    snapshots_reserved: list[tuple[int, int]] = field(default_factory=list)  # (position, slot), ascending

    @property
    def prefilling(self) -> bool:
        return self.planned < self.prefill_end

    @property
    def decoding(self) -> bool:
        """A reply's last token is never fed back, so its position is never planned."""
        return self.prefill_end <= self.planned < self.max_length - 1

    @property
    def scoring(self) -> bool:
        return self.sampling.prompt_logprobs is not None and len(self.scores) < self.prompt_length - 1
