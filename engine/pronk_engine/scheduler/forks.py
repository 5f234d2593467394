"""Where the prompts that are still to be read part from each other."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from pronk_engine.scheduler.state import Request


class Forks:
    """Positions here count pages. A digest covers all before it, so along a prompt the counts only fall."""

    def __init__(self) -> None:
        self._prompts: Counter[bytes] = Counter()  # how many could reuse each page
        self._watchers: dict[bytes, dict[Request, None]] = {}  # by the last page that they share with an earlier prompt

    def add(self, request: Request, pages: int) -> None:
        """The request could reuse its first so many pages. Sets its `shared` to those that another prompt has too."""
        digests = request.digests
        request.reusable, request.shared = pages, self._first_below(1, digests, 0, pages)
        self._prompts.update(digests[:pages])
        if request.shared:
            self._watchers.setdefault(digests[request.shared - 1], {})[request] = None

    def remove(self, request: Request) -> None:
        for digest in request.digests[: request.reusable]:
            if others := self._prompts.pop(digest) - 1:
                self._prompts[digest] = others
        if request.shared:
            del self._watchers[last := request.digests[request.shared - 1]][request]
            if not self._watchers[last]:
                del self._watchers[last]
        request.reusable = request.shared = 0

    def along(self, request: Request, first: int, last: int) -> Iterator[int]:
        """The boundaries after `first`, up to `last`, where a prompt leaves the request's or ends. Its own does too."""
        digests, pages = request.digests, request.reusable
        while (
            first < pages and (first := self._first_below(self._prompts[digests[first]], digests, first, pages)) <= last
        ):
            yield first

    def waiting_for(self, digests: list[bytes]) -> list[Request]:
        """The requests whose shared part ends with one of these pages."""
        return [request for digest in digests if digest in self._watchers for request in self._watchers[digest]]

    def _first_below(self, count: int, digests: list[bytes], start: int, end: int) -> int:
        return bisect_left(digests, True, start, end, key=lambda digest: self._prompts[digest] < count)


def pages_in_common(request: Request, other: Request) -> int:
    """Of those that `request` could reuse."""
    pages = range(min(request.reusable, len(other.digests)))
    return bisect_left(pages, True, key=lambda page: request.digests[page] != other.digests[page])
