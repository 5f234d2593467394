"""Compiles grammars with llguidance, and follows a reply through one."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pronk_engine.errors import InvalidRequest

KEPT = 32  # compiled grammars: an agent sends the same one at every turn
LONGEST_REASON = 500
THREADS = 4  # so that one slow grammar holds up no other
STACK_BYTES = 2**29  # of address space. llguidance recurses as deeply as a grammar nests, and an overflow is fatal
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)  # each tool or optional key takes a few items


@cache
def compilers() -> ThreadPoolExecutor:
    """The threads to compile on."""
    pool, started = ThreadPoolExecutor(THREADS, "grammar"), threading.Barrier(THREADS)
    usual = threading.stack_size(STACK_BYTES)
    for _ in range(THREADS):  # a busy pool starts another thread, so all start now
        pool.submit(started.wait)
    threading.stack_size(usual)
    return pool


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, ends: Sequence[int]) -> None:
        self._matcher = matcher
        self.ends = ends  # the tokens that follow a whole sentence
        self.seconds = 0.0  # of processor time, for the latest mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def mask(self) -> bytes:
        """A bit for each token that may come next, lowest first. Raises InvalidRequest beyond llguidance's limits."""
        started = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self.seconds = time.thread_time() - started
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InvalidRequest(f"The reply's format cannot be enforced: {reason:.{LONGEST_REASON}}", "grammar")
        return mask

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.ends)


class Grammars:
    """Any thread may compile, and llguidance lets the others run meanwhile."""

    def __init__(self, tokenizer: str, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        """`tokenizer` is the text of a tokenizer.json. Raises ValueError for one that llguidance cannot use."""
        self._tokenizer = LLTokenizer(tokenizer, vocab_size, list(eos_token_ids) or None)
        self._start = lru_cache(KEPT)(self._compile)

    @property
    def special(self) -> frozenset[int]:
        """The tokens that match no text."""
        return frozenset(filter(self._tokenizer.is_special_token, range(self._tokenizer.vocab_size)))

    def start(self, grammar: str) -> Constraint:
        """Raises InvalidRequest."""
        return self._start(grammar).copy()

    def _compile(self, grammar: str) -> Constraint:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        constraint = Constraint(matcher, self._tokenizer.eos_tokens)
        constraint.mask()  # the first is the slowest, and fails if the grammar did
        return constraint
