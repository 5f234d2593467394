"""Runs a sweep or a search, point by point, and saves the result after each."""

import asyncio
import resource
import signal
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import uvloop
from msgspec.structs import replace

from pronk_server.bench import flags, preflight, terminal
from pronk_server.bench.address import Address
from pronk_server.bench.cautions import cautions
from pronk_server.bench.client import Client, connect
from pronk_server.bench.replay import Body, Replay
from pronk_server.bench.result import Load, Point, Result, Search, Targets, Workload, write_result
from pronk_server.bench.search import MAX_TRIES, next_rate
from pronk_server.bench.summary import summarize, summarize_classes
from pronk_server.bench.synthetic import Synthetic
from pronk_server.bench.traffic import MAX_REQUESTS, Traffic, planned_count

_OPEN_FILES = 65536


@dataclass(kw_only=True)
class Experiment:
    address: Address
    model: str | None
    label: str
    workload: Workload
    bodies: list[Body] | None
    loads: list[Load]  # a search starts from the only one
    targets: Targets
    search: Search | None
    timeout_s: float
    output: Path
    result: Result | None = None
    stopped_by: int | None = None  # a signal

    def run(self) -> None:
        # Each stream needs a descriptor, and the usual soft limit is 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        uvloop.run(self._run_until_signal())

    async def _run_until_signal(self) -> None:
        def stop(number: int) -> None:
            if self.stopped_by is None:
                self.stopped_by = number
                work.cancel()

        async with connect(self.address, self.timeout_s) as client:
            work = asyncio.create_task(self._run(client))
            hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _run(self, client: Client) -> None:
        model = await preflight.find_model(client, self.model)
        source: Replay | Synthetic
        if self.bodies:
            source = Replay(self.workload, model.id, self.bodies)
        else:
            preflight.check_context(self.workload, model)
            source = Synthetic(self.workload, model.id, await preflight.probe(client, self.workload, model.id))
        self.result = result = Result(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            label=self.label,
            url=str(self.address.base),
            model=model.id,
            workload=self.workload,
            targets=self.targets,
            search=self.search,
        )
        loads = list(self.loads)
        while loads:
            load = loads.pop(0)
            traffic = Traffic(client, self.workload, load, source.conversations(planned_count(load)))
            try:
                await terminal.with_progress(traffic, load, self.workload.turns)
            finally:
                if traffic.records:
                    result.points.append(self._point(traffic, load, source))
                    loads += self._next_of_search(result.points)
                    write_result(result, self.output)
            terminal.show_point(result.points[-1])

    def _point(self, traffic: Traffic, load: Load, source: Replay | Synthetic) -> Point:
        records, seconds, client = traffic.records, traffic.elapsed_s, traffic.client_load()
        summary = summarize(records, seconds, self.targets)
        warnings = list(cautions(records, summary, client))
        if isinstance(source, Replay):
            source.sent += len(records)
            if (repeats := min(source.sent - len(source.bodies), len(records))) > 0:
                warnings.append(f"{repeats} requests repeated a line of the file, which the server may have cached.")
        return Point(
            load=load,
            elapsed_s=seconds,
            interrupted=self.stopped_by is not None,
            client=client,
            warnings=warnings,
            summary=summary,
            classes=summarize_classes(records, seconds, self.targets) if len(self.workload.prompt_tokens) > 1 else [],
            requests=records,
        )

    def _next_of_search(self, points: list[Point]) -> list[Load]:
        last = points[-1]
        if self.search is None or last.load.rate is None or last.interrupted:
            return []
        rate = next_rate(self.search, last.load.rate, last.summary.met_share or 0)
        if rate is None or rate > flags.MAX_RATE or len(points) == MAX_TRIES:
            return []
        requests = rate * (last.load.duration_s or 0)
        return [replace(last.load, rate=rate)] if 1 <= requests <= MAX_REQUESTS / self.workload.turns else []
