"""Gives requests their slots, pages and snapshots, and reuses what earlier requests computed."""

from hashlib import sha256

from pronk_engine.scheduler.pages import PagePool
from pronk_engine.scheduler.snapshots import SnapshotPool
from pronk_engine.scheduler.state import Request
from pronk_engine.step import Capacity


class Cache:
    """The host's books for the device's cache.

    The device runs steps in order. So what a planned step writes may be promised to any later step, and
    what a request gives up may be handed on at once, even while a step that uses it is in flight.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self._page_size = capacity.page_size
        self._stateful = capacity.stateful
        self.reuses_prefixes = prefix_caching and (capacity.snapshots > 0 or not capacity.stateful)
        first_snapshot = capacity.max_num_seqs + 1
        self.free_slots = list(range(capacity.max_num_seqs, 0, -1))
        self.pages = PagePool(capacity.pages)
        self.snapshots = SnapshotPool(range(first_snapshot, first_snapshot + capacity.snapshots))
        self._being_saved: set[bytes] = set()  # by the step that is being planned

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def may_grow(self, request: Request) -> bool:
        """Whether decoding could take the request past the pages that it has, or would be admitted with."""
        return (len(request.pages) or self.pages_for(len(request.tokens))) < self.pages_for(request.max_length - 1)

    def admit(self, request: Request, spare_pages: int) -> int | None:
        """Gives the request a slot and pages for all its known tokens, if `spare_pages` would remain free.

        Returns the snapshot slot that it starts from, 0 for none, or None if it does not fit.
        """
        size, known = self._page_size, len(request.tokens)
        self._hash(request)
        # Logits are not cached: the last token is always computed, and so is each that must be scored.
        reusable = len(request.scores) if request.scoring else known - 1
        matched = self.pages.match(request.digests[: reusable // size])
        hits = len(matched)
        while self._stateful and hits and request.digests[hits - 1] not in self.snapshots:
            hits -= 1
        shared, needed = matched[:hits], self.pages_for(known)
        if needed - self.pages.count_held(shared) + spare_pages > self.pages.free:
            return None

        self.pages.share(shared)
        request.slot = self.free_slots.pop()
        request.pages = shared + [self.pages.allocate() for _ in range(needed - hits)]
        request.pages_sent, request.pages_published = 0, hits
        request.planned, request.prefill_end = hits * size, known
        if not (self._stateful and self.reuses_prefixes):
            return 0
        # Where the match ends, prompts fork; the last boundary serves a repeat or the next turn.
        request.snapshots_due = sorted(page * size for page in {len(matched), (known - 1) // size} if page > hits)
        return self.snapshots.use(request.digests[hits - 1]) if hits else 0

    def place_snapshot(self, request: Request, end: int) -> tuple[int, int, int]:
        """For the request's next chunk, up to `end`: (where it must end, snapshot position, snapshot slot)."""
        if not (self._stateful and self.reuses_prefixes):
            return end, 0, 0
        due = [at for at in request.snapshots_due if request.planned < at <= end and not self._saved(request, at)]
        if due:
            position = due[0]
        elif end % self._page_size == 0 and end > request.prompt_length and end >= request.prefill_end:
            position = end
        else:
            return end, 0, 0
        if position > request.prompt_length and request.reply_snapshot is not None:
            self.snapshots.forget(request.reply_snapshot)
            request.reply_snapshot = None
        if not self.snapshots.available:
            return end, 0, 0
        slot = self.snapshots.reserve()
        request.snapshots_reserved.append((position, slot))
        if due:
            self._being_saved.add(self._digest_at(request, position))
        return position if len(due) > 1 else end, position, slot

    def publish_step(self, requests: list[Request]) -> None:
        """Offers what a newly planned step computes to later steps. Its own chunks cannot read each other's."""
        self._being_saved.clear()
        for request in requests:
            self.publish(request)

    def publish(self, request: Request) -> None:
        """Publishes the request's pages and snapshots that are planned, and whose tokens are known."""
        full = min(request.planned, len(request.tokens)) // self._page_size
        if full <= request.pages_published or not self.reuses_prefixes:
            return
        self._hash(request)
        for index in range(request.pages_published, full):
            self.pages.publish(request.digests[index], request.pages[index])
        request.pages_published = full
        while request.snapshots_reserved and request.snapshots_reserved[0][0] <= full * self._page_size:
            position, slot = request.snapshots_reserved.pop(0)
            digest = self._digest_at(request, position)
            if self.snapshots.publish(digest, slot) and position > request.prompt_length:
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
        request.slot, request.pages, request.snapshots_reserved = 0, [], []

    def forget(self, request: Request) -> None:
        """Withdraws every page and snapshot along the request's tokens."""
        for digest in request.digests:
            self.pages.forget(digest)
            self.snapshots.forget(digest)

    def _hash(self, request: Request) -> None:
        if not self.reuses_prefixes:
            return
        size, digests = self._page_size, request.digests
        for start in range(len(digests) * size, len(request.tokens) - size + 1, size):
            page = request.tokens[start : start + size].tobytes()
            digests.append(sha256((digests[-1] if digests else b"") + page).digest())

    def _digest_at(self, request: Request, position: int) -> bytes:
        return request.digests[position // self._page_size - 1]

    def _saved(self, request: Request, position: int) -> bool:
        digest = self._digest_at(request, position)
        return digest in self.snapshots or digest in self._being_saved
