"""Which slots hold saved state, and for which prefixes."""

from collections import OrderedDict


class SnapshotPool:
    """Slots that each hold a model's state at a page boundary, under that page's digest.

    A slot is reserved when a chunk is planned to write it, and cannot be found or evicted until it is published.
    """

    def __init__(self, slots: range) -> None:
        self._blank = list(reversed(slots))
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._slot_of

    @property
    def available(self) -> int:
        """How many slots are not reserved."""
        return len(self._blank) + len(self._slot_of)

    def use(self, digest: bytes) -> int:
        self._slot_of.move_to_end(digest)
        return self._slot_of[digest]

    def reserve(self) -> int:
        return self._blank.pop() if self._blank else self._slot_of.popitem(last=False)[1]

    def cancel(self, slot: int) -> None:
        self._blank.append(slot)

    def publish(self, digest: bytes, slot: int) -> bool:
        """Makes a reserved slot findable. If that state is already saved, frees the slot and returns False."""
        if digest in self._slot_of:
            self._slot_of.move_to_end(digest)
            self.cancel(slot)
            return False
        self._slot_of[digest] = slot
        return True

    def forget(self, digest: bytes) -> None:
        if (slot := self._slot_of.pop(digest, None)) is not None:
            self._blank.append(slot)
