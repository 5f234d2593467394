"""The one cache. Layers declare what they keep, as paged rows or slot state, before any of it is allocated."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


@dataclass
class Store:
    """One layer's part of the cache."""

    shape: tuple[int, ...]  # of one page or slot
    dtype: torch.dtype
    data: Tensor = field(init=False)  # [pages or slots, *shape], once allocated

    @property
    def size(self) -> int:
        """Bytes in one page or slot."""
        return math.prod(self.shape) * self.dtype.itemsize


def _padded(size: int) -> int:
    return size + -size % 256


class Cache:
    def __init__(
        self, page_size: int, dtype: torch.dtype, device: torch.device, fp8: bool = False, drafts: int = 0
    ) -> None:
        self.fp8 = fp8  # whether attention should keep its rows in FP8
        self.drafts = drafts  # the most tokens that a layer may have to take back
        self.page_size = page_size
        self.dtype = dtype
        self.device = device
        self._paged: list[Store] = []
        self._slotted: list[Store] = []

    def paged(self, *shape: int, every: int = 1, dtype: torch.dtype | None = None) -> Store:
        """One row of `shape` for `every` tokens. Its data is [pages, page_size / every, *shape], contiguous.

        A page of fewer tokens than that has one row.
        """
        assert self.page_size % every == 0 or every % self.page_size == 0
        self._paged.append(Store((max(1, self.page_size // every), *shape), dtype or self.dtype))
        return self._paged[-1]

    def slot(self, *shape: int, dtype: torch.dtype | None = None) -> Store:
        """State for each request, zero at its start. Its data is [slots, *shape], contiguous within a slot."""
        self._slotted.append(Store(shape, dtype or self.dtype))
        return self._slotted[-1]

    @property
    def page_bytes(self) -> int:
        return sum(store.size for store in self._paged)

    @property
    def slot_bytes(self) -> int:
        return sum(_padded(store.size) for store in self._slotted)

    def allocate(self, pages: int, slots: int) -> None:
        """Replaces all stores' data with zeros. The counts include page 0 and slot 0."""
        for store in self._paged:
            store.data = self._zeros(pages, store.size).view(store.dtype).unflatten(1, store.shape)
        # All layers' state for a slot lies together, so one copy restores a snapshot.
        self._slots = self._zeros(slots, self.slot_bytes)
        offset = 0
        for store in self._slotted:
            store.data = self._slots[:, offset : offset + store.size].view(store.dtype).unflatten(1, store.shape)
            offset += _padded(store.size)

    def restore(self, slot: int, source: int) -> None:
        """Gives a slot the state of another, or that of a request's start if `source` is 0."""
        if source:
            self._slots[slot] = self._slots[source]
        else:
            self._slots[slot].zero_()

    def _zeros(self, rows: int, size: int) -> Tensor:
        if self.device.type == "cpu":
            # numpy's zeros take no memory until they are written; torch's do.
            return torch.from_numpy(np.zeros((rows, size), np.uint8))
        return torch.zeros(rows, size, dtype=torch.uint8, device=self.device)
