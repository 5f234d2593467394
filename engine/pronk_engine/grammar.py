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
UNENFORCEABLE = "The reply's format cannot be enforced"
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

    def __init__(self, start: LLMatcher, ends: Sequence[int]) -> None:
        """`start` is the grammar's matcher before any token, and is left as it is."""
        self._start, self._matcher = start, start.deep_copy()
        self._reply: list[int] = []
        self._rolls_back = True
        self._computed = 1  # masks, in `seconds`
        self.ends = ends  # the tokens that follow a whole sentence
        self.seconds = 0.0  # of processor time, for the latest masks

    def advance(self, token: int) -> None:
        self._reply.append(token)
        self._matcher.consume_token(token)

    def masks(self, drafts: Sequence[int] = ()) -> list[bytes]:
        """A bit for each token that may come next, lowest first; and then the same after each draft.

        They stop at a draft that is forbidden, ends the reply or passes llguidance's limits. If the first mask passes
        those, it raises InvalidRequest.
        """
        started = time.thread_time()
        masks = [_mask(self._matcher)]
        if drafts:
            self._look_ahead(masks, drafts)
        self.seconds, self._computed = time.thread_time() - started, len(masks) + (len(masks) > 1)
        return masks

    def drafts_within(self, seconds: float) -> int:
        """How many it could make the masks for in that time, going by the latest. Looking ahead takes one mask more."""
        return max(0, int(seconds * self._computed / max(self.seconds, 1e-9)) - 2)

    def _look_ahead(self, masks: list[bytes], drafts: Sequence[int]) -> None:
        # A copy takes as long as the reply is, and what it learns of the grammar's lexer is lost with it.
        matcher = self._matcher if self._rolls_back else self._matcher.deep_copy()
        for token in drafts:
            if token in self.ends or not _allows(masks[-1], token):
                break
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)
        if self._rolls_back and len(masks) > 1 and matcher.rollback(len(masks) - 1):
            # llguidance keeps its last mask through a rollback, and may give it again after other tokens.
            matcher.compute_bitmask()
        if self._matcher.is_error():
            # An error is for good, and rolling back is one if a lexeme has `stop` or `max_tokens`.
            self._matcher, self._rolls_back = self._start.deep_copy(), False
            self._matcher.consume_tokens(self._reply)


def _mask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0]
        raise InvalidRequest(f"{UNENFORCEABLE}: {reason:.{LONGEST_REASON}}", "grammar")
    return mask


def _allows(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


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
        return Constraint(self._start(grammar), self._tokenizer.eos_tokens)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        _mask(matcher)  # the first is the slowest, and fails if the grammar did
        return matcher
