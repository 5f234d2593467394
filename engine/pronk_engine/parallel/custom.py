"""A custom collective that has passed its trial, and the sizes at which it is used."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Custom(Generic[T]):
    name: str
    state: T  # what its kernels take
    patience: Tensor  # as in `Peers`
    sizes: Sequence[int]  # the batches tried, in tokens, ascending
    wins: Sequence[bool]

    def at(self, tokens: int) -> T | None:
        """Its state, if it won at the first size that holds `tokens`."""
        index = bisect_left(self.sizes, tokens)
        return self.state if index < len(self.sizes) and self.wins[index] else None
