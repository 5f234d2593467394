"""Compiles requests' grammars on threads, while the scheduler goes on planning."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from queue import SimpleQueue

from pronk_engine.grammar import Constraint, Grammars, compilers
from pronk_engine.messages import Submit


class Compiler:
    """A selector finds it readable when `take` has a result."""

    def __init__(self) -> None:
        self.grammars: Grammars | None = None
        self._open: dict[int, Future[Constraint]] = {}
        self._done: SimpleQueue[Submit] = SimpleQueue()
        self._bell = os.eventfd(0)  # counts the entries of `_done`

    def __len__(self) -> int:
        return len(self._open)

    def fileno(self) -> int:
        return self._bell

    def add(self, submit: Submit) -> None:
        assert self.grammars is not None and submit.sampling.grammar is not None
        self._open[submit.request_id] = future = compilers().submit(self.grammars.start, submit.sampling.grammar)
        future.add_done_callback(lambda _: self._ring(submit))

    def abort(self, request_id: int) -> None:
        if future := self._open.pop(request_id, None):
            future.cancel()

    def take(self) -> Iterator[tuple[Submit, Future[Constraint]]]:
        for _ in range(os.eventfd_read(self._bell)):
            submit = self._done.get()
            if future := self._open.pop(submit.request_id, None):
                yield submit, future

    def _ring(self, submit: Submit) -> None:
        self._done.put(submit)
        os.eventfd_write(self._bell, 1)
