"""Carries outputs from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable

from pronk_engine import Output

Receiver = Callable[[Output], None]


class Relay:
    """Wakes the loop once for a whole step's outputs, where `call_soon_threadsafe` makes a system call for each."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Receiver, Output]] = deque()
        self._woken = False

    def to(self, receiver: Receiver) -> Receiver:
        """A function for the engine's thread that has `receiver` called on the running loop."""
        loop = asyncio.get_running_loop()

        def deliver(output: Output) -> None:
            self._pending.append((receiver, output))
            if not self._woken:
                self._woken = True
                loop.call_soon_threadsafe(self._drain)

        return deliver

    def _drain(self) -> None:
        self._woken = False  # first, so that an output which this pass misses wakes the loop again
        while self._pending:
            receiver, output = self._pending.popleft()
            receiver(output)
