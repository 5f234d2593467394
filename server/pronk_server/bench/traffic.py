"""Offers one load to the server, in an open or a closed loop."""

import asyncio
import gc
import itertools
from collections.abc import Iterator
from time import perf_counter, process_time

from pronk_server.bench import draws
from pronk_server.bench.client import Client
from pronk_server.bench.request import Request
from pronk_server.bench.result import ClientLoad, Load, Record, Workload
from pronk_server.bench.stream import milliseconds
from pronk_server.bench.summary import spread

MAX_REQUESTS = 1_000_000
_AHEAD_BYTES = 2**29
_TICK_SECONDS = 0.02
_PAUSE_SECONDS = 0.1  # after a failure in a closed loop, which would otherwise spin against a server that refuses


def planned_count(load: Load) -> int | None:
    """The number of conversations, unless it depends on the server's speed."""
    if load.rate and load.duration_s:
        return max(round(load.rate * load.duration_s), 1)
    return load.conversations


class Traffic:
    def __init__(self, client: Client, workload: Workload, load: Load, conversations: Iterator[Request]) -> None:
        self._client = client
        self._workload = workload
        self._load = load
        self._conversations = conversations
        self._loop_lags: list[float] = []
        self._started = self._cpu_seconds = 0.0
        self.records: list[Record] = []  # in the order sent, with those still open
        self.ended = self.failed = 0
        self.elapsed_s = 0.0

    async def run(self) -> None:
        """If it is cancelled, what was measured stays."""
        await self._encode_ahead()
        watch = asyncio.create_task(self._watch_loop())
        gc.disable()  # a collection stops every stream for tens of milliseconds, and requests leave few cycles
        self._started, cpu_before = perf_counter(), process_time()
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._load.concurrency or 0):
                    tasks.create_task(self._closed_loop())
                    await asyncio.sleep(0)
                if self._load.rate:
                    await self._open_loop(tasks, self._load.rate)
        finally:
            self.elapsed_s, self._cpu_seconds = perf_counter() - self._started, process_time() - cpu_before
            gc.enable()
            watch.cancel()

    def client_load(self) -> ClientLoad:
        send_lags = spread(record.send_lag_ms for record in self.records)
        return ClientLoad(round(self._cpu_seconds / self.elapsed_s, 3), send_lags, spread(self._loop_lags))

    async def _encode_ahead(self) -> None:
        """A long prompt takes milliseconds to make, for which no stream would be read."""
        ready, size = [], 0
        count = planned_count(self._load) or 2 * (self._load.concurrency or 0)
        for request in itertools.islice(self._conversations, count):
            ready.append(request)
            if (size := size + len(request.body)) > _AHEAD_BYTES:
                break
            await asyncio.sleep(0)  # lets Ctrl-C in
        self._conversations = itertools.chain(ready, self._conversations)

    async def _open_loop(self, tasks: asyncio.TaskGroup, rate: float) -> None:
        arrivals = draws.arrivals(self._workload.seed, rate, planned_count(self._load) or 0)
        for arrival, request in zip(arrivals, self._conversations, strict=True):
            await _sleep_until(self._started + arrival)
            tasks.create_task(self._converse(request, self._started + arrival))
            await asyncio.sleep(0)  # it is sent before the next is made
        await _sleep_until(self._started + len(arrivals) / rate)  # or more could seem served than was offered

    async def _closed_loop(self) -> None:
        duration = self._load.duration_s
        succeeded = True
        for request in self._conversations:
            if not succeeded:
                await asyncio.sleep(_PAUSE_SECONDS)
            if duration and (perf_counter() - self._started >= duration or len(self.records) >= MAX_REQUESTS):
                return
            succeeded = await self._converse(request, perf_counter())

    async def _converse(self, request: Request, scheduled: float) -> bool:
        """Whether every turn succeeded. One that fails is the last."""
        while True:
            request.record.scheduled_s = round(scheduled - self._started, 6)
            self.records.append(request.record)
            reply = await self._client.send(request, scheduled)
            self.ended += 1
            self.failed += reply is None
            if reply is None or request.follow is None:
                return reply is not None
            request = request.follow(reply)
            scheduled = perf_counter() + self._workload.think_time_s
            await _sleep_until(scheduled)

    async def _watch_loop(self) -> None:
        while True:
            due = perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            self._loop_lags.append(milliseconds(max(perf_counter() - due, 0)))


async def _sleep_until(moment: float) -> None:
    """uvloop rounds a timer to the millisecond, so one can fire early."""
    while (seconds := moment - perf_counter()) > 0:
        await asyncio.sleep(seconds)
