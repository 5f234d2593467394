"""The scheduler's gauges and counters."""

from msgspec import Struct


class Stats(Struct, frozen=True, array_like=True):
    """The first three describe the present. The rest count from start-up."""

    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0  # held by requests; a page that is only cached counts as free
    preemptions: int = 0
    prefix_queries: int = 0  # prompt tokens looked up in the prefix cache
    prefix_hits: int = 0  # those of them that were found
    draft_checks: int = 0  # one for each request in each step that checked drafts of its
    draft_tokens: int = 0  # that were checked
    accepted_tokens: int = 0  # those of them that were drawn
    accepted_by_position: tuple[int, ...] = ()  # the same by place in the check; empty until there has been one
