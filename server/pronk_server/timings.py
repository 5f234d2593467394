"""A request's time to first token, and where it went."""

from itertools import accumulate, pairwise
from typing import Self

from msgspec import Struct

from pronk_engine import Prefill


class Timings(Struct, frozen=True, omit_defaults=True):
    """The four parts after `ttft_ms` sum to it."""

    ttft_ms: float
    tokenize_ms: float  # from arrival: reading the body, the chat template, tokenizing
    queue_ms: float  # until the device begins the prompt
    prefill_ms: float  # until the scheduler has the first token
    deliver_ms: float  # until this process has its text
    modelled_link_ms: float | None = None  # not measured, so part of no sum

    @classmethod
    def measure(cls, arrived: float, submitted: float, prefill: Prefill, delivered: float, *, simulated: bool) -> Self:
        moments = accumulate((arrived, submitted, prefill.started_at, prefill.finished_at, delivered), max)
        # Rounding the moments, not the parts, keeps the sum exact.
        micros = [round((moment - arrived) * 1e6) for moment in moments]
        tokenize, queue, compute, deliver = ((end - start) / 1e3 for start, end in pairwise(micros))
        link = round(prefill.modelled_link_seconds * 1e3, 3) if simulated else None
        return cls(micros[-1] / 1e3, tokenize, queue, compute, deliver, link)

    def __str__(self) -> str:
        values = ((name, getattr(self, name)) for name in self.__struct_fields__)
        return " ".join(f"{name}={value:.1f}" for name, value in values if value is not None)
