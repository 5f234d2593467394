"""Who holds which page, and which free pages still hold a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Pages 1 to `count`. A full page may be published under the digest of all tokens up to its end.

    Such a page is never written again, so any number of requests may hold it. When none does it is free,
    but can still be found until it is reused, least recently held first.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders = [0] * (count + 1)
        self._blank = list(range(count, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free and published
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self._count - self.free

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of leading digests that are published."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def count_held(self, pages: list[int]) -> int:
        return sum(self._holders[page] > 0 for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def allocate(self) -> int:
        if not self._blank:
            self.forget(self._digest_of[next(iter(self._idle))])
        page = self._blank.pop()
        self._holders[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end and what remains can still match.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, digest: bytes, page: int) -> None:
        """Makes a held page findable, unless another held page has the same contents. A free twin gives way."""
        twin = self._page_of.get(digest)
        if twin is None or twin in self._idle:
            self.forget(digest)
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def forget(self, digest: bytes) -> None:
        if (page := self._page_of.pop(digest, None)) is not None:
            del self._digest_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
