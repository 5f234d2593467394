"""Gives requests their slots, pages and snapshots, and reuses what earlier requests computed."""

from hashlib import sha256
from typing import NamedTuple

from pronk_engine.scheduler.forks import Forks
from pronk_engine.scheduler.pages import PagePool
from pronk_engine.scheduler.snapshots import SnapshotPool
from pronk_engine.scheduler.state import Request
from pronk_engine.step import Capacity


class Hit(NamedTuple):
    matched: list[int]  # the published pages that a prompt begins with
    pages: int  # how many of them it can use: a model with slot state also needs a snapshot


class Cache:
    """The host's books for the device's cache.

    The device runs steps in order. So what a planned step writes may be promised to any later step, and
    what a request gives up may be handed on at once, even while a step that uses it is in flight.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self._page_size = capacity.page_size
        self._stateful = capacity.stateful
        # The draft layer's row for a position depends on the next token, so a page depends on the token after it.
        self.lookahead = 1 if capacity.drafts else 0
        self.reuses_prefixes = prefix_caching and (capacity.snapshots > 0 or not capacity.stateful)
        first_snapshot = capacity.max_num_seqs + 1
        self.free_slots = list(range(capacity.max_num_seqs, 0, -1))
        self.pages = PagePool(capacity.pages)
        self.snapshots = SnapshotPool(range(first_snapshot, first_snapshot + capacity.snapshots))
        self.forks = Forks()
        # By the step that is being planned.
        self._being_saved: set[bytes] = set()
        self._writers: list[Request] = []

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def may_grow(self, request: Request) -> bool:
        """Whether decoding could take the request past the pages that it would be admitted with."""
        return self.pages_for(len(request.tokens)) < self.pages_for(request.max_length - 1)

    def expect(self, request: Request) -> None:
        """Notes a request that joins the queue, and how much of it is cached."""
        request.planned = self.look_up(request).pages * self._page_size
        self.forks.add(request, min(self._reusable(request), len(request.digests)))

    def look_up(self, request: Request) -> Hit:
        self._hash(request)
        matched = self.pages.match(request.digests[: self._reusable(request)])
        hits = len(matched)
        while self._stateful and hits and request.digests[hits - 1] not in self.snapshots:
            hits -= 1
        return Hit(matched, hits)

    def admit(self, request: Request, hit: Hit, spare_pages: int) -> int | None:
        """Gives the request a slot and pages for all its known tokens, if `spare_pages` would remain free.

        Returns the snapshot slot that it starts from, 0 for none, or None if it does not fit.
        """
        size, known, (matched, hits) = self._page_size, len(request.tokens), hit
        shared, needed = matched[:hits], self.pages_for(known)
        if needed - self.pages.count_held(shared) + spare_pages > self.pages.free:
            return None

        self.pages.share(shared)
        request.slot = self.free_slots.pop()
        request.pages = shared + [self.pages.allocate() for _ in range(needed - hits)]
        request.pages_sent, request.pages_published, request.borrowed = 0, hits, hits > 0
        request.planned, request.prefill_end = hits * size, known
        if not (self._stateful and self.reuses_prefixes):
            return 0
        # Where the match ends, prompts fork; the last boundary serves a repeat or the next turn.
        request.snapshots_due = sorted(page * size for page in {len(matched), (known - 1) // size} if page > hits)
        return self.snapshots.use(request.digests[hits - 1]) if hits else 0

    def place_snapshot(self, request: Request, end: int) -> tuple[int, int, int]:
        """For the request's next chunk, up to `end`: (where it must end, snapshot position, snapshot slot)."""
        self._writers.append(request)
        if not (self._stateful and self.reuses_prefixes):
            return end, 0, 0
        size, start = self._page_size, request.planned
        due = []
        if request.prefilling:
            forks = (page * size for page in self.forks.along(request, start // size, end // size))
            due = sorted(
                at for at in {*request.snapshots_due, *forks} if start < at <= end and not self._saved(request, at)
            )
        if due:
            position = due[0]
        elif (position := end - end % size) <= max(start, request.prompt_length) or position < request.prefill_end:
            return end, 0, 0
        if not (slot := self._reserve(request, position)):
            return end, 0, 0
        if due:
            self._being_saved.add(self._digest_at(request, position))
        return position if len(due) > 1 else end, position, slot

    def save_prompt(self, request: Request) -> int:
        """Before a decode: the slot to copy the request's state to, or 0.

        A prompt of whole pages ends a page after its own snapshot, which the next turn would have to compute again.
        """
        at = request.planned
        is_due = self._stateful and self.reuses_prefixes and at == request.prompt_length and at % self._page_size == 0
        return self._reserve(request, at) if is_due and not self._saved(request, at) else 0

    def take_back(self, request: Request, end: int) -> None:
        """The positions that were planned from `end` on held drafts that were not drawn. Their pages are kept."""
        request.planned = end
        if request.snapshots_reserved and request.snapshots_reserved[-1][0] > end:
            self.snapshots.cancel(request.snapshots_reserved.pop()[1])

    def publish_step(self) -> None:
        """Offers what a newly planned step computes to later steps. Its own chunks cannot read each other's."""
        self._being_saved.clear()
        for request in self._writers:
            self.publish(request)
        self._writers.clear()

    def publish(self, request: Request) -> None:
        """Publishes the request's pages and snapshots that are planned, and whose tokens are known."""
        full = min(request.planned, len(request.tokens) - self.lookahead) // self._page_size
        if not ((full > request.pages_published or request.snapshots_reserved) and self.reuses_prefixes):
            return
        self._hash(request)
        for index in range(request.pages_published, full):
            self.pages.publish(request.digests[index], request.pages[index])
        request.pages_published = full
        while request.snapshots_reserved and request.snapshots_reserved[0][0] <= full * self._page_size:
            position, slot = request.snapshots_reserved.pop(0)
            digest = self._digest_at(request, position)
            if self.lookahead:
                self._supersede(request, position)
            if self.snapshots.publish(digest, slot) and position >= request.prompt_length:
                request.reply_snapshot = digest

    def release(self, request: Request) -> None:
        """Takes back all that a running request holds. What it published stays findable."""
        # A page that lost to a twin may since have become the only copy.
        for index in range(request.pages_published):
            self.pages.publish(request.digests[index], request.pages[index])
        self.pages.release(request.pages)
        for _, slot in request.snapshots_reserved:
            self.snapshots.cancel(slot)
        self.free_slots.append(request.slot)
        request.slot, request.pages, request.snapshots_reserved, request.plain_until = 0, [], [], 0

    def forget(self, request: Request) -> None:
        """Withdraws every page and snapshot along the request's tokens."""
        for digest in request.digests:
            self.pages.forget(digest)
            self.snapshots.forget(digest)

    def _reusable(self, request: Request) -> int:
        """In pages. Logits are not cached: the last token is always computed, and so is each that must be scored."""
        if request.wary:
            return 0
        return (len(request.scores) if request.scoring else len(request.tokens) - 1) // self._page_size

    def _reserve(self, request: Request, position: int) -> int:
        """A slot for a snapshot, or 0."""
        if not self.lookahead:  # with drafts the reply may end short of it, so the last one stays until it is published
            self._supersede(request, position)
        if not self.snapshots.available:
            return 0
        request.snapshots_reserved.append((position, slot := self.snapshots.reserve()))
        return slot

    def _supersede(self, request: Request, position: int) -> None:
        """A reply keeps only its latest snapshot."""
        if position > request.prompt_length and request.reply_snapshot is not None:
            self.snapshots.forget(request.reply_snapshot)
            request.reply_snapshot = None

    def _hash(self, request: Request) -> None:
        if not self.reuses_prefixes:
            return
        size, digests = self._page_size, request.digests
        span = size + self.lookahead
        for start in range(len(digests) * size, len(request.tokens) - span + 1, size):
            page = request.tokens[start : start + span].tobytes()
            digests.append(sha256((digests[-1] if digests else b"") + page).digest())

    def _digest_at(self, request: Request, position: int) -> bytes:
        return request.digests[position // self._page_size - 1]

    def _saved(self, request: Request, position: int) -> bool:
        if position > len(request.digests) * self._page_size:  # the token after it is still being sampled
            return False
        digest = self._digest_at(request, position)
        return digest in self.snapshots or digest in self._being_saved
