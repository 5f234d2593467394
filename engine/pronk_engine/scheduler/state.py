"""All that the scheduler knows of one request."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from pronk_engine.grammar import Constraint
from pronk_engine.request import MAX_DRAFTS, Logprobs, SamplingParams


@dataclass(slots=True, eq=False)
class Request:
    id: int
    sampling: SamplingParams
    stop_tokens: frozenset[int]
    tokens: "array[int]"  # the prompt, then the reply as far as results have come back
    prompt_length: int
    max_length: int  # of prompt and reply together
    arrival: int  # counts up
    priority: int = 0  # lowest first
    deadline: float = math.inf  # for its first token
    constraint: Constraint | None = None  # has followed `tokens`
    rests_until: float = -math.inf  # after a slow mask
    most_drafts: int = MAX_DRAFTS  # that a step checks: fewer if its masks are slow
    masks_sent: int = 0  # for its latest chunk
    digests: list[bytes] = field(default_factory=list)  # one for each page of `tokens` that is wholly known
    scores: list[Logprobs] = field(default_factory=list)  # for prompt tokens 1 onwards
    ended: bool = False
    wary: bool = False  # takes no prefix hit, since one led to logits that were not finite
    cached_tokens: int | None = None  # set by the first admission
    started_at: float | None = None
    link_seconds_at_start: float = 0.0
    reply_snapshot: bytes | None = None  # the digest of the snapshot that the next one in the reply replaces

    # While it is in the queue.
    rank: tuple[int, int, int] = (0, 0, 0)  # lowest first
    reusable: int = 0  # leading pages that a prefix hit could spare it
    shared: int = 0  # those of them that an earlier prompt in the queue had too

    # Set anew by each admission.
    slot: int = 0  # 0 while waiting
    borrowed: bool = False  # it began from a prefix hit
    prefill_end: int = 0  # how many tokens were known
    planned: int = 0  # positions that are cached, or in a step that has been sent. While it waits, a guess
    plain_until: int = 0  # up to this position, its decodes need no page, snapshot or mask
    drafts: int = 0  # how many its slot holds, once the steps that have been sent have run
    drafted: Sequence[int] = ()  # which they are, as of its last masked step
    pages: list[int] = field(default_factory=list)
    pages_sent: int = 0
    pages_published: int = 0
    snapshots_due: list[int] = field(default_factory=list)  # positions, ascending
    snapshots_reserved: list[tuple[int, int]] = field(default_factory=list)  # (position, slot), ascending

    @property
    def prefilling(self) -> bool:
        return self.planned < self.prefill_end

    @property
    def unplanned(self) -> int:
        """Of a request in the queue."""
        return len(self.tokens) - self.planned

    @property
    def scoring(self) -> bool:
        return self.sampling.prompt_logprobs is not None and len(self.scores) < self.prompt_length - 1
